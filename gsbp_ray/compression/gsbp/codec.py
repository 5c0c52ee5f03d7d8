"""What a round of `gsbp` holds: it draws blocks, encodes them, reduces them, and applies the mean.

Only `encode` reads the weights and only `apply` writes them, so `reduce` can run beside a training
step. docs/algorithm.md gives the formulas.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gsbp_ray.compression.checks.status import RATE, Status, headers_of, write_header
from gsbp_ray.compression.gsbp.budget import blocks_per_replica, opening_layout
from gsbp_ray.compression.gsbp.kernels import kernels_for, reference, wire
from gsbp_ray.compression.gsbp.kernels.blocks import Blocks, Momentum
from gsbp_ray.compression.gsbp.kernels.posterior import (
    IN_FLIGHT,
    NO_ENERGY,
    OCTAVE,
    Posterior,
    log_rate,
    step_salt,
)
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.method import Setup
from gsbp_ray.compression.replica.parameters import distance
from gsbp_ray.compression.rounds.round import Layout, Round
from gsbp_ray.compression.rounds.timing import Timings
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.methods import GsbpOptions

Weights = Sequence[Tensor]

_SAMPLED_BLOCKS = 1024


def own_share_in(terms: Tensor, sent: Tensor) -> float:
    """The slope of a round's mean update over this replica's own, in some of its blocks."""
    sent = sent.flatten(0, 1)
    stride = -(-len(sent) // _SAMPLED_BLOCKS)
    own = reference.decode(sent[::stride])
    mean = reference.decode(terms.flatten(1, 2)[:, ::stride]).mean(0)
    return float(((own * mean).sum() / own.square().sum()).nan_to_num(0).clamp(0, 1))


class Codec:
    """The round of step 1 is the opening: it has no blocks, but the size of each tensor's update.

    Call `configure` before the first round.
    """

    def __init__(
        self, setup: Setup, options: GsbpOptions, rule: UpdateRule, timings: Timings
    ) -> None:
        self._setup, self._options, self._timings = setup, options, timings
        self._rule, self._kernels, device = rule, kernels_for(setup.device), setup.device
        self.blocks = Blocks(setup.sizes, device)
        self.posterior = Posterior(self.blocks.count, device)
        self.outer = Momentum.at_rest(self.blocks.count if rule.outer_momentum else 0, device)
        self._tensor_edges = torch.tensor([0, *self.blocks.counts], device=device).cumsum(0)
        # How many blocks before each tensor's first have been drawn so far.
        self.drawn_before = torch.zeros_like(self._tensor_edges)

    @property
    def state(self) -> dict[str, Tensor]:
        outer = self.outer._asdict() if self._rule.outer_momentum else {}
        return {"energy": self.posterior.energy, "age": self.posterior.age, **outer}

    def configure(self, plan: RoundPlan, amplifies: bool = True) -> None:
        """Nothing may be in flight."""
        rule = self._rule.at(plan)
        self.plan, self.rule = plan, rule if amplifies else rule.without_gain()
        least_age = -(-self.rule.least_age // plan.every)
        self.posterior.configure(self.blocks_in(plan, plan.every), self._options, least_age)

    def blocks_in(self, plan: RoundPlan, span: int) -> int:
        bits = self._rule.at(plan).bits
        share = blocks_per_replica(self._setup, self.blocks.count, bits, plan, span)
        return share * self._setup.replicas

    def layout(self, plan: RoundPlan, step: int, span: int) -> Layout:
        if step == 1:
            return opening_layout(self._setup)
        share = self.blocks_in(plan, span) // self._setup.replicas
        record = wire.record_size(self._rule.at(plan).bits)
        return Layout.in_shares(self._setup.replicas, share * record)

    def encode(self, round_: Round, shared: Weights, local: Weights, rate: float) -> None:
        """Draw the round's blocks, and encode their residuals, `shared` less `local`."""
        checksum: Tensor | int = 0
        if round_.step == 1:
            pairs = zip(shared, local, strict=True)
            squares = torch.stack([distance(x, w).square() / len(x) for x, w in pairs])
            scales = reference.scale_of(squares)
            padded = torch.nn.functional.pad(scales, (0, round_.payload.numel() - len(scales)))
            round_.payload.copy_(padded.view_as(round_.payload))
        else:
            records, salt = (
                self._records(round_.payload),
                step_salt(self._setup.seed, round_.step - 1),
            )
            drawn = self._draw(round_, records.shape[0] * records.shape[1], salt)
            self.blocks.bind(shared, local)
            with self._timings.of("kernel to encode"):
                self._kernels.encode(self.blocks, drawn, records)
            if self._timings.active:
                with self._timings.of("empty launch"):
                    self._kernels.encode(self.blocks, drawn[:1], records[:1, :1])
            scales, checksum = records[..., 0], (drawn.square().sum() + salt) % 32749
        outcome = torch.where(scales.amax() == wire.NON_FINITE, Status.NON_FINITE, Status.STEPPING)
        # Ages count rounds, and noise grows with the root of the steps in each.
        write_header(round_.sent, checksum, log_rate(rate * round_.span**0.5), outcome)

    def reduce(self, round_: Round, rows: Tensor) -> Tensor:
        """The mean of the blocks that this replica owns, encoded again."""
        if round_.step == 1:
            return rows.amax(0)
        records = self._records(rows)
        own = records.new_empty(records.shape[1:])
        with self._timings.of("kernel to reduce"):
            self._kernels.reduce(self.blocks, self._owned(round_), records, own, self.rule)
        return own.flatten()

    def apply(self, round_: Round, shared: Weights, local: Weights) -> None:
        """Move `shared` towards the mean of the replicas' `local`, and those towards each other."""
        if round_.step > 1:
            kernels, blocks, terms = self._kernels, self.blocks, self.terms_of_mean(round_)
            sent = self._records(round_.payload)
            blocks.bind(shared, local)
            if round_.reduced is not None:
                received, own = self._records(round_.received), terms[0, self._setup.channel.rank]
                with self._timings.of("kernel to feed back"):
                    kernels.feed_back(blocks, self._owned(round_), received, own, self.rule)
            with self._timings.of("kernel to apply"):
                kernels.apply(blocks, round_.notes["drawn"], sent, terms, self.outer, self.rule)
        self._learn(round_)

    def _learn(self, round_: Round) -> None:
        # Rank 0's rate serves all, so their schedules need not agree.
        posterior, rate = self.posterior, headers_of(round_.wait().received)[0, RATE].int()
        if round_.step == 1:
            scales = round_.received.amax(0) if round_.reduced is None else round_.reduced.flatten()
            energies = posterior.tables.scale_energy[scales.long()] - rate
            posterior.energy.copy_(energies.clamp(min=NO_ENERGY)[self.blocks.tensor_of])
            return
        drawn = round_.notes["drawn"]
        if (ages := round_.notes.get("ages")) is not None:
            posterior.age.index_copy_(0, drawn, ages)
        # Of two scales the larger, since that of their mean would take a floating-point sum.
        scales = self.terms_of_mean(round_)[..., :1]
        scales = torch.maximum(*scales) if len(scales) == 2 else scales[0]
        with self._timings.of("kernel to learn"):
            self._kernels.learn(posterior, drawn, scales, rate)

    def terms_of_mean(self, round_: Round) -> Tensor:
        """The records whose mean is the round's update: the owners', or both replicas' own."""
        if round_.reduced is None:
            return self._records(round_.received)[:, None]
        return self._records(round_.reduced)[None]

    def forget_rounds(self) -> None:
        self.posterior.age.clamp_(min=0)

    def drop_momentum(self, tensors: Sequence[int]) -> None:
        for tensor in self.outer if self._rule.outer_momentum else ():
            parts = tensor.split(self.blocks.counts)
            for index in tensors:
                parts[index].zero_()

    def excess(self, round_: Round) -> Tensor:
        """What this replica sent beyond the mean. Over the replicas, it sums to zero."""
        replicas, rank = self._setup.replicas, self._setup.channel.rank
        mean = reference.decode(self.terms_of_mean(round_)).mean(0)
        excess = reference.decode(self._records(round_.payload)).sub_(mean)
        if round_.reduced is not None:
            total = reference.decode(self._records(round_.received)).sum(0)
            excess[rank] -= total - replicas * mean[rank]
        return excess.flatten(0, 1)

    def rate_of(self, round_: Round) -> Tensor:
        """Rank 0's learning rate, which all replicas know."""
        return 2 ** (headers_of(round_.wait().received)[0, RATE] / OCTAVE) / round_.span**0.5

    def own_share(self, round_: Round) -> float:
        return own_share_in(self.terms_of_mean(round_), self._records(round_.payload))

    def _draw(self, round_: Round, count: int, salt: int) -> Tensor:
        round_.notes["drawn"] = drawn = self._kernels.draw(self.posterior, count, salt)
        self.drawn_before += torch.searchsorted(drawn, self._tensor_edges)
        if self.plan.in_flight > 1:  # later draws come before its landing
            round_.notes["ages"] = self.posterior.age[drawn]
            self.posterior.age.index_fill_(0, drawn, IN_FLIGHT)
        return drawn

    def _records(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (-1, wire.record_size(self.rule.bits)))

    def _owned(self, round_: Round) -> Tensor:
        return round_.notes["drawn"].view(self._setup.replicas, -1)[self._setup.channel.rank]
