"""How an attempt's workers hear that they are to save and leave.

The word goes through Ray's key-value store, so it also arrives while the storage fails.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gsbp_ray.cluster import ray_internals
from gsbp_ray.records.causes import Interruption
from gsbp_ray.runs.periodic import periodically

POLL_S = 0.5


class Interruptions:
    def __init__(self, attempt_name: str) -> None:
        self._key = f"gsbp-interruption-{attempt_name}"

    def send(self, interruption: Interruption) -> None:
        overrules = interruption is not Interruption.RESIZE
        ray_internals.put_value(self._key, bytes([interruption]), overrules)

    def forget(self) -> None:
        ray_internals.delete_value(self._key)

    @contextmanager
    def listening(self) -> Iterator[Callable[[], Interruption]]:
        """For a worker. What it yields never waits for the network."""
        sent = Interruption.NONE
        is_preempted = ray_internals.watch_for_preemption()

        def fetch() -> None:
            nonlocal sent
            sent = Interruption((ray_internals.get_value(self._key) or b"\0")[0])

        def latest() -> Interruption:
            return max(sent, Interruption.PREEMPTION) if is_preempted() else sent

        with periodically(fetch, POLL_S):
            yield latest
