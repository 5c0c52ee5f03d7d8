"""Python imports this as it starts, in every process of `gsbp run` and of a script's job."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


class _Refusal:
    """Only a process that uses torch needs gsbp-ray, and that must not go on uncompressed."""

    def __init__(self, cause: ImportError) -> None:
        self._cause = cause

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch":
            sys.exit(f"gsbp run: install gsbp-ray-light for {sys.executable}: {self._cause}")


sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
if (_hidden := PathFinder.find_spec(__name__)) and _hidden.loader:  # the environment's own
    _hidden.loader.exec_module(module_from_spec(_hidden))
try:
    from gsbp_ray.takeover import hooks
except ImportError as error:
    sys.meta_path.insert(0, _Refusal(error))
else:
    hooks.install()
