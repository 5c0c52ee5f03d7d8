"""How a hub and its sites follow the same entries: the open rounds, and the tensors in messages."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gsbp_ray.compression.blocks import BLOCK, Blocks, count_blocks
from gsbp_ray.compression.gsbp.kernels import wire
from gsbp_ray.compression.gsbp.kernels.arguments import CHECKSUM_BITS, CHECKSUM_LIMIT, Draw, Mean
from gsbp_ray.compression.gsbp.kernels.posterior import rate_bytes
from gsbp_ray.compression.gsbp.shared_state import Sampler, SharedState, rate_of_round
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.replica.checksums import weight_checksums
from gsbp_ray.exchange.hub.protocol.messages import Entry, Plan, Progress, RunDescription, Snapshot
from gsbp_ray.records.file_bytes import Content, chunks_of
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.transport.tensor_files import LazyTensors, copy_in_chunks, joined

Tensors = Mapping[str, Tensor]

SCALES = "drift's scales"
_WEIGHTS, _BUFFER, _FROZEN = "weights/", "buffer/", "frozen/"
# Blocks start out overdue, so each is drawn once before any is judged by its energy.
_NEVER_DRAWN = 2**24


def sizes_of(run: RunDescription) -> list[int]:
    return [math.prod(layout["shape"]) for layout in run.layouts]


def widths_of(run: RunDescription) -> list[int]:
    return [layout.get("width", 0) for layout in run.layouts]


def blocks_of(run: RunDescription) -> Blocks:
    """On the host."""
    return Blocks(sizes_of(run), torch.device("cpu"), widths_of(run))


def block_count_of(run: RunDescription) -> int:
    return count_blocks(sizes_of(run), widths_of(run))


def most_bytes(run: RunDescription, buffer_bytes: int = 2**28) -> int:
    """Of a message's body. A snapshot takes under 7 for each value of whole blocks."""
    return 7 * max(BLOCK * block_count_of(run), run.most_values) + buffer_bytes


def plan_of(plan: Plan) -> RoundPlan:
    return RoundPlan(plan.ratio, plan.every, plan.delay)


def rate_of(plan: Plan, progress: Progress, device: torch.device) -> Tensor:
    """A round's learning rate, as the kernels take it."""
    rate = rate_of_round(max(progress.rates, default=0), progress.peak_rate, plan.every)
    return rate_bytes(rate, device)


def name_weights(weights: Mapping[int, Tensor], buffers: Mapping[str, Tensor] = {}) -> Tensors:
    """As a message's body has them: flat tensors by their place, and buffers by their name."""
    return joined(_named(_WEIGHTS, weights), _named(_BUFFER, buffers))


def name_frozen(frozen: Tensors) -> Tensors:
    return _named(_FROZEN, frozen)


def frozen_in(tensors: Tensors) -> Tensors:
    return _under(_FROZEN, tensors, str)


def weights_in(tensors: Tensors) -> Mapping[int, Tensor]:
    return _under(_WEIGHTS, tensors, int)


def buffers_in(tensors: Tensors) -> dict[str, Tensor]:
    """Copies, which do not keep a large body alive."""
    return {name: tensor.clone() for name, tensor in _under(_BUFFER, tensors, str).items()}


def in_fewest_bytes(weights: Mapping[int, Tensor]) -> Mapping[int, Tensor]:
    """Each in bf16 if that holds it exactly, as it does most pretrained weights."""

    def narrowed(index: int) -> Tensor:
        narrow = (exact := weights[index]).bfloat16()
        return narrow if torch.equal(narrow.to(exact.dtype), exact) else exact

    return LazyTensors.of(weights, narrowed)


def _named(prefix: str, tensors: Mapping[Any, Tensor]) -> Tensors:
    return LazyTensors({f"{prefix}{key}": partial(tensors.__getitem__, key) for key in tensors})


def _under(prefix: str, tensors: Tensors, key: Callable[[str], Any]) -> Mapping[Any, Tensor]:
    names = (name for name in tensors if name.startswith(prefix))
    return LazyTensors({key(n[len(prefix) :]): partial(tensors.__getitem__, n) for n in names})


def as_tensor(body: Content) -> Tensor:
    """A round's bytes, without a copy where they can be written."""
    own = body if isinstance(body, bytearray) else bytearray().join(chunks_of(body))
    return torch.frombuffer(own, dtype=torch.uint8)


