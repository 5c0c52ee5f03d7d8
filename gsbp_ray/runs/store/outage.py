"""Lets work on a failing storage wait, for a limited time."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from gsbp_ray.records.causes import storage_failure
from gsbp_ray.runs.duration import Duration

logger = logging.getLogger(__name__)

Outcome = TypeVar("Outcome")


class StorageTimeoutError(RuntimeError):
    pass


class Outage:
    """The time for which one kind of work has failed on the storage.

    Each kind needs its own: a nearly full disk takes small files, but no checkpoint.
    """

    def __init__(self, work: str, limit_s: float) -> None:
        self._work, self._limit_s = work, limit_s
        self._duration = Duration()
        self.is_on = False

    def attempt(self, action: Callable[[], object]) -> None:
        """Try once. `is_on` then says whether it must be tried again."""
        with suppress(OSError):
            self._run(action)

    def retry(self, action: Callable[[], Outcome]) -> Outcome:
        """Try until it works, or the limit is reached."""
        while True:
            with suppress(OSError):
                return self._run(action)
            time.sleep(1)

    def _run(self, action: Callable[[], Outcome]) -> Outcome:
        try:
            outcome = action()
        except OSError as error:
            lasting = self._duration.of(error)
            if lasting and lasting.seconds >= self._limit_s:
                raise StorageTimeoutError(storage_failure(error, self._limit_s).text) from error
            if not self.is_on:
                logger.warning(f"Cannot {self._work}; trying for {self._limit_s:g} s: {error}")
            self.is_on = True
            raise
        if self.is_on:
            logger.info(f"Can {self._work} again.")
        self._duration.of(None)
        self.is_on = False
        return outcome
