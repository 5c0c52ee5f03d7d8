"""Work that is done once on a node, and then shared by its workers and by later runs."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

CACHE_FORMAT = 4
UNUSED_LIMIT_S = 7 * 86_400


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("GSBP_CACHE") or Path(base, "gsbp-ray"))


def alone(name: str) -> FileLock:
    """One process of this node at a time. The lock ends with its holder, however that ends."""
    return FileLock(cache_folder() / "locks" / name, fallback_to_soft=False)


def made_once(name: str, fill: Callable[[Path], None]) -> Path:
    """A folder that `fill` has written completely."""
    folder = cache_folder() / f"prepared-{CACHE_FORMAT}" / name
    with alone(name):
        if not folder.exists():
            _remove_unused()
            draft = folder.with_name(f"{name}.draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            try:
                fill(draft)
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        os.utime(folder)
    return folder


def _remove_unused() -> None:
    """A run that still reads an entry has it mapped, and keeps it."""
    for entry in cache_folder().glob("prepared-*/*"):
        with suppress(FileNotFoundError):
            if time.time() - entry.stat().st_mtime > UNUSED_LIMIT_S:
                shutil.rmtree(entry)
