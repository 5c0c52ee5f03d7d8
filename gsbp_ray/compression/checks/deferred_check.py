"""Reads small flag tensors without making a GPU's host wait for the step it has just queued."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class DeferredCheck:
    """Hands a tensor's values to a check: at once on a CPU, and one submission later on a GPU."""

    def __init__(self) -> None:
        self._pending: tuple[Tensor, Any, Callable[[Any], None]] | None = None

    def submit(self, tensor: Tensor, check: Callable[[Any], None]) -> None:
        self.flush()
        if not tensor.is_cuda:
            check(tensor.tolist())
            return
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        copy.copy_(tensor, non_blocking=True)
        copied = torch.cuda.Event()
        copied.record(torch.cuda.current_stream(tensor.device))
        self._pending = copy, copied, check

    def flush(self) -> None:
        if self._pending:
            (copy, copied, check), self._pending = self._pending, None
            copied.synchronize()
            check(copy.tolist())
