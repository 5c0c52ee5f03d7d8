"""Whether a node has what the GPU kernels need, for `gsbp doctor`."""

import ctypes
import os
import re
import shutil
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

Version = tuple[int, int]
_OLDEST_FOR_TRITON = (7, 0)  # the limit that torch itself sets


@dataclass(frozen=True)
class GpuFacts:
    torch_cuda: str | None
    driver_cuda: Version | None  # the newest CUDA that the driver runs
    capabilities: dict[str, Version]  # by the card's name
    architectures: list[str]  # that torch was compiled for, such as sm_80 or compute_90
    has_triton: bool
    compiler: str | None
    has_python_headers: bool

    @classmethod
    def here(cls) -> "GpuFacts":
        cards = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]  # as in Triton
        return cls(
            torch.version.cuda,
            _driver_cuda(),
            {torch.cuda.get_device_name(i): torch.cuda.get_device_capability(i) for i in cards},
            torch.cuda.get_arch_list(),
            find_spec("triton") is not None,
            next(filter(None, map(shutil.which, compilers)), None),
            Path(sysconfig.get_config_h_filename()).with_name("Python.h").exists(),
        )

    def describe(self) -> str:
        cards = (f"{name} (capability {_spell(c)})" for name, c in self.capabilities.items())
        return (
            f"{', '.join(cards)}; torch for CUDA {self.torch_cuda}, a driver for CUDA "
            f"{_spell(self.driver_cuda or ())}, and Triton with {self.compiler}"
        )

    def problems(self) -> Iterator[str]:
        if not self.torch_cuda:
            yield "this torch was built without CUDA"
        elif not self.driver_cuda:
            yield "NVIDIA's driver does not load; a container needs --gpus all"
        elif self.driver_cuda[0] < int(self.torch_cuda.partition(".")[0]):
            yield (
                f"torch was built for CUDA {self.torch_cuda}, and the driver runs at most "
                f"{_spell(self.driver_cuda)}: update the driver, or install a build that fits it"
            )
        elif not self.capabilities:
            yield "torch finds no GPU; see CUDA_VISIBLE_DEVICES and nvidia-smi"
        for name, capability in self.capabilities.items():
            card = f"{name} has compute capability {_spell(capability)}"
            if capability < _OLDEST_FOR_TRITON:
                yield f"{card}, and Triton needs {_spell(_OLDEST_FOR_TRITON)}"
            elif not any(_runs_on(built, capability) for built in self.architectures):
                yield f"{card}, and this torch was built for {', '.join(self.architectures)}"
        if not self.has_triton:
            yield "Triton is not installed"
        if not self.compiler:
            yield "Triton needs a C compiler: install gcc, or name one in CC"
        if not self.has_python_headers:
            yield "Triton needs Python.h: install Python's headers, such as python3-dev"


def _driver_cuda() -> Version | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    number = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(number))
    return number.value // 1000, number.value % 1000 // 10


def _runs_on(architecture: str, capability: Version) -> bool:
    """Machine code runs on later cards of its generation, and PTX on all later ones."""
    built = divmod(int(re.sub(r"\D", "", architecture)), 10)
    is_ptx = architecture.startswith("compute_")
    return built <= capability and (is_ptx or built[0] == capability[0])


def _spell(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
