"""What a site must have alike with the run, and whether its link can carry that."""

from dataclasses import dataclass

from gsbp_ray.compression.checks.agreement import first_difference
from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.protocol import messages as m

_JUDGED_OVER_S, _LONGEST_GAP_S = 15, 5


def require_same(run: m.RunDescription, site: m.RunDescription) -> None:
    """A site may be as the run began, or as it was when it gained tensors."""
    # Only the site can tell which weights no optimizer trains.
    ignored = {m.FROZEN, m.UNTRAINED}
    differences = [
        [
            (topic, lines)
            for topic in facts | site.facts
            if topic not in ignored
            and (lines := first_difference(facts.get(topic, []), site.facts.get(topic, [])))
        ]
        for facts in (run.facts, *run.later_facts)
    ]
    found = differences[0] if all(differences) else []
    ours, theirs = (m.lines_by_name(each, m.FROZEN) for each in (run, site))
    still_frozen = [name for name in ours if name in theirs and name not in run.names]
    found += [(m.FROZEN, (ours[n], theirs[n])) for n in still_frozen if ours[n] != theirs[n]]
    for topic, (expected, actual) in found[:1]:
        raise SetupError(
            f"the sites have different {topic}: the run has {expected}, and this site has {actual}"
        )


@dataclass
class Chase:
    """A site that is behind always has bytes on their way to it, which shows its link's rate."""

    since: float
    received: int  # by the site, until then
    published: int  # in the run's entries
    heard_at: float

    def is_broken(self, now: float) -> bool:
        """A site that was frozen or cut off says nothing of its link."""
        return now - self.heard_at > _LONGEST_GAP_S

    def is_over(self, now: float) -> bool:
        return now - self.since >= _JUDGED_OVER_S

    def why_hopeless(self, now: float, received: int, published: int) -> str | None:
        has, needs = received - self.received, published - self.published
        if has > needs:
            return None
        has_rate, needed_rate = (8e-6 * count / (now - self.since) for count in (has, needs))
        return (
            f"this site's link brings {has_rate:.3g} Mbit/s, and it needs more than "
            f"{needed_rate:.3g} to catch up with the run. Use a faster link, or let the site be "
            "there from the start of a run with a higher ratio or with auto."
        )
