"""What a ratio buys `gsbp`: how many blocks in a round."""

import math

from gsbp_ray.compression.gsbp.kernels import wire
from gsbp_ray.compression.method import Setup
from gsbp_ray.compression.rounds.round import Layout
from gsbp_ray.errors import SetupError
from gsbp_ray.spec.decisions import RoundPlan


def opening_layout(setup: Setup) -> Layout:
    """A byte for each tensor."""
    return Layout.in_shares(setup.replicas, -(-len(setup.sizes) // setup.replicas))


def highest_ratio(setup: Setup, bits: int) -> float:
    """At which a step's bytes still pay for the opening, and for a block of each replica."""
    layouts = Layout.in_shares(setup.replicas, wire.record_size(bits)), opening_layout(setup)
    least = max(layout.bytes_sent(setup.replicas) for layout in layouts)
    return math.floor(10 * setup.ratio_at(least)) / 10


def blocks_per_replica(setup: Setup, blocks: int, bits: int, plan: RoundPlan, span: int) -> int:
    """How many of the `blocks` each replica owns in a round that has `span` steps' bytes."""
    replicas = setup.replicas
    budget = setup.dense_bytes / plan.ratio - setup.reserved_bytes
    headers = Layout.in_shares(replicas, 0).bytes_sent(replicas)
    per_block = 2 * (replicas - 1) * wire.record_size(bits)
    most = blocks // (replicas * plan.in_flight)  # a block in flight is not drawn again
    if not most:
        rounds = f" and each of {plan.in_flight} exchanges in flight" * (plan.in_flight > 1)
        raise SetupError(
            f"gsbp cannot compress this model: it has {blocks} blocks of {wire.BLOCK} values, "
            f"and needs one for each of the {replicas} replicas{rounds}. Use method='dense'."
        )
    if plan.ratio > (reachable := highest_ratio(setup, bits)):
        advice = "Lower the ratio" if reachable >= 1 else "Use method='dense'"
        raise SetupError(
            f"gsbp cannot reach a ratio of {plan.ratio:g} with {setup.size:,} parameters and "
            f"{replicas} replicas: the most it can reach is {reachable:g}. {advice}."
        )
    return min(max(int((span * budget - headers) // per_block), 1), most)
