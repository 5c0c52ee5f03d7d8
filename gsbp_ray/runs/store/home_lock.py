"""Keeps a folder to one service, or to one hub."""

from pathlib import Path

import filelock

from gsbp_ray.errors import SetupError


class HomeLock:
    def __init__(self, home: Path, owner: str) -> None:
        self._refusal = f"another {owner} is using {home}; pass another --home"
        # A lock that is only a file's existence would outlive a killed owner.
        self._lock = filelock.FileLock(
            home / f"{owner}.lock", blocking=False, thread_local=False, fallback_to_soft=False
        )

    def hold(self) -> None:
        """Take the lock, unless it is ours already."""
        try:
            if not self._lock.is_locked:
                self._lock.acquire()
        except filelock.Timeout:
            raise SetupError(self._refusal) from None

    def close(self) -> None:
        self._lock.release()
