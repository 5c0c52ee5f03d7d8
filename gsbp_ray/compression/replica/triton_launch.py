"""Starts a Triton kernel on the device of its first argument."""

from contextlib import nullcontext
from typing import Any

import torch


def launch(kernel: Any, programs: int, *arguments: Any) -> None:
    device = arguments[0].device  # the CPU, under Triton's interpreter
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        # A fused multiply-add would round the global weights differently from a CPU.
        kernel[(programs,)](*arguments, enable_fp_fusion=False)
