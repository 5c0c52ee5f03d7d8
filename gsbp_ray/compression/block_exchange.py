"""One GSBP exchange, in three parts: encode, communicate and land.

Only the first reads the weights and only the last writes them, so the second can run beside a
training step. docs/algorithm.md gives the formulas.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gsbp_ray.compression.kernels import kernels_for, reference, wire
from gsbp_ray.compression.kernels.blocks import Blocks
from gsbp_ray.compression.kernels.posterior import (
    IN_FLIGHT,
    NO_ENERGY,
    Posterior,
    log_rate,
    step_salt,
)
from gsbp_ray.compression.method import Setup
from gsbp_ray.compression.roll_call import (
    CHECKSUM,
    HEADER_BYTES,
    RATE,
    STATUS,
    RollCall,
    Status,
    headers_of,
)
from gsbp_ray.compression.timing import Timings
from gsbp_ray.compression.update_rule import UpdateRule
from gsbp_ray.spec.methods import GsbpOptions


@dataclass
class Message:
    """An exchange on its way from `encode` to `land`, with all the buffers that it uses."""

    step: int
    drawn: Tensor
    header: Tensor
    sent: Tensor
    ages: Tensor | None = None  # of the drawn blocks, where later draws come before the landing
    # Filled by `communicate`.
    owner: int = 0
    received: Tensor = field(default_factory=lambda: torch.empty(0))
    reduced: Tensor = field(default_factory=lambda: torch.empty(0))


class BlockExchange:
    """Call `configure` before the first exchange."""

    def __init__(self, setup: Setup, options: GsbpOptions) -> None:
        self._options, self._seed = options, setup.seed
        self._replicas, self._device = setup.channel.world_size, setup.device
        self._kernels = kernels_for(setup.device)
        self.blocks = Blocks(setup.sizes, setup.device)
        self.posterior = Posterior(self.blocks.count, setup.device)
        self.rule, self.share, self.delay = UpdateRule(), 0, 0
        self.velocity = torch.zeros(0, wire.BLOCK, dtype=torch.float32, device=setup.device)
        self.timings = Timings(setup.device)
        self._tensor_edges = torch.tensor([0, *self.blocks.counts], device=setup.device).cumsum(0)
        self._drawn_before_edge = torch.zeros_like(self._tensor_edges)

    def configure(self, rule: UpdateRule, share: int, delay: int = 0) -> None:
        """Each replica owns `share` blocks in a step from now on. Nothing may be in flight."""
        self.rule, self.share, self.delay = rule, share, delay
        self.posterior.configure(share * self._replicas, self._options, rule.least_age)
        rows = self.blocks.count if rule.outer_momentum else 0
        if len(self.velocity) != rows:
            self.velocity = self.velocity.new_zeros(rows, wire.BLOCK)

    @property
    def state(self) -> dict[str, Tensor]:
        velocity = {"velocity": self.velocity} if self.rule.outer_momentum else {}
        return {"energy": self.posterior.energy, "age": self.posterior.age, **velocity}

    @property
    def row_bytes(self) -> int:
        """The records that go to one peer, in each of the two calls."""
        return self.share * wire.record_size(self.rule.bits)

    @property
    def group_bytes(self) -> int:
        """What all replicas together send in `communicate`."""
        return self._replicas * (self._replicas - 1) * (HEADER_BYTES + 2 * self.row_bytes)

    def seed_energies(
        self, shared: Sequence[Tensor], local: Sequence[Tensor], rate: float, roll_call: RollCall
    ) -> None:
        """The first step sends no block, only one scale byte for each tensor's first update."""
        pairs = zip(shared, local, strict=True)
        mean_squares = [torch.dist(x, w).square() / len(x) for x, w in pairs]
        scales = reference.scale_of(torch.stack(mean_squares))
        header = self._header(scales.new_zeros(()), rate, scales, Status.STEPPING)
        received = roll_call.with_payload(roll_call.empty_payload(), header, 0)
        roll_call.channel.all_reduce(scales, "max")
        energies = self.posterior.tables.scale_energy[scales.long()] - _shared_rate(received)
        self.posterior.energy.copy_(energies.clamp(min=NO_ENERGY)[self.blocks.tensor_of])

    def encode(
        self,
        shared: Sequence[Tensor],
        local: Sequence[Tensor],
        step: int,
        rate: float,
        status: Status = Status.STEPPING,
    ) -> Message:
        """Draw this step's blocks, and encode their residuals, `shared` less `local`."""
        self.blocks.bind(shared, local)
        salt = step_salt(self._seed, step)
        with self.timings.of("draw"):
            drawn = self._kernels.draw(self.posterior, self.share * self._replicas, salt)
        self._drawn_before_edge += torch.searchsorted(drawn, self._tensor_edges)

        shape = self._replicas, HEADER_BYTES + self.row_bytes
        sent = torch.empty(shape, dtype=torch.uint8, device=self._device)
        records = self._records(sent)
        with self.timings.of("encode"):
            self._kernels.encode(self.blocks, drawn, records)
        checksum = (drawn.square().sum() + salt) % 32749
        message = Message(step, drawn, self._header(checksum, rate, records[..., 0], status), sent)
        if self.delay > 1:
            message.ages = self.posterior.age[drawn]
            self.posterior.age.index_fill_(0, drawn, IN_FLIGHT)
        return message

    def communicate(self, message: Message, roll_call: RollCall) -> None:
        """All-to-all, average the blocks that this replica owns, and all-gather."""
        message.owner = roll_call.channel.rank
        message.received = roll_call.with_payload(message.sent, message.header, message.step)
        records = self._records(message.received)
        own = records.new_empty(records.shape[1:])
        with self.timings.of("reduce"):
            self._kernels.reduce(self.blocks, self._owned(message), records, own, self.rule)
        with self.timings.of("gather"):
            message.reduced = roll_call.channel.all_gather(own)

    def land(self, message: Message, shared: Sequence[Tensor], local: Sequence[Tensor]) -> None:
        """Move `shared` towards the mean of the replicas' `local`, and those towards each other."""
        kernels, blocks, rule, reduced = self._kernels, self.blocks, self.rule, message.reduced
        blocks.bind(shared, local)
        owned, own = self._owned(message), reduced[message.owner]
        sent, received = self._records(message.sent), self._records(message.received)
        with self.timings.of("land"):
            kernels.feed_back(blocks, owned, received, own, rule)
            kernels.apply(blocks, message.drawn, sent, reduced, self.velocity, rule)
        self.learn(message)

    def learn(self, message: Message) -> None:
        """The part of `land` that updates the posterior."""
        if message.ages is not None:
            self.posterior.age.index_copy_(0, message.drawn, message.ages)
        rate = _shared_rate(message.received)
        self._kernels.learn(self.posterior, message.drawn, message.reduced, rate)

    def add_mean(
        self,
        drawn: Tensor,
        reduced: Tensor,
        factor: float,
        shared: Sequence[Tensor],
        local: Sequence[Tensor],
    ) -> None:
        """Move `shared` and `local` alike, by `factor` times an exchange's mean update."""
        self.blocks.bind(shared, local)
        nothing_sent, rule = torch.zeros_like(reduced), UpdateRule(overshoot=factor)
        self._kernels.apply(self.blocks, drawn, nothing_sent, reduced, self.velocity, rule)

    def take_draw_counts(self) -> Tensor:
        """How many blocks of each tensor were drawn since the last call."""
        counts = self._drawn_before_edge.diff()
        self._drawn_before_edge.zero_()
        return counts

    def _header(self, checksum: Tensor, rate: float, scales: Tensor, status: Status) -> Tensor:
        header = torch.full((3,), log_rate(rate), dtype=torch.int16, device=self._device)
        header[CHECKSUM] = checksum
        header[STATUS] = torch.where(scales.amax() == wire.NON_FINITE, Status.NON_FINITE, status)
        return header

    def _records(self, payload: Tensor) -> Tensor:
        return payload[:, HEADER_BYTES:].unflatten(1, (self.share, -1))

    def _owned(self, message: Message) -> Tensor:
        return message.drawn[message.owner * self.share :][: self.share]


def _shared_rate(received: Tensor) -> Tensor:
    """Rank 0's rate serves all, so their schedules need not agree."""
    return headers_of(received)[0, RATE].int()
