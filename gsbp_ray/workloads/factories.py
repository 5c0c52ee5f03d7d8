"""Calls a user's own code, named as package.module:factory."""

import inspect
import pkgutil
import socket
from collections.abc import Callable, Mapping
from typing import Any

from gsbp_ray.errors import SetupError

TRUTHS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}


def call_factory(field: str, name: str, /, **arguments: Any) -> Any:
    return find_factory(field, name)(**arguments)


def with_truths(builder: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """In YAML 1.2 `no` is text, which Python takes for true. It stays so where text is expected."""
    parameters = inspect.signature(builder).parameters

    def takes_text(name: str) -> bool:
        declared = parameters.get(name)
        hint = str(declared and declared.annotation)
        return (
            bool(declared and isinstance(declared.default, str))
            or "str" in hint
            or "Literal" in hint
        )

    return {
        name: value if takes_text(name) else TRUTHS.get(str(value).lower(), value)
        for name, value in options.items()
    }


def find_factory(field: str, name: str) -> Any:
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        where = socket.gethostname()
        raise SetupError(f"{field}: cannot import {name} on {where}: {error}") from error
    # What a module has merely imported, such as os.system, was not offered by it.
    package = name.partition(":")[0].partition(".")[0]
    if str(getattr(factory, "__module__", "")).partition(".")[0] != package:
        raise SetupError(f"{field}: {name} is not a function or class of the package {package}")
    return factory
