"""Whose a saved state is, as plain data, and whether it is this rank's. See docs/formats.md."""

from itertools import zip_longest
from typing import Any

from gsbp_ray.collective.membership import Membership
from gsbp_ray.compression.model.parameters import Parameters, spell_layout
from gsbp_ray.compression.settings import Settings, spell, with_defaults
from gsbp_ray.errors import SetupError

Identity = dict[str, Any]

# The keys of a state's byte counts, and the channel of `Links` that each belongs to.
BYTE_COUNTS = {"between": "exchange", "everyone": "world", "meetings": "control"}
_ON_OTHER_RANKS = (
    "Each rank must load what it saved itself. Only a portable_state_dict() loads on other ranks."
)
_IN_ANOTHER_RUN = "Keep the same model and settings, or start a new run from the global weights."


def identify(
    is_hook: bool, membership: Membership, settings: Settings, parameters: Parameters
) -> Identity:
    """It has no defaults, which a release may change, and no decisions, which may be replayed."""
    place = {name: getattr(membership, name) for name in ("rank", "workers", "replicas")}
    return {
        "place": {"is_hook": is_hook, **place},
        "settings": settings.given(),
        "parameters": [dict(layout) for layout in parameters.layouts],
    }


def require_identity(saved: Identity, ours: Identity) -> None:
    _require_equal(_spell_place(saved["place"]), _spell_place(ours["place"]), _ON_OTHER_RANKS)
    require_same_run(saved, ours, ignored=())


def require_same_run(
    saved: Identity, ours: Identity, ignored: tuple[str, ...] = ("workers_per_replica",)
) -> None:
    """As `require_identity`, but the ranks and the replicas may be others."""

    def settings(identity: Identity) -> list[str]:
        left_out = *ignored, *saved.get("unknown_options", [])
        values = with_defaults(identity["settings"])
        return spell({name: value for name, value in values.items() if name not in left_out})

    def parameters(identity: Identity) -> list[str]:
        return [f"a parameter {spell_layout(layout)}" for layout in identity["parameters"]]

    for lines in settings, parameters:
        _require_equal(lines(saved), lines(ours), _IN_ANOTHER_RUN)


def _spell_place(place: dict[str, Any]) -> list[str]:
    form = "a DDP hook" if place["is_hook"] else "CompressedOptimizer"
    return [form, f"rank {place['rank']} of {place['workers']}", f"{place['replicas']} replicas"]


def _require_equal(saved: list[str], ours: list[str], advice: str) -> None:
    for then, now in zip_longest(saved, ours, fillvalue="nothing more"):
        if then != now:
            raise SetupError(
                f"this state was saved with {then}, and is being loaded with {now}. {advice}"
            )
