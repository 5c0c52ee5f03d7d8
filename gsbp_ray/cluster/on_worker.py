"""Names a function for the workers, so that the processes that pass it on need not import it."""

import gc
import sys
from importlib import import_module
from types import ModuleType
from typing import Any


class OnWorker:
    def __init__(self, module: str, name: str) -> None:
        self._module = module
        self.__name__ = name  # Ray Train names its task after it

    def __call__(self, *arguments: Any) -> Any:
        return getattr(_import_quickly(self._module), self.__name__)(*arguments)


def _import_quickly(name: str) -> ModuleType:
    """A quarter of torch's import would go to searching its objects for garbage, in vain."""
    if name in sys.modules:
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()
