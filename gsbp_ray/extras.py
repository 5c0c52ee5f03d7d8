"""Imports a package that only some jobs need."""

import socket
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from gsbp_ray.errors import SetupError


def optional_module(name: str, extra: str, field: str) -> Any:
    """`field` is the part of the spec that has asked for it."""
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise SetupError(
            f"{field}: {socket.gethostname()} has no {error.name}; install gsbp-ray[{extra}]"
        ) from error


def is_light_install() -> bool:
    return not all(map(find_spec, ("ray", "fastapi")))


def needs_whole_install(module: str | None) -> str:
    advice = "uninstall gsbp-ray-light, and install gsbp-ray"
    return f"this is not part of the light install, which has no {module}: {advice}"
