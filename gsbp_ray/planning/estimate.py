"""The memory, the bytes and the speed of a run that has not begun."""

import math
from typing import Literal

from pydantic import BaseModel

from gsbp_ray.compression.gsbp.budget import Budget
from gsbp_ray.compression.rounds.auto import Measurement, choose, steps_needed
from gsbp_ray.compression.rounds.planner import Planner
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.step_time import one_way_trips, step_time
from gsbp_ray.spec.wire_sizes import BLOCK, FEW_REPLICAS, LOW_RATIO, record_size

# For each block: the sampler's energy, age and key, its tensor, and its cooldown.
_BYTES_OF_A_BLOCK = 2 + 4 + 4 + 4 + 1
_BYTES_OF_A_DRAWN_BLOCK = 8 + 4  # its number and its age


class Run(BaseModel):
    """What is asked about. A node is a replica, and with a hub it is a site."""

    parameters: int  # that are trained
    frozen_bytes: int = 0
    nodes: int
    gpus: int  # in each node
    step_s: float
    mbit: float
    latency_ms: float = 0  # of a round trip
    has_hub: bool = True
    dtype: Literal["fp32", "bf16"] = "fp32"
    optimizer: Literal["adamw", "sgd"] = "adamw"
    shard: bool = False
    share_state: bool = False
    plan: RoundPlan = RoundPlan(100)


class Transfer(BaseModel):
    """Over one node's link, in one direction."""

    bytes: int
    seconds: float


class Speed(BaseModel):
    plan: str
    ratio: float
    every: int
    delay: int
    round: Transfer
    step_s: float
    times_ddp: float  # in steps a second
    steps_needed: float  # for dense's quality, at worst


class Estimate(BaseModel):
    run: Run
    # Without the activations.
    gpu_bytes: int
    gpu_bytes_of_gsbp: int
    hub_bytes: int | None
    hub_mbit: float | None  # that its link needs each way, to be no slower than the sites'
    start: Transfer
    checkpoint: Transfer
    checkpoint_stored_bytes: int
    end: Transfer
    ddp_step_s: float
    asked: Speed
    auto: Speed


def estimate(run: Run) -> Estimate:
    """Raises `SetupError` for a plan that the model cannot keep to."""
    values, width = run.parameters, 4 if run.dtype == "fp32" else 2
    per_byte, ring = 8e-6 / run.mbit, 2 * (run.nodes - 1) / run.nodes
    budget, one_way_s = _budget(run, ring), run.latency_ms / 2000
    # A hub's answer starts only once the sites' own have arrived.
    passes, trips = (2, 2) if run.has_hub else (1, one_way_trips("gsbp", run.nodes))
    measured = Measurement(run.step_s, 0, 0, 0, one_way_s, passes * per_byte, trips)
    ddp_latency = one_way_trips("dense", run.nodes) * one_way_s
    ddp_step_s = step_time(run.step_s, ring * width * values * per_byte, ddp_latency)

    def transfer(count: float, passes: int = 1, trips: int = 0) -> Transfer:
        return Transfer(bytes=round(count), seconds=passes * count * per_byte + trips * one_way_s)

    def speed(plan: RoundPlan) -> Speed:
        load = budget.load_of(plan)
        step_s = measured.step_seconds(plan, load)
        return Speed(
            plan=str(plan),
            **plan._asdict(),
            round=transfer(load.bytes, passes, trips),
            step_s=step_s,
            times_ddp=ddp_step_s / step_s,
            steps_needed=steps_needed(plan),
        )

    load, moments = budget.load_of(run.plan), 2 if run.optimizer == "adamw" else 1
    records = load.blocks * record_size(budget.bits_at(run.plan))
    drawn = _BYTES_OF_A_BLOCK * budget.blocks + _BYTES_OF_A_DRAWN_BLOCK * load.blocks
    # x in fp32, the momentum in bf16, and under bf16 weights their finer digits.
    state, in_flight = values * (4 + 2 + 4 * (width < 4)), drawn + 3 * records * run.plan.in_flight
    holders = run.gpus if run.shard or run.share_state else 1
    ours = state / holders + in_flight / (1 if run.has_hub else holders)
    plain = ((2 + moments) * width * values + run.frozen_bytes) / (run.gpus if run.shard else 1)
    hub = values * (4 + 2 + (run.nodes > 2)) + drawn + (run.nodes + 2) * records
    two_bit_mean = ring * record_size(2) * budget.blocks
    return Estimate(
        run=run,
        gpu_bytes=round(plain + ours),
        gpu_bytes_of_gsbp=round(ours),
        hub_bytes=round(hub) if run.has_hub else None,
        hub_mbit=run.nodes * run.mbit if run.has_hub else None,
        start=transfer(width * values * run.has_hub),
        checkpoint=transfer(0 if run.has_hub else two_bit_mean),
        checkpoint_stored_bytes=(1 + moments) * width * values,
        end=transfer(4 * values * (1 if run.has_hub else ring), passes),
        ddp_step_s=ddp_step_s,
        asked=speed(run.plan),
        auto=speed(choose(measured, Planner(None, budget).loads)[0]),
    )


def _budget(run: Run, ring: float) -> Budget:
    is_sgd = run.optimizer == "sgd"

    def bits_at(plan: RoundPlan) -> int:
        return 1 if plan.ratio >= LOW_RATIO and (is_sgd or run.nodes > FEW_REPLICAS) else 2

    values, blocks = run.parameters, math.ceil(run.parameters / BLOCK)
    owners, copies = (1, 1) if run.has_hub else (run.nodes, 2 * (run.nodes - 1))
    dense_bytes, among = 4 * values * (1 if run.has_hub else ring), f"{run.nodes} nodes"
    lowest = LOW_RATIO if is_sgd else 1
    return Budget(values, blocks, bits_at, lowest, dense_bytes, 0, owners, copies, among)
