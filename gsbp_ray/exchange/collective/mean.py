"""The replicas' mean between two rounds: exact, at two bits a value, or for nothing."""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from gsbp_ray.compression.blocks import Blocks
from gsbp_ray.compression.gsbp.kernels import kernels_for, wire
from gsbp_ray.compression.gsbp.kernels.arguments import Mean
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.method import WeightMethod
from gsbp_ray.compression.replica.equalizing import (
    are_finite,
    differing,
    diverged,
    equalize_weights,
    on_any_rank,
)
from gsbp_ray.compression.replica.local_weights import LocalWeights
from gsbp_ray.compression.replica.replica import Replica
from gsbp_ray.transport.channel import Channel
from gsbp_ray.transport.links import Links

_BLOCKS_AT_ONCE, _VALUES_AT_ONCE, _RECORD = 2**21, 2**22, wire.record_size(bits=2)


def exact_mean(
    links: Links,
    method: WeightMethod,
    replica: Replica,
    indices: Sequence[int],
    edited: Sequence[bool],
) -> dict[int, Tensor]:
    """Of these tensors, in fp32. The model's own may be overwritten with it."""
    weights = [replica.values(index, edited[index]) for index in indices]
    equalize_weights(links, weights, [edited[index] for index in indices])
    # A sum of three equal values is rounded, which would move those that no replica has trained.
    rounding = links.membership.replicas * torch.finfo().eps
    for index, mean in zip(indices, weights, strict=True):
        if links.membership.replicas > 2 and method.steps and not edited[index]:
            pieces = (each.split(_VALUES_AT_ONCE) for each in (mean, method.shared[index]))
            for part, shared in zip(*pieces, strict=True):
                torch.where(part.isclose(shared, rounding, 0), shared, part, out=part)
    return dict(zip(indices, weights, strict=True))


def show_mean(links: Links, method: WeightMethod, replica: Replica, is_exact: bool) -> None:
    """Write it into the model, the same on all ranks. It changes no state.

    Only the exact mean is sure to obey an edit, so an edited tensor gets that in any case.
    """
    local = replica.local
    # Equal weights cost only their checksums. Adam's first step is all of one size, which the
    # code's two levels would halve.
    own = not are_finite(local.views), is_exact or replica.holds_the_mean or method.steps < 2
    flags = on_any_rank(links.world, [*own, not method.has_caught_up(), *replica.edited()])
    has_diverged, is_exact, lags, *edited = flags
    if has_diverged:
        raise diverged()
    exact = {index for index in replica.indices if is_exact or edited[index]}
    masked = [i for i in replica.indices if local.keeps_zeros(i) and i not in exact]
    exact.update(compress(masked, differing(links.world, [local.kept_zeros(i) for i in masked])))
    for index, mean in exact_mean(links, method, replica, sorted(exact), edited).items():
        local.views[index].copy_(mean)
    others = [index for index in replica.indices if index not in exact]
    if others and lags:
        _show_coded_mean(links.control, method.state["shared_weights"], local, others)
    else:
        replica.show_estimate(own_share=0, indices=others)


def _show_coded_mean(
    channel: Channel, shared: Tensor, local: LocalWeights, indices: Sequence[int]
) -> None:
    """As one round over all blocks of these tensors, which has no gain and no error feedback."""
    device, replicas = channel.device, channel.world_size
    kernels, blocks = kernels_for(device), Blocks([*map(len, local.views)], device, local.widths)
    is_chosen = torch.isin(blocks.tensor_of, torch.tensor(indices, device=device))
    owners = 1 if replicas == 2 else replicas  # two just swap their records
    for chosen in is_chosen.nonzero().flatten().split(_BLOCKS_AT_ONCE):
        padded = torch.cat([chosen, chosen[:1].expand(-len(chosen) % owners)]).view(owners, -1)
        sent = torch.empty(*padded.shape, _RECORD, dtype=torch.uint8, device=device)
        kernels.encode(blocks, padded.view(-1), shared, local, sent)
        if owners == 1:
            mean = Mean(channel.all_gather(sent), (0.5, 0.5))
        else:
            received, reduced = channel.all_to_all(sent), torch.empty_like(sent[0])
            kernels.reduce(blocks, padded[channel.rank], received, reduced, UpdateRule())
            mean = Mean(channel.all_gather(reduced).view(1, 1, -1, _RECORD)[:, :, : len(chosen)])
        kernels.show(blocks, chosen, shared, mean, local)
