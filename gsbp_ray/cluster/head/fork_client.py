"""Has `fork_server` run a script, and lasts as long as that does.

python -m gsbp_ray.cluster.head.fork_client SOCKET SCRIPT ARGUMENT...
"""

import json
import os
import socket
import sys

FORK_SERVER = "GSBP_FORK_SERVER"  # the variable that tells jobs of the server's socket


def main(path: str, command: list[str]) -> None:
    request = {"command": command, "folder": os.getcwd(), "environment": dict(os.environ)}
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(path)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(f"{json.dumps(request)}\n".encode())
        server.recv(1)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
