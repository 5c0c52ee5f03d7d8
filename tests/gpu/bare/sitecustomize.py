"""Makes a Python process look like that of a GPU machine with only torch, Triton and numpy.

Without Numba, the CPU's tensors go to the kernels' definitions in plain torch.
"""

import sys
from importlib import import_module
from types import ModuleType

_ABSENT = """
    accelerate filelock httpx lightning matplotlib msgspec numba PIL psutil pyarrow pydantic pytest
    ray safetensors scipy sklearn torchvision transformers yaml zmq
"""
_IN_PLAIN_TORCH = {
    "gsbp_ray.compression.gsbp.kernels.cpu": "gsbp_ray.compression.gsbp.kernels.reference",
    "gsbp_ray.compression.replica.checksums_cpu": "gsbp_ray.compression.replica.checksums",
}


class _Alias(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):  # torch looks through all modules while it is being imported
            raise AttributeError(name)
        return getattr(import_module(_IN_PLAIN_TORCH[self.__name__]), name)


sys.modules.update(dict.fromkeys(_ABSENT.split()))
sys.modules.update({name: _Alias(name) for name in _IN_PLAIN_TORCH})
