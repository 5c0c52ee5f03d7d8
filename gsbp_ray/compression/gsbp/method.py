"""GSBP, our variant: local steps, with a synchronous exchange of the blocks that were drawn.

Only `encode` reads the weights and only `land` writes them, so `reduce` can run beside a training
step. docs/algorithm.md gives the formulas.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gsbp_ray.compression.blocks import Blocks
from gsbp_ray.compression.checks.status import (
    HEADER_BYTES,
    RATE,
    withhold_if_edited,
    write_header,
)
from gsbp_ray.compression.gsbp.budget import Budget
from gsbp_ray.compression.gsbp.drift import Drift
from gsbp_ray.compression.gsbp.kernels import reference, wire
from gsbp_ray.compression.gsbp.kernels.arguments import Draw, Header, Landing, Mean
from gsbp_ray.compression.gsbp.kernels.posterior import NO_ENERGY, log_rate
from gsbp_ray.compression.gsbp.shared_state import SharedState
from gsbp_ray.compression.gsbp.update_rule import SAVED_GAINS, UpdateRule, follows_its_rate
from gsbp_ray.compression.method import Setup, WeightMethod
from gsbp_ray.compression.replica.local_weights import LocalWeights
from gsbp_ray.compression.replica.parameters import distance
from gsbp_ray.compression.rounds.round import Layout, Round
from gsbp_ray.compression.state.resizing import with_unsent
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.methods import GsbpOptions

_SAMPLED_BLOCKS = 1024
# The shared weights score as well as the replicas' mean once every block has landed so many times,
# unless more than this share of a replica's residual is common to all.
_CYCLES_TO_CATCH_UP, _MOST_COMMON_SHARE = 25, 0.25


class Gsbp(WeightMethod):
    """One replica's side of `gsbp`. Its residual is the way from the shared weights to its own.

    In a process group, the round of step 1 is the opening: it has no blocks, but the size of each
    tensor's update.
    """

    has_opening_round = True

    def __init__(
        self,
        setup: Setup,
        options: GsbpOptions,
        lowest_ratio: float,
        rule: UpdateRule | None = None,
    ) -> None:
        """A site gives the `rule`, which depends on its hub."""
        super().__init__(setup)
        blocks = Blocks(setup.sizes, setup.device, setup.widths)
        if not rule:
            highest = _budget_of(setup, blocks, UpdateRule()).highest_ratio(every=1, bits=1)
            lowest_ratio = min(lowest_ratio, highest)
            rule = UpdateRule.choose(setup.replicas, setup.optimizer, options, lowest_ratio)
        self.shared_state = SharedState(blocks, rule, options, setup.seed)
        self._budget, self.rule = _budget_of(setup, blocks, rule), rule
        self._load_of = cache(self._budget.load_of)
        self._name_tensors()
        self.replicas, self._restrains = setup.replicas, options.restraint  # a hub tells its own
        if options.restraint and setup.optimizer and follows_its_rate(setup.optimizer):
            self.drift = Drift(self.shared_state, setup.optimizer)
        self._own_share: float | Landing = 1.0  # or the round that it is to be read from

    def budget(self) -> Budget:
        return self._budget

    def configure(self, plan: RoundPlan) -> None:
        self.plan, self.rule = plan, self.shared_state.rule_at(plan, self.uses_gain)

    def around_optimizer_step(self) -> AbstractContextManager[None]:
        assert self.setup.optimizer is not None
        replicas = self.replicas if self._restrains else 1
        return self.rule.local_step(self.setup.optimizer, self.steps, replicas)

    # On any exchange.

    def encode_blocks(
        self, bits: int, drawn: Tensor, local: LocalWeights, header: Header
    ) -> Tensor:
        """Fill the header's rows with the residual on the drawn blocks, and return the records."""
        state, records = self.shared_state, records_in(header.rows, bits)
        with self.timings.of("kernel to encode"):
            state.kernels.encode(state.blocks, drawn, state.tensors[0], local, records, header)
        return records

    def land_blocks(
        self,
        plan: RoundPlan,
        landing: Landing,
        local: LocalWeights,
        rate: Tensor,
        share: float,
        weight: float = 1,
    ) -> None:
        """Move x towards the replicas' mean, and this replica towards the others.

        The round has the bytes of `plan.every` steps, which buy that `share` of the run's blocks.
        `weight` is a `DriftUpdate`'s.
        """
        rule = self.shared_state.rule_at(plan, self.uses_gain)
        update = self.drift.update(rule, share, *plan[1:], rate, weight) if self.drift else None
        with self.timings.of("kernel to land"):
            self.shared_state.land(rule, landing, local, update)
        if landing.sent is not None:
            self._own_share = landing

    def own_share(self) -> float:
        """The slope of the last round's mean over this replica's part in it, in some blocks."""
        if isinstance(landing := self._own_share, Landing):
            assert landing.sent is not None
            stride, (terms, shares) = -(-len(landing.drawn) // _SAMPLED_BLOCKS), landing.mean
            own = reference.decode(landing.sent.flatten(0, 1)[::stride])
            mean = reference.decode_mean(Mean(terms.flatten(1, 2)[:, None, ::stride], shares))
            landing = float(((own * mean).sum() / own.square().sum()).nan_to_num(0).clamp(0, 1))
            self._own_share = landing
        return landing

    def restart(self, weights: Mapping[int, Tensor]) -> None:
        self.shared_state.restart(weights)
        if self.drift:
            self.drift.forget(weights)

    def resize(self, shapes: Sequence[torch.Size], widths: Sequence[int]) -> None:
        """For a hub's run that has gained tensors, which come last."""
        self.setup = dataclasses.replace(self.setup, shapes=shapes, widths=widths)
        self.shared_state.resize(Blocks(self.setup.sizes, self.setup.device, widths))
        self._name_tensors()
        if self.drift:
            self.drift.resize()

    # In a process group.

    def layout(self, plan: RoundPlan, step: int, span: int) -> Layout:
        if step == 1:
            return _opening_layout(self.setup)
        share = self._load_of(plan, span).blocks // self.setup.replicas
        record = wire.record_size(self.shared_state.rule.bits_at(plan))
        return Layout.in_shares(self.setup.replicas, share * record)

    def encode(
        self, round_: Round, local: LocalWeights, rate: float, is_edited: Tensor | None
    ) -> None:
        if round_.step == 1:
            return self._encode_opening(round_, local, rate, is_edited)
        plan, state = self.plan, self.shared_state
        state.sampler.configure(state.rule, plan.every, self._load_of(plan, plan.every).blocks)
        draw = state.sampler.open(round_.step - 1, self._load_of(plan, round_.span).blocks)
        round_.notes |= {"drawn": draw.blocks, "ages": draw.ages}
        header = Header(round_.sent, draw.checksum, log_rate(rate), is_edited)
        records = self.encode_blocks(self.rule.bits, draw.blocks, local, header)
        if self.timings.active:
            one_block = draw.blocks[:1], state.tensors[0], local, records[:1, :1].clone()
            with self.timings.of("empty launch"):
                state.kernels.encode(state.blocks, *one_block)
        return None

    def reduce(self, round_: Round, rows: Tensor) -> Tensor:
        """The mean of the blocks that this replica owns, encoded again."""
        if round_.step == 1:
            return rows[:, HEADER_BYTES:].amax(0)
        state, records = self.shared_state, records_in(rows, self.rule.bits)
        _, share, size = records.shape
        owned = round_.notes["drawn"].narrow(0, self.channel.rank * share, share)
        reduced = records.new_empty(share, size)
        with self.timings.of("kernel to reduce"):
            state.kernels.reduce(state.blocks, owned, records, reduced, self.rule)
        return reduced.view(-1)

    def land(self, round_: Round, local: LocalWeights) -> None:
        received, reduced = round_.wait()
        # Rank 0's rate serves all, so their schedules need not agree.
        rate = received.as_strided((2,), (1,), received.storage_offset() + 2 * RATE)
        if round_.step == 1:
            return self._land_opening(round_, rate)
        bits, draw, state = self.rule.bits, _draw_of(round_), self.shared_state
        sent = records_in(round_.sent, bits)
        if reduced is None:  # two replicas have swapped their records
            landing = Landing(
                draw.blocks, Mean(records_in(received, bits)[:, None], (0.5, 0.5)), sent
            )
        else:
            mean, owned = Mean(reduced.view(1, *sent.shape)), records_in(received, bits)
            landing = Landing(draw.blocks, mean, sent, owned, self.channel.rank)
        share = draw.blocks.numel() / state.blocks.count
        self.land_blocks(self.plan._replace(every=round_.span), landing, local, rate, share)
        blocks = self._load_of(self.plan, self.plan.every).blocks
        state.sampler.configure(state.rule, self.plan.every, blocks)  # if the round was loaded
        with self.timings.of("kernel to learn"):
            state.sampler.close(draw, landing.mean.terms, rate)
        return None

    def cancel(self, round_: Round) -> None:
        if round_.step > 1:
            self.shared_state.sampler.cancel(_draw_of(round_))

    def has_caught_up(self) -> bool:
        plan, replicas = self.plan, self.setup.replicas
        cycle = plan.every * self.shared_state.blocks.count / self._load_of(plan, plan.every).blocks
        common_share = (replicas * self.own_share() - 1) / (replicas - 1)
        is_late_enough = self.steps >= _CYCLES_TO_CATCH_UP * (cycle + plan.delay)
        return is_late_enough and common_share <= _MOST_COMMON_SHARE

    def notes(self) -> dict[str, Any]:
        drift = self.drift.state_dict() if self.drift else None
        gains = {name: getattr(self.rule, name) for name in SAVED_GAINS}
        return gains | {"drift": drift, "widths": tuple(self.shared_state.blocks.widths)}

    def refit(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Where its tables were cut otherwise, a block inherits from the one it begins in."""
        blocks, notes, host = self.shared_state.blocks, saved["notes"], torch.device("cpu")
        if (widths := list(notes.get("widths", [0] * len(blocks.sizes)))) == blocks.widths:
            return saved
        earlier = Blocks(blocks.sizes, host, blocks.widths).among(
            Blocks(blocks.sizes, host, widths)
        )

        def recut(tensors: dict[str, Any], *names: str) -> dict[str, Any]:
            return tensors | {n: tensors[n][earlier] for n in names if tensors.get(n) is not None}

        tensors = recut(saved["method"], "energy", "age", "cooldown")
        tensors["age"] = tensors["age"].clamp(min=0)  # what was in flight is still in the residual
        notes = notes | {"drift": notes["drift"] and recut(notes["drift"], "scales", "squares")}
        rounds = saved["rounds"] | {"in_flight": []}
        return saved | {"method": tensors, "notes": notes, "rounds": rounds}

    def load_notes(self, saved: dict[str, Any], local: LocalWeights) -> bool:
        self._own_share = saved["own_share"]
        if self.drift and saved["notes"]["drift"]:
            self.drift.load_state_dict(saved["notes"]["drift"])
        if (
            bool(saved["notes"]["outer_momentum"]) == bool(self.rule.outer_momentum)
            or not self.steps
        ):
            return True
        # This rule must carry the shared weights as far as the saved one would have.
        for index, (own, shared) in enumerate(zip(with_unsent(saved), self.shared, strict=True)):
            local.assign(
                index, own.to(shared.device).lerp_(shared, 1 - 1 / self.rule.residual_gain)
            )
        self.shared_state.tensors.velocity.zero_()
        return False

    def _name_tensors(self) -> None:
        state, posterior = self.shared_state, self.shared_state.sampler.posterior
        sampler = {"energy": posterior.energy, "age": posterior.age}
        self.state = {"shared_weights": state.tensors.weights, **sampler, **state.momentum()}
        self.shared = state.weights

    def _encode_opening(
        self, round_: Round, local: LocalWeights, rate: float, is_edited: Tensor | None
    ) -> None:
        squares = [distance(x, local.read(i)).square() / len(x) for i, x in enumerate(self.shared)]
        scales = reference.scale_of(torch.stack(squares))
        padded = torch.nn.functional.pad(scales, (0, round_.payload.numel() - len(scales)))
        round_.payload.copy_(padded.view_as(round_.payload))
        write_header(round_.sent, 0, log_rate(rate), reference.status_of(scales))
        withhold_if_edited(round_.sent, is_edited)

    def _land_opening(self, round_: Round, rate: Tensor) -> None:
        state, reduced = self.shared_state, round_.reduced
        state.sampler.configure(state.rule, self.plan.every, self._load_of(self.plan).blocks)
        posterior, scales = state.sampler.posterior, round_.received.amax(0)
        scales = scales if reduced is None else reduced.flatten()
        energies = posterior.tables.scale_energy[scales.long()] - reference.log_rate_in(rate)
        posterior.energy.copy_(energies.clamp(min=NO_ENERGY)[state.blocks.tensor_of])


def records_in(rows: Tensor, bits: int) -> Tensor:
    """A view of the records that rows of bytes hold behind their headers."""
    size, (owners, length) = wire.record_size(bits), rows.shape
    shape, strides = (owners, (length - HEADER_BYTES) // size, size), (rows.stride(0), size, 1)
    return rows.as_strided(shape, strides, rows.storage_offset() + HEADER_BYTES)


def _draw_of(round_: Round) -> Draw:
    return Draw(round_.notes["drawn"], round_.notes["ages"])


def _opening_layout(setup: Setup) -> Layout:
    """A byte for each tensor."""
    return Layout.in_shares(setup.replicas, -(-len(setup.sizes) // setup.replicas))


def _budget_of(setup: Setup, blocks: Blocks, rule: UpdateRule) -> Budget:
    replicas = setup.replicas
    headers, opening = Layout.in_shares(replicas, 0), _opening_layout(setup)
    return Budget(
        blocks.size,
        blocks.count,
        rule.bits_at,
        rule.lowest_ratio,
        setup.dense_bytes,
        fixed_bytes=headers.bytes_sent(replicas),
        owners=replicas,
        copies=2 * (replicas - 1),
        among=f"{replicas} replicas",
        opening_bytes=opening.bytes_sent(replicas),
    )
