"""How long a step would take on another link. docs/comparisons.md gives the model's limits."""

from gsbp_ray.spec.methods import facts_of
from gsbp_ray.spec.records import Summary

# What TCP carries, of Ethernet's nominal rate.
_PAYLOAD_SHARE = 1448 / 1538
# DDP sends a bucket while the backward pass fills the next. The first has this many bytes.
_FIRST_BUCKET = 2**20
_OVERLAPPED_SHARE = 1 / 3


def project_step_ms(method: str, own: Summary, dense: Summary, steps: int, mbit: float) -> float:
    """`own` and `dense` are runs of `steps` steps on one link."""
    busy_ms, sent = own.busy_ms or 0, own.bytes_sent or 0
    on_the_wire_ms = 8 * sent / steps / (_PAYLOAD_SHARE * mbit) / 1000
    if facts_of(method).overlaps_backward and (own.dense_bytes or 0) / steps > 2 * _FIRST_BUCKET:
        on_the_wire_ms = max(on_the_wire_ms - _OVERLAPPED_SHARE * busy_ms, 0)
    # Waiting that its bytes do not explain, at dense's pace, is for latency and for slower peers.
    for_bytes_ms = _wait_ms(dense) * sent / (dense.bytes_sent or 1)
    return busy_ms + max(_wait_ms(own) - for_bytes_ms, 0) + on_the_wire_ms


def _wait_ms(run: Summary) -> float:
    return (run.step_ms or 0) - (run.busy_ms or 0)
