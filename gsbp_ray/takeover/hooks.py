"""What is wrapped in each library, once the script has imported it. Nothing here imports one."""

import atexit
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

import wrapt

from gsbp_ray.script import summary

# By library: its function, and ours that is called in its place as `ours(plain, self, *arguments)`.
_WRAPPED = {
    "torch": {
        "optim.Optimizer.__init__": "optimizers.make",
        "amp.GradScaler.step": "optimizers.step_with_scale",
        "nn.parallel.DistributedDataParallel.__init__": "models.make_ddp",
        "distributed.destroy_process_group": "optimizers.destroy_group",
    },
    "torch.distributed.algorithms.join": {"Join.__init__": "optimizers.make_join"},
    "torch.distributed.fsdp": {
        "fully_shard": "models.fully_shard",
        "FullyShardedDataParallel.__init__": "models.refuse_fsdp_1",
    },
    "deepspeed": {"initialize": "models.refuse_deepspeed"},
    "accelerate.accelerator": {"Accelerator.log": "trainers.log_of_accelerate"},
    "transformers.trainer": {"Trainer.log": "trainers.log_of_transformers"},
    "lightning.pytorch.trainer.trainer": {"Trainer.__init__": "trainers.make_lightning_trainer"},
}


def install() -> None:
    for library in _WRAPPED:
        wrapt.register_post_import_hook(_wrap, library)
    wrapt.register_post_import_hook(_mix_into_trainers, "transformers.trainer")
    atexit.register(summary.conclude)  # first, so that it comes after a site has finished


def _wrap(library: ModuleType) -> None:
    for path, ours in _WRAPPED[library.__name__].items():
        wrapt.wrap_function_wrapper(library, path, _calling(ours))


def _calling(ours: str) -> Callable[..., Any]:
    def call(plain: Callable[..., Any], instance: Any, arguments: Any, keywords: Any) -> Any:
        return _load(ours)(plain, instance, *arguments, **keywords)

    return call


def _mix_into_trainers(library: Any) -> None:
    def new(kind: type, /, *_: Any, **__: Any) -> Any:
        return object.__new__(_load("trainers.with_compression")(kind))

    library.Trainer.__new__ = staticmethod(new)


def _load(name: str) -> Any:
    """On first use, so that a launcher or a loader's process pays nothing."""
    module, function = name.split(".")
    return getattr(import_module(f"{__package__}.{module}"), function)
