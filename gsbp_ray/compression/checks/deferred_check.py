"""Reads small flag tensors without making a GPU's host wait for the step it has just queued."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gsbp_ray.compression.replica.parameters import start_copy_to_host


class DeferredCheck:
    """Hands a tensor's values to a check: at once on a CPU, and one submission later on a GPU."""

    def __init__(self) -> None:
        self._pending: tuple[Callable[[], Tensor], Callable[[Any], None]] | None = None

    def submit(self, tensor: Tensor, check: Callable[[Any], None]) -> None:
        self.flush()
        self._pending = start_copy_to_host(tensor), check
        if not tensor.is_cuda:
            self.flush()

    def flush(self) -> None:
        if self._pending:
            (copied, check), self._pending = self._pending, None
            check(copied().tolist())
