"""How long a step would take on another link. docs/comparisons.md gives the model's limits."""

import math
from typing import NamedTuple

from gsbp_ray.records.run import Summary
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.methods import facts_of
from gsbp_ray.spec.step_time import one_way_trips, step_time

# What TCP carries, of Ethernet's nominal rate.
_PAYLOAD_SHARE = 1448 / 1538
# DDP sends a bucket while the backward pass fills the next. These are their sizes in bytes.
_FIRST_BUCKET, _BUCKET = 2**20, 25 * 2**20
_OVERLAPPED_SHARE = 1 / 3
EVERY_STEP = RoundPlan(ratio=1)


class Link(NamedTuple):
    mbit: float | None = None  # None keeps the measured rate
    added_latency_ms: float | None = None  # to a round trip

    @property
    def is_measured(self) -> bool:
        return not (self.mbit or self.added_latency_ms)

    def __str__(self) -> str:
        rate = self.mbit and f"{self.mbit:,g} Mbit/s"
        latency = self.added_latency_ms and f"{self.added_latency_ms:g} ms more latency"
        return " and ".join(part for part in (rate, latency) if part)


def project_step_ms(
    method: str,
    own: Summary,
    dense: Summary,
    steps: int,
    link: Link,
    plan: RoundPlan = EVERY_STEP,
    replicas: int = 2,
) -> float:
    """`own` and `dense` are runs of `steps` steps on one link. The plan's ratio is not used."""
    facts, busy_ms, sent = facts_of(method), own.pace.busy_ms, own.bytes_sent or 0
    # Waiting that its bytes do not explain, at dense's pace, is for latency and for slower peers.
    transfer_ms = _wait_ms(dense) * sent / (dense.bytes_sent or 1)
    explained_ms = step_time(busy_ms, transfer_ms, 0, plan.every, plan.delay)
    other_ms = max(own.pace.step_ms - explained_ms, 0)
    buckets = (own.dense_bytes or 0) / steps / _BUCKET if facts.overlaps_backward else 0
    if link.mbit:
        transfer_ms = 8 * sent / steps / (_PAYLOAD_SHARE * link.mbit) / 1000
        if buckets * _BUCKET > 2 * _FIRST_BUCKET:
            transfer_ms = max(transfer_ms - _OVERLAPPED_SHARE * busy_ms, 0)
    elif not plan.delay:
        transfer_ms = min(transfer_ms, _wait_ms(own))
    trips = one_way_trips(method, replicas) * (1 + math.floor(buckets))
    latency_ms = trips * (link.added_latency_ms or 0) / 2
    return step_time(busy_ms + other_ms, transfer_ms, latency_ms, plan.every, plan.delay)


def added_s_per_byte(dense: Summary, steps: int, link: Link) -> float:
    """For those outside the steps, which nothing hides. Dense's waiting shows the measured rate."""
    if not link.mbit:
        return 0
    measured = _wait_ms(dense) * steps / 1000 / dense.bytes_sent if dense.bytes_sent else 0
    return 8 / (_PAYLOAD_SHARE * link.mbit * 1e6) - measured


def _wait_ms(run: Summary) -> float:
    return run.pace.step_ms - run.pace.busy_ms
