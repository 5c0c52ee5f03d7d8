"""Runs the embedded head until standard input closes, which it does however the owner ends.

    python -m gsbp_ray.cluster.head.keeper FOLDER COMMAND... [--and COMMAND...]

When one of the commands dies, the whole head is started again. At the end, this ends every process
of that head, and no other, and removes the folder.
"""

import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import groupby

import psutil

AND = "--and"
HEAD_ENDED = "The Ray head has ended."
HEAD_FOLDER = "GSBP_EMBEDDED_HEAD"  # the variable that tells jobs of its private folder
# Ray's processes leave their session and outlive their parents, but they keep their environment.
_MARK = "GSBP_HEAD"


def main(folder: str, words: list[str]) -> None:
    commands = [list(group) for is_and, group in groupby(words, AND.__eq__) if not is_and]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        while _outlives_head(folder, commands):
            print(HEAD_ENDED, flush=True)
            _end_processes(folder)
    finally:
        _end_processes(folder)
        shutil.rmtree(folder, ignore_errors=True)


def _outlives_head(folder: str, commands: list[list[str]]) -> bool:
    """Runs a head until it ends, or the owner does. Returns whether the owner is still there."""
    marked = os.environ | {_MARK: folder}
    parts = [subprocess.Popen(words, stdin=subprocess.DEVNULL, env=marked) for words in commands]
    while not select.select([sys.stdin], [], [], 1)[0]:
        if any(part.poll() is not None for part in parts):
            return True
    return False


def _end_processes(folder: str) -> None:
    # The head holds nothing worth saving, and its own shutdown takes half a minute.
    while processes := _processes_of(folder):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.1)


def _processes_of(folder: str) -> set[psutil.Process]:
    found = set(psutil.Process().children(recursive=True))
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(_MARK) == folder:
                found.add(process)
    return set(filter(_is_alive, found))


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
