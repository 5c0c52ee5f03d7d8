import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from gsbp_ray.errors import SetupError

logger = logging.getLogger(__name__)
_CPU_FEATURES = ("avx512_bf16", "amx_bf16", "bf16")


def uses_bf16(precision: str, device: torch.device) -> bool:
    """Whether to autocast. `auto` does so only where the hardware computes in bf16."""
    if precision == "fp32":
        return False
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        if precision == "bf16" and not native:
            raise SetupError("training.precision: this GPU has no bf16; use fp32 or auto")
        return native
    native = _cpu_has_bf16()
    if precision == "bf16" and not native:
        logger.warning("This CPU emulates bf16, which is several times slower than fp32.")
    return native or precision == "bf16"


@contextmanager
def full_fp32() -> Iterator[None]:
    """By default cuDNN rounds fp32 to TF32, and a user's code may allow more of that."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        # torch has two sets of switches, and reading an older one raises where they disagree.
        owners = []
        if hasattr(backends, "fp32_precision"):
            owners = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
        for owner in (*owners, backends.mkldnn.matmul) if owners else ():
            stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        with suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for owner in owners:
            owner.fp32_precision = "ieee"
        yield


def _cpu_has_bf16() -> bool:
    if not hasattr(torch.cpu, "get_capabilities"):  # an older torch
        return torch.cpu._is_avx512_bf16_supported()
    return any(torch.cpu.get_capabilities().get(feature) for feature in _CPU_FEATURES)
