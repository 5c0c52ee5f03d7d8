"""Models that `fully_shard` has split inside a node: each rank exchanges its own shard."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gsbp_ray.errors import SetupError
from gsbp_ray.transport.base import Transport
from gsbp_ray.transport.channel import Channel

_ADVICE = (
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
        raise SetupError(f"FullyShardedDataParallel (FSDP1) is not supported. {_ADVICE}")
    meshes = {getattr(parameter, "device_mesh", None) for parameter in parameters}
    if meshes == {None}:
        return None
    mesh: Any = meshes.pop()
    if not _fsdp_modules(model, "FSDPModule"):
        raise SetupError(f"tensor parallelism and other DTensors are not supported. {_ADVICE}")
    if meshes:
        raise SetupError(f"the model's parameters are not all on one mesh. {_ADVICE}")
    if mesh.ndim > 1:
        raise SetupError(
            f"the model is on a mesh of {mesh.ndim} dimensions, as with HSDP, which would send "
            f"dense gradients between the nodes as well. {_ADVICE}"
        )
    return mesh


def counterparts(mesh: Any, transport: Transport, device: torch.device) -> Transport:
    """The ranks that hold the same shard as this one. All ranks of `transport` call it."""
    own = mesh.mesh.tolist()
    places = Channel(transport, device).gather_json([own, mesh.get_local_rank(), transport.node])
    meshes, positions, nodes = zip(*places, strict=True)
    if len(set(positions)) == 1:  # the script has given their group
        return transport
    if len({len(ranks) for ranks in meshes}) > 1:
        raise SetupError("all nodes must shard the model over the same number of ranks")
    if all(ranks == own for ranks in meshes) and len(set(nodes)) > 1:
        raise SetupError(f"the model is sharded across nodes, so none has all of it. {_ADVICE}")
    groups = [[r for r, at in enumerate(positions) if at == shard] for shard in range(len(own))]
    found = transport.split(groups)
    assert found is not None
    return found


def as_plain(tensor: Any) -> Any:
    """A shard as a tensor and plain values, which `as_sharded` puts together again."""
    if not is_sharded(tensor):
        return tensor
    [placement] = tensor.placements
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
    return DTensor.from_local(state["shard"], mesh, [placement], shape=shape, stride=stride)


def _fsdp_modules(model: nn.Module, kind: str) -> list[Any]:
    # A script that has not imported FSDP has none, and need not wait for that import.
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [m for m in model.modules() if isinstance(m, getattr(fsdp, kind))] if fsdp else []
