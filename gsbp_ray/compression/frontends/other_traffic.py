"""What a script sends between the replicas by itself. It counts, and must not undo the saving."""

import traceback
from collections.abc import Collection
from pathlib import Path
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist

from gsbp_ray.compression.replica.equalizing import differing
from gsbp_ray.compression.replica.sharding import local_part
from gsbp_ray.compression.sync.base import Synchronizer
from gsbp_ray.errors import SetupError
from gsbp_ray.transport import script_calls
from gsbp_ray.transport.channel import Channel

# The first step has the script's set-up in it. Averaging in half precision sends half of dense.
_JUDGED_STEPS, _HEAVY_SHARE = (2, 3), 0.2
_LIBRARIES = tuple(str(Path(file).parents[up]) for file, up in ((torch.__file__, 0), (__file__, 2)))
_counter: "ref[OtherTraffic] | None" = None  # of a script's several optimizers, one counts


class OtherTraffic:
    """The script's own calls in groups that reach another replica."""

    def __init__(self, world: Channel, remote_ranks: Collection[int]) -> None:
        """The ranks are numbered as in torch's default group."""
        global _counter
        self._world, self._remote = world, set(remote_ranks)
        if self._remote:  # an earlier one may belong to a training that is over
            _counter = ref(self)
        self._reached: WeakKeyDictionary[dist.ProcessGroup, set[int]] = WeakKeyDictionary()
        self._steps = self._heavy_steps = self._bytes = self._largest = 0
        self._line = ""
        script_calls.listen(self._count)

    def judge_step(self, synchronizer: Synchronizer) -> None:
        """After the optimizer's own step: raise if the replicas have averaged at full size."""
        self._steps, sent, self._bytes = self._steps + 1, self._bytes, 0
        if self._steps not in _JUDGED_STEPS or synchronizer.settings.name == "dense":
            self._largest = 0
            return
        if sent > _HEAVY_SHARE * synchronizer.method.setup.dense_bytes:
            self._heavy_steps += _are_in_step_already(synchronizer)
        if self._heavy_steps == len(_JUDGED_STEPS):
            raise SetupError(
                f"{self._line} sends {sent / 1e6:.3g} MB in each step to keep the ranks in step, "
                "so compression would save nothing. If it averages gradients, remove that. If it "
                "is the step of an optimizer that is split among the ranks, such as "
                "ZeroRedundancyOptimizer, use the plain optimizer, or split it inside each node."
            )

    def _count(self, group: dist.ProcessGroup, sent: int) -> None:
        global _counter
        if group not in self._reached:
            ranks = dist.distributed_c10d._world.pg_group_ranks.get(group, ())
            self._reached[group] = self._remote.intersection(ranks)
        if not self._reached[group]:
            return
        _counter = _counter if _counter and _counter() else ref(self)
        if _counter() is self:
            self._world.group_bytes += sent * self._world.world_size
        # Only calls that all ranks make, since all must come to the same verdict.
        if self._steps < _JUDGED_STEPS[-1] and group.size() >= self._world.world_size:
            self._bytes += sent
            if sent > self._largest:
                self._largest, self._line = sent, _calling_line()


def _are_in_step_already(synchronizer: Synchronizer) -> bool:
    """Whether most of the replicas' weights or gradients are the same, before any exchange."""
    parameters = synchronizer.parameters
    gradients = [p.grad for p in parameters.tensors]
    dense = [g if g is not None and not g.is_sparse else torch.zeros(0) for g in gradients]
    sizes = torch.tensor(synchronizer.method.setup.sizes)
    shares = [
        sizes[torch.tensor(differing(synchronizer.links.control, tensors))].sum() / sizes.sum()
        for tensors in (parameters.views, [local_part(g).to(parameters.device) for g in dense])
    ]
    return bool(min(shares) < 0.5)


def _calling_line() -> str:
    frames = reversed(traceback.extract_stack())
    outside = (f for f in frames if not f.filename.startswith(_LIBRARIES))
    frame = next(outside)
    return f"line {frame.lineno} of {frame.filename}, `{frame.line}`,"
