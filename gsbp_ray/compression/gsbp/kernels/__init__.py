"""The sampler and the codec of `gsbp`, once for each kind of device.

`reference` defines what they compute. `cpu` (Numba) and `cuda` (Triton) do the same, fused, and
touch only the drawn blocks. `arguments` says what they take.
"""

from importlib import import_module
from types import ModuleType

import torch


def kernels_for(device: torch.device) -> ModuleType:
    name = device.type if device.type in ("cpu", "cuda") else "reference"
    return import_module(f"{__name__}.{name}")
