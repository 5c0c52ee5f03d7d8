"""SparseLoCo (Sarfi et al., 2025).

Replicas train alone for H steps. Each adds its change to an error buffer that decays, and sends
the largest values of every chunk of that to all the others, at 2 bits each. Error feedback takes
the place of DiLoCo's outer momentum.
"""

from bisect import bisect_right
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from gsbp_ray.compression.baselines.periodic import PeriodicMethod
from gsbp_ray.compression.baselines.sparse_coding import IndexCode, pack, packed_size, unpack
from gsbp_ray.compression.method import Setup
from gsbp_ray.compression.rounds.round import Layout, Round
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.methods import SparselocoOptions

CHUNK = 4096
_LEVEL_BYTES = 4  # a chunk's two magnitudes, in bf16
_LLOYD_ROUNDS = 4


class Sparseloco(PeriodicMethod):
    def __init__(self, setup: Setup, options: SparselocoOptions) -> None:
        super().__init__(setup)
        self.options = options
        self._chunks = -(-setup.size // CHUNK)
        self._chunk = -(-setup.size // self._chunks)  # even chunks leave next to no padding
        self.period = max(options.period, self._steps_to_afford_count(1))
        counts = range(1, self._chunk + 1)
        self.count = bisect_right(counts, self.period, key=self._steps_to_afford_count)
        self._code = IndexCode(self.count, self._chunk)
        self.own_plan = RoundPlan(setup.ratio, self.period)
        # Times the outer rate already, so it is what the weights have still to move.
        self.state["error"] = setup.zeros()

    def layout(self, plan: RoundPlan, step: int, span: int) -> Layout:
        return self._layout_at(self.count)

    def write_payload(self, round_: Round, weights: Sequence[Tensor]) -> None:
        error = torch.cat(list(weights)).sub_(self.state["shared_weights"])
        error.mul_(-self.options.outer_lr).add_(self.state["error"], alpha=self.options.error_decay)
        round_.payload.copy_(self._encode(error).flatten())
        round_.notes["error"] = error

    def apply(self, round_: Round, weights: Sequence[Tensor]) -> None:
        error, total = round_.notes["error"], self.setup.zeros()
        for rank, records in enumerate(round_.received.unflatten(1, (self._chunks, -1))):
            sent = self._decode(records)
            total += sent
            if rank == self.channel.rank:
                error -= sent
        self.state["shared_weights"].sub_(self.checked(total), alpha=1 / self.setup.replicas)
        self.state["error"].copy_(error)
        torch._foreach_copy_(list(weights), self.shared)

    def _layout_at(self, count: int) -> Layout:
        record = _LEVEL_BYTES + packed_size(count, 2) + IndexCode(count, self._chunk).size
        return Layout(1, self._chunks * record)

    def _steps_to_afford_count(self, count: int) -> int:
        return self.steps_to_afford(self._layout_at(count))

    def _encode(self, error: Tensor) -> Tensor:
        """A value becomes its sign, and the mean of the chunk's larger or smaller magnitudes."""
        chunks = pad(error, (0, -len(error) % self._chunks)).view(self._chunks, -1)
        indices = chunks.abs().topk(self.count, sorted=False).indices.sort().values
        values = chunks.gather(1, indices)
        levels = sizes = values.abs()
        for _ in range(_LLOYD_ROUNDS):
            is_large = sizes > levels.mean(1, keepdim=True)
            groups = torch.stack([~is_large, is_large], 1)
            levels = (sizes[:, None] * groups).sum(2) / groups.sum(2).clamp(min=1)
        codes = pack(is_large + 2 * (values < 0), 2)
        return torch.cat(
            [levels.bfloat16().view(torch.uint8), codes, self._code.encode(indices)], 1
        )

    def _decode(self, records: Tensor) -> Tensor:
        parts = [_LEVEL_BYTES, packed_size(self.count, 2), self._code.size]
        level_bytes, packed, indices = records.split(parts, 1)
        levels = level_bytes.flatten().clone().view(torch.bfloat16).view(-1, 2).float()
        values = torch.cat([levels, -levels], 1).gather(1, unpack(packed, self.count, 2))
        chunks = values.new_zeros((self._chunks, self._chunk))
        return chunks.scatter_(1, self._code.decode(indices), values).flatten()[: self.setup.size]
