"""Runs collective calls beside the training step, on a group and a GPU stream of their own."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from gsbp_ray.collective.channel import Channel
from gsbp_ray.collective.transport import Wait
from gsbp_ray.compression.roll_call import RollCall


class BackgroundThread:
    def __init__(self, channel: Channel) -> None:
        self.roll_call = RollCall(channel)
        self._device = channel.device
        self._executor = ThreadPoolExecutor(1, "gsbp-exchange")
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None

    def decline(self, row_bytes: int, steps: int) -> int:
        """Answer this thread's next roll call as a rank that has stopped. Returns its bytes."""
        channel = self.roll_call.channel
        counted = channel.group_bytes
        self.roll_call.decline_payload(row_bytes, steps)
        return channel.group_bytes - counted

    def start(self, work: Callable[[RollCall], None]) -> Wait:
        """Returns what waits for the work's end, and raises its error.

        The caller keeps the tensors that the work uses until it has waited: a GPU's allocator does
        not know that two streams use them.
        """
        stream = self._stream
        if stream is None:
            return self._executor.submit(work, self.roll_call).result
        stream.wait_stream(torch.cuda.current_stream(self._device))

        def on_the_stream() -> torch.cuda.Event:
            with torch.cuda.device(self._device), torch.cuda.stream(stream):
                work(self.roll_call)
                return stream.record_event()

        queued = self._executor.submit(on_the_stream)
        return lambda: torch.cuda.current_stream(self._device).wait_event(queued.result())
