"""How an attempt's workers hear that they are to save and leave.

The word goes through Ray's key-value store, so it also arrives while the storage fails.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ray.experimental import internal_kv
from ray.train.v2._internal.execution.context import get_train_context

from gsbp_ray.runs.periodic import periodically
from gsbp_ray.spec.causes import Interruption

POLL_S = 0.5


class Interruptions:
    def __init__(self, attempt_name: str) -> None:
        self._key = f"gsbp-interruption-{attempt_name}"

    def send(self, interruption: Interruption) -> None:
        overrules = interruption is not Interruption.RESIZE
        internal_kv._internal_kv_put(self._key, bytes([interruption]), overrules)

    def forget(self) -> None:
        internal_kv._internal_kv_del(self._key)

    @contextmanager
    def listening(self) -> Iterator[Callable[[], Interruption]]:
        """For a worker. What it yields never waits for the network."""
        sent = Interruption.NONE
        # Not `ray.train.get_preemption_info`, which waits until all workers have called it.
        preemption = get_train_context().preemption_context

        def fetch() -> None:
            nonlocal sent
            sent = Interruption((internal_kv._internal_kv_get(self._key) or b"\0")[0])

        def latest() -> Interruption:
            return max(sent, Interruption.PREEMPTION) if preemption.preemption_info else sent

        with periodically(fetch, POLL_S):
            yield latest
