"""What the models of Hugging Face's hub have in common: `hf:` and `timm:`."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from gsbp_ray.errors import SetupError
from gsbp_ray.extras import optional_module
from gsbp_ray.workloads.data.node_cache import alone


def hub_library(name: str, extra: str, field: str = "model.name") -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would fill a job's log
    return optional_module(name, extra, field)


def peft_library(field: str = "model.name") -> Any:
    """PEFT, and bitsandbytes if that is installed, which PEFT would import later."""
    if find_spec("bitsandbytes") and "bitsandbytes" not in sys.modules:
        # On some processors it would fetch and run code from the hub, through this package.
        kernels, sys.modules["kernels"] = sys.modules.get("kernels"), ModuleType("kernels")
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        try:
            import_module("bitsandbytes")
        finally:
            del sys.modules["kernels"]
            sys.modules.update({"kernels": kernels} if kernels else {})
    return hub_library("peft", "lora", field)


@contextmanager
def fetching(model_name: str, advice: str) -> Iterator[None]:
    """One worker of a node downloads, and the others then find the files."""
    try:
        with alone("download-weights"):
            yield
    except (SetupError, MemoryError):
        raise
    except Exception as error:  # each library has kinds of its own
        cause = " ".join(str(error).split())[:400]
        raise SetupError(
            f"model.name: {socket.gethostname()} cannot load {model_name}; {advice} ({cause})"
        ) from error
