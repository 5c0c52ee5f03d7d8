"""What the models of Hugging Face's hub have in common: `hf:` and `timm:`."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gsbp_ray.errors import SetupError
from gsbp_ray.extras import optional_module
from gsbp_ray.workloads.data.node_cache import alone


def hub_library(name: str, extra: str, field: str = "model.name") -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would fill a job's log
    return optional_module(name, extra, field)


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
