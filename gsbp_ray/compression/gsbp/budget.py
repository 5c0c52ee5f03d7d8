"""What a ratio buys `gsbp`: how many blocks in a round."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from gsbp_ray.compression.rounds.auto import Load
from gsbp_ray.errors import SetupError
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.wire_sizes import BLOCK, record_size


@dataclass(frozen=True)
class Budget:
    """The bytes of a round on one kind of exchange, against those of dense training there."""

    values: int
    blocks: int
    bits_at: Callable[[RoundPlan], int]  # for each value
    lowest_ratio: float  # at which the update rule is stable
    dense_bytes: float  # that a replica would send in a step
    fixed_bytes: int  # that it sends in a round besides the records
    owners: int  # of the blocks, each of which has as many
    copies: float  # how many records it sends, where each owner has one block
    among: str  # for an error's text
    # Of a round after the first step, if there is one. The ratio then holds from that step on.
    opening_bytes: int = 0

    def highest_ratio(self, every: int, bits: int = 2) -> float:
        """At which a round's bytes still pay for one block of each owner."""
        least = max(self.fixed_bytes + self.copies * record_size(bits), self.opening_bytes)
        return math.floor(10 * (1 if self.opening_bytes else every) * self.dense_bytes / least) / 10

    def load_of(self, plan: RoundPlan, span: int | None = None) -> Load:
        """Of a round that has `span` steps' bytes, or else those of the plan's period."""
        bits, blocks = self.bits_at(plan), self.blocks
        most = blocks // (self.owners * plan.in_flight)  # a block in flight is not drawn again
        if not most:
            rounds = f" and each of {plan.in_flight} exchanges in flight" * (plan.in_flight > 1)
            raise SetupError(
                f"gsbp cannot compress this model: it has {blocks} blocks of {BLOCK} values, "
                f"and needs one for each of the {self.owners} replicas{rounds}. Use method='dense'."
            )
        if plan.ratio > (reachable := self.highest_ratio(plan.every, bits)):
            advice = (
                "Lower the ratio" if self.opening_bytes else "Lower the ratio, or raise `every`"
            )
            advice = advice if reachable >= 1 else "Use method='dense'"
            raise SetupError(
                f"gsbp cannot reach a ratio of {plan.ratio:g} with {self.values:,} parameters "
                f"and {self.among}: the most it can reach is {reachable:g}. {advice}."
            )
        per_share = self.copies * record_size(bits)
        budget = (span or plan.every) * (self.dense_bytes / plan.ratio) - self.fixed_bytes
        share = min(max(int(budget // per_share), 1), most)
        return Load(share * self.owners, round(self.fixed_bytes + share * per_share))
