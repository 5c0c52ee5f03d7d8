"""Passes HTTP on to a server of the test's own, and keeps each request's first line."""

import math
import re
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress

_REQUEST_LINE = re.compile(rb"\A(?:GET|HEAD|PUT|POST|DELETE) \S+")


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        relay = self.server
        with suppress(OSError), socket.create_connection(("127.0.0.1", relay.target)) as upstream:
            threading.Thread(target=self._answer, args=[upstream], daemon=True).start()
            while (piece := self.request.recv(2**16)) and not relay.is_down:
                if line := _REQUEST_LINE.match(piece):
                    relay.before(line[0].decode())
                    relay.requests.append(line[0].decode())
                upstream.sendall(piece)

    def _answer(self, upstream):
        with suppress(OSError):
            while piece := upstream.recv(2**16):
                self.request.sendall(piece)
                time.sleep(len(piece) / self.server.bytes_per_s)
            self.request.shutdown(socket.SHUT_RDWR)


@contextmanager
def relayed(address):
    """Yields the relay, whose `address` is the storage address through it."""
    target = re.search(r"127\.0\.0\.1:(\d+)", address)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Connection) as relay:
        relay.daemon_threads, relay.target = True, int(target[1])
        relay.address = address.replace(target[0], f"127.0.0.1:{relay.server_address[1]}")
        relay.requests, relay.is_down, relay.before = [], False, lambda line: None
        relay.bytes_per_s = math.inf  # of the answers
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
