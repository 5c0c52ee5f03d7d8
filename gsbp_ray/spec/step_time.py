"""How long a step takes on a link: the one model of `auto`, the doctor and the comparisons."""

from gsbp_ray.spec.methods import facts_of


def one_way_trips(method: object, replicas: int) -> int:
    """How often one exchange waits for the link's latency.

    A round's receives are posted ahead. Any other message first waits for its receiver's word, and
    so takes a whole round trip.
    """
    facts = facts_of(method)
    if facts.round_phases:
        return 1 if replicas == 2 else facts.round_phases
    return 2 * (facts.ring_passes * (replicas - 1) + facts.all_to_alls)


def step_time(
    busy: float, transfer: float, latency: float, every: int = 1, delay: int = 0
) -> float:
    """The mean time of a step, in the unit of the arguments.

    Args:
        busy: What a step computes, its share of the encoding included.
        transfer: What one step's share of the bytes takes on the link.
        latency: What one exchange waits for besides its bytes.
        every: An exchange starts every so many steps.
        delay: It is needed so many steps later.
    """
    stall = max(latency + every * transfer - delay * busy, 0)
    # Rounds in flight together wait out one stall, but share the link.
    steps_between_stalls = every * max(-(-delay // every), 1)
    return max(busy + stall / steps_between_stalls, transfer)
