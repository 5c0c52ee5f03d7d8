"""Models that `fully_shard` has split inside a node: each rank exchanges its own shard."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gsbp_ray.errors import SetupError

ADVICE = (
    "Shard it with torch.distributed.fsdp.fully_shard over the ranks of one node, as in "
    "fully_shard(model, mesh=mesh['shard']) with a mesh of nodes x ranks per node."
)


def is_sharded(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and hasattr(tensor, "_local_tensor")


def local_part(tensor: Tensor) -> Tensor:
    """The same memory."""
    return getattr(tensor, "_local_tensor", tensor)


def reshard(model: nn.Module) -> None:
    """After a forward pass without a backward one, FSDP would go on with the gathered weights."""
    for module in _fsdp_modules(model, "FSDPModule"):
        module.reshard()


def shard_mesh(model: nn.Module, parameters: Sequence[Tensor]) -> Any:
    """None for a model that is whole. Raises where it is split in a way that cannot work."""
    if _fsdp_modules(model, "FullyShardedDataParallel"):
        raise SetupError(f"FullyShardedDataParallel (FSDP1) is not supported. {ADVICE}")
    meshes = {getattr(parameter, "device_mesh", None) for parameter in parameters}
    if meshes == {None}:
        return None
    mesh: Any = meshes.pop()
    if not _fsdp_modules(model, "FSDPModule"):
        raise SetupError(f"tensor parallelism and other DTensors are not supported. {ADVICE}")
    if meshes:
        raise SetupError(f"the model's parameters are not all on one mesh. {ADVICE}")
    is_hybrid = mesh.ndim == 2 and all(p.placements[0].is_replicate() for p in parameters)  # type: ignore[attr-defined]
    if mesh.ndim > 1 and not is_hybrid:
        raise SetupError(f"tensor parallelism beside FSDP is not supported. {ADVICE}")
    return mesh


def keep_gradients_in_replica(model: nn.Module) -> None:
    """Ends HSDP's dense average between the replicas. It has no switch for that."""
    alone = dist.new_group([dist.get_rank()], use_local_synchronization=True)
    for module in _fsdp_modules(model, "FSDPModule"):
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for group in filter(None, groups):
            group.mesh_info.replicate_process_group = alone


def first_value(tensor: Any) -> int:
    """Where this rank's part begins among the values of the whole."""
    if not is_sharded(tensor):
        return 0
    if not tensor.placements[-1].is_shard(0):
        raise SetupError("a site's tensors must be sharded along their first dimension")
    mesh, rows = tensor.device_mesh, len(tensor)
    rows_in_a_shard = -(-rows // mesh.size(mesh.ndim - 1))
    return mesh.get_local_rank(mesh.ndim - 1) * rows_in_a_shard * (tensor.numel() // rows)


def whole_of(tensor: Any) -> Tensor:
    """All ranks that hold a shard of it call this."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor


def like(tensor: Tensor, part: Tensor) -> Tensor:
    """That `local_part`, sharded as the tensor is."""
    if not is_sharded(tensor):
        return part
    local_part(made := torch.empty_like(tensor)).copy_(part)
    return made


def as_plain(tensor: Any) -> Any:
    """A shard as a tensor and plain values, which `as_sharded` puts together again."""
    if not is_sharded(tensor):
        return tensor
    placement = tensor.placements[-1]
    layout = {"shape": tuple(tensor.shape), "stride": tensor.stride()}
    return {"shard": local_part(tensor), "dim": getattr(placement, "dim", None), **layout}


def as_sharded(state: Any, mesh: Any) -> Any:
    if isinstance(state, list):
        return [as_sharded(entry, mesh) for entry in state]
    if not isinstance(state, dict):
        return state
    if "shard" not in state:
        return {key: as_sharded(value, mesh) for key, value in state.items()}
    from torch.distributed.tensor import DTensor, Replicate, Shard  # slow to import

    placement = Replicate() if state["dim"] is None else Shard(state["dim"])
    shape, stride = torch.Size(state["shape"]), state["stride"]
    placements = [*[Replicate()] * (mesh.ndim - 1), placement]
    return DTensor.from_local(state["shard"], mesh, placements, shape=shape, stride=stride)


def _fsdp_modules(model: nn.Module, kind: str) -> list[Any]:
    # A script that has not imported FSDP has none, and need not wait for that import.
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [m for m in model.modules() if isinstance(m, getattr(fsdp, kind))] if fsdp else []
