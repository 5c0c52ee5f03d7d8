"""Finds the models that a script trains in parallel, and refuses what cannot be taken over."""

import gc
import os
from collections.abc import Callable, Collection
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from gsbp_ray.compression.checks.agreement import describe_model, digest, require_same
from gsbp_ray.compression.frontends.framework import has_other_ranks, joins_hub, nodes_to_replicate
from gsbp_ray.compression.frontends.kept_ddp import is_averaging_needed, unwrap
from gsbp_ray.compression.replica.equalizing import broadcast_tensors
from gsbp_ray.compression.replica.rank_local import is_rank_local, mark_ignored
from gsbp_ray.errors import SetupError
from gsbp_ray.script.job import ScriptJob
from gsbp_ray.transport.channel import Channel
from gsbp_ray.transport.torch_transport import TorchTransport

# A script may load or initialize weights between its first passes.
_MOST_CHANGES_WITHOUT_A_STEP = 3


class Wrapped:
    """What is known of one DDP wrapper, until an optimizer takes over from it."""

    def __init__(self, start_bytes: int) -> None:
        self.start_bytes, self._digests = start_bytes, set[str]()
        self.watch: RemovableHandle | None = None

    @torch.compiler.disable
    def before_forward(self, wrapper: nn.Module, _: Any) -> None:
        if is_averaging_needed(wrapper) or not (wrapper.training and torch.is_grad_enabled()):
            return
        self._digests.add(digest([p for p in wrapper.parameters() if p.requires_grad][-2:]))
        if len(self._digests) > _MOST_CHANGES_WITHOUT_A_STEP:
            raise SetupError(
                f"the weights of {type(unwrap(wrapper)).__name__} change, but no "
                "torch.optim.Optimizer steps on them, so there is no step to compress. Give the "
                "model's own parameters to one, in place of updates by hand or of master weights."
            )


wrappers: WeakKeyDictionary[DistributedDataParallel, Wrapped] = WeakKeyDictionary()
sharded: WeakSet[nn.Module] = WeakSet()  # in each replica, where the script would span them all


def make_ddp(
    plain: Callable[..., None], wrapper: DistributedDataParallel, /, *arguments: Any, **given: Any
) -> None:
    if not ScriptJob.current().compresses:
        plain(*arguments, **given)
        wrappers[wrapper] = Wrapped(start_bytes=0)
        return
    for name in "device_mesh", "mixed_precision", "delay_all_reduce_named_params":
        if given.get(name) is not None:
            raise SetupError(f"DDP's {name} cannot work with compression: leave that argument out")
    # DDP would send all weights, which most scripts have the same on all ranks already.
    syncs = given.get("init_sync", True) and "init_sync" in plain.__code__.co_varnames
    plain(*arguments, **given | ({"init_sync": False} if syncs else {}))
    mark_ignored(model := wrapper.module)
    channel = Channel(TorchTransport(wrapper.process_group), next(model.parameters()).device)
    if syncs:
        require_same(channel, {"models": describe_model(model)})
        tensors = [*model.parameters(), *model.buffers()]
        broadcast_tensors(channel, (tensor for tensor in tensors if not is_rank_local(tensor)))
    wrappers[wrapper] = wrapped = Wrapped(channel.bytes_sent)
    if channel.world_size > 1:
        wrapped.watch = wrapper.register_forward_pre_hook(wrapped.before_forward)


def fully_shard(plain: Callable[..., Any], _: None, /, module: Any, **given: Any) -> Any:
    """Shards inside each replica only: HSDP's, or else each node. A site is one replica."""
    compresses = ScriptJob.current().compresses and not joins_hub({})
    if compresses and (mesh := _mesh_of_a_replica(given.get("mesh"))):
        given["mesh"] = mesh
        sharded.update(module if isinstance(module, list) else [module])
    return plain(module, **given)


@cache
def _mesh_of_a_replica(mesh: Any) -> Any:
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

    if mesh is None or mesh.ndim == 1:
        if (nodes := nodes_to_replicate({})) == 1:
            return None
        if mesh and mesh.size() < dist.get_world_size():
            raise SetupError(
                "fully_shard can be compressed only over all ranks, or on a mesh "
                "of replicas x shards, and not beside tensor or pipeline parallelism"
            )
        kind = mesh.device_type if mesh else "cuda" if torch.cuda.is_available() else "cpu"
        mesh = init_device_mesh(kind, (nodes, int(os.environ["LOCAL_WORLD_SIZE"])))
    if mesh.ndim > 2 or mesh.size() < dist.get_world_size():
        raise SetupError("compression cannot work beside tensor or pipeline parallelism")
    return DeviceMesh.from_group(mesh.get_group(1), mesh.device_type) if mesh.size(0) > 1 else None


def refuse_fsdp_1(plain: Callable[..., None], _: Any, /, *arguments: Any, **keywords: Any) -> None:
    if ScriptJob.current().compresses and has_other_ranks():
        raise SetupError("FullyShardedDataParallel cannot be compressed: use fully_shard, or DDP")
    plain(*arguments, **keywords)


def refuse_deepspeed(
    plain: Callable[..., Any], _: None, /, *arguments: Any, **keywords: Any
) -> Any:
    if ScriptJob.current().compresses:
        raise SetupError("DeepSpeed cannot be compressed: use DDP, or fully_shard")
    return plain(*arguments, **keywords)


def outermost_holders(tensors: Collection[Tensor]) -> list[nn.Module]:
    """The models that these parameters belong to, since an optimizer does not know them."""
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    holders = [
        module
        for module in modules
        if "_modules" in vars(module) and any(p in tensors for p in module.parameters())
    ]
    inner = {id(child) for module in holders for child in module.children()}
    outermost = [module for module in holders if id(module) not in inner]
    outermost.sort(key=lambda module: -sum(map(Tensor.numel, module.parameters())))
    found: list[nn.Module] = []
    for module in outermost:  # a loss or a wrapper may hold a part of the model too
        known = {parameter for earlier in found for parameter in earlier.parameters()}
        if any(p in tensors and p not in known for p in module.parameters()):
            found.append(module)
    return found
