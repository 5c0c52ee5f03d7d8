"""Shows how far a long preparation has come: as a bar in a terminal, and else in the log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

logger = logging.getLogger(__name__)

_LOG_EVERY_S, _WIDTH = 5, 20


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields what takes the amount that is done."""
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), transient=True) as bars:
            bar = bars.add_task(title, total=total)
            yield lambda done: bars.update(bar, completed=done)
        return
    logged_at = time.monotonic()

    def log(done: int) -> None:
        nonlocal logged_at
        if time.monotonic() - logged_at >= _LOG_EVERY_S:
            logged_at, share = time.monotonic(), min(done / total, 1)
            logger.info(f"{title} [{'#' * int(share * _WIDTH):{_WIDTH}}] {share:.0%}")

    yield log
