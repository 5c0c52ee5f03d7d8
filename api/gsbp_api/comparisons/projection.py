"""How long a step would take on another link. docs/comparisons.md gives the model's limits."""

import math
from typing import NamedTuple

from gsbp_ray.spec.methods import facts_of
from gsbp_ray.spec.records import Summary

# What TCP carries, of Ethernet's nominal rate.
_PAYLOAD_SHARE = 1448 / 1538
# DDP sends a bucket while the backward pass fills the next. These are their sizes in bytes.
_FIRST_BUCKET, _BUCKET = 2**20, 25 * 2**20
_OVERLAPPED_SHARE = 1 / 3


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
    delay: int = 0,
    replicas: int = 2,
) -> float:
    """`own` and `dense` are runs of `steps` steps on one link."""
    facts, busy_ms, sent = facts_of(method), own.pace.busy_ms, own.bytes_sent or 0
    # Waiting that its bytes do not explain, at dense's pace, is for latency and for slower peers.
    transfer_ms = measured_transfer_ms = _wait_ms(dense) * sent / (dense.bytes_sent or 1)
    other_ms = _wait_ms(own) if delay else max(_wait_ms(own) - transfer_ms, 0)
    buckets = (own.dense_bytes or 0) / steps / _BUCKET if facts.overlaps_backward else 0
    if link.mbit:
        transfer_ms = 8 * sent / steps / (_PAYLOAD_SHARE * link.mbit) / 1000
        if buckets * _BUCKET > 2 * _FIRST_BUCKET:
            transfer_ms = max(transfer_ms - _OVERLAPPED_SHARE * busy_ms, 0)
    elif not delay:
        transfer_ms = min(transfer_ms, _wait_ms(own))
    # In gloo each message waits for its receiver's word first, so it takes a whole round trip.
    passes = facts.ring_passes + 2 * math.floor(buckets)
    latency_ms = (passes * (replicas - 1) + facts.all_to_alls) * (link.added_latency_ms or 0)
    if not delay:
        return busy_ms + other_ms + transfer_ms + latency_ms
    # Exchanges in flight overlap their latency, but share the link.
    exchange_ms = max((transfer_ms + latency_ms) / delay, transfer_ms)
    # A measured wait that was the exchange's own would not recur on a faster link.
    was_hidden = measured_transfer_ms < busy_ms
    return max(busy_ms + other_ms * was_hidden, exchange_ms)


def _wait_ms(run: Summary) -> float:
    return run.pace.step_ms - run.pace.busy_ms
