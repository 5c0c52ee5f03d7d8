"""Ends all that a script has started, even in other sessions and after its worker is killed.

It runs as `python sweeper.py NAME=VALUE`. Once its input closes, it kills each process that has
that variable. Its output closes when it is done.
"""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path


def kill_all_with(variable: bytes) -> bool:
    """Returns whether there were any."""
    found = False
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if variable in (process / "environ").read_bytes().split(b"\0"):
                os.kill(int(process.name), signal.SIGKILL)
                found = True
    return found


if __name__ == "__main__" and not os.fork():  # an orphan, since Ray kills a worker's children
    os.setsid()
    sys.stdin.read()
    for _ in range(100):  # some may be starting others
        if not kill_all_with(os.fsencode(sys.argv[1])):
            break