def mean_in(entry: Entry, body: Content, plan: Plan, rule: UpdateRule) -> Mean:
    """A round's update, on the host. The kernels follow its size without a check of their own."""
    shares, size = tuple(entry.shares) or (1.0,), wire.record_size(rule.bits_at(plan_of(plan)))
    if len(shares) > 2 or len(body) != len(shares) * plan.blocks * size:
        raise ValueError(f"entry {entry.number} does not fit its round")
    return Mean(as_tensor(body).view(len(shares), 1, plan.blocks, size), shares)


def checksum_of(shared: SharedState) -> int:
    return int(weight_checksums(shared.weights).sum())


def load_snapshot(shared: SharedState, tensors: Tensors) -> None:
    """It may lack weights that are the same already, and a momentum that is at rest."""
    shared.restart(weights_in(tensors))
    for name, tensor in shared.momentum().items():
        copy_in_chunks(tensors, name, tensor) if name in tensors else tensor.zero_()


class OpenRound(NamedTuple):
    plan: Plan
    draw: Draw

    @property
    def header_checksum(self) -> int:
        assert self.draw.checksum is not None
        return (int(self.draw.checksum) & CHECKSUM_BITS) % CHECKSUM_LIMIT


class OpenRounds(dict[int, OpenRound]):
    """The rounds that have been drawn and have not closed, by their numbers from 1."""

    def __init__(self, sampler: Sampler, run: RunDescription) -> None:
        self._sampler, self.rule, self.closed = sampler, UpdateRule(**run.rule), 0
        self._device = sampler.posterior.age.device
        sampler.posterior.age.fill_(_NEVER_DRAWN)
        self.resize(run)

    @property
    def oldest(self) -> OpenRound:
        return self[self.closed + 1]

    def resize(self, run: RunDescription) -> None:
        self._blocks = block_count_of(run)
        self._sampler.resize(self._blocks, _NEVER_DRAWN)

    def open_next(self, plans: Sequence[Plan]) -> None:
        for plan in plans:
            self._configure(plan)
            number = self.closed + len(self) + 1
            self[number] = OpenRound(plan, self._sampler.open(number, plan.blocks))

    def open_as_drawn(self, plan: Plan, blocks: Tensor) -> None:
        """With none open."""
        ages = self._sampler.posterior.age.add_(1)[blocks].clamp(min=1)
        self[self.closed + 1] = OpenRound(plan, Draw(blocks, ages))

    def cancel_all(self) -> None:
        for _, draw in self.values():
            self._sampler.cancel(draw)
        self.clear()

    def close_oldest(self, terms: Tensor, progress: Progress) -> OpenRound:
        """The mean's `terms` are on the sampler's device."""
        self.closed += 1
        plan, draw = closed = self.pop(self.closed)
        self._configure(plan)
        draw = draw._replace(ages=draw.ages.clamp(max=self.closed))
        self._sampler.close(draw, terms, rate_of(plan, progress, self._device))
        return closed

    def tensors(self) -> dict[str, Tensor]:
        tensors = {"energy": self._sampler.posterior.energy, "age": self._sampler.posterior.age}
        for number, (_, draw) in self.items():
            tensors |= {f"drawn/{number}": draw.blocks, f"ages/{number}": draw.ages}
        return tensors

    def load(self, snapshot: Snapshot, tensors: Tensors) -> None:
        self._sampler.posterior.energy.copy_(tensors["energy"])
        self._sampler.posterior.age.copy_(tensors["age"])
        self.closed = snapshot.closed
        self.clear()
        for number, plan in enumerate(snapshot.open, start=self.closed + 1):
            drawn = tensors[f"drawn/{number}"].to(self._device, torch.int64)
            ages = tensors[f"ages/{number}"].to(self._device, torch.int32)
            # The kernels follow these without a check of their own.
            fits = drawn.shape == ages.shape == (plan.blocks,)
            if not (fits and 0 <= drawn.min() <= drawn.max() < self._blocks):
                raise ValueError(f"round {number} has blocks that this model lacks")
            self[number] = OpenRound(plan, self._sampler.draw_of(number, drawn, ages))

    def _configure(self, plan: Plan) -> None:
        if not 0 < plan.blocks <= self._blocks:
            raise ValueError(f"a round of {plan.blocks} blocks does not fit this model")
        self._sampler.configure(self.rule, plan.every, plan.blocks)
