"""Whose a saved state is, as plain data, and whether it is this run's. See docs/formats.md."""

from typing import Any

from gsbp_ray.compression.checks.agreement import first_difference
from gsbp_ray.compression.replica.parameters import Parameters, spell_layout
from gsbp_ray.compression.settings import ExchangeSettings, spell, with_defaults
from gsbp_ray.errors import SetupError
from gsbp_ray.transport.membership import Membership

Identity = dict[str, Any]

# The keys of a state's byte counts, and the channel of `Links` that each belongs to.
BYTE_COUNTS = {"between": "exchange", "everyone": "world", "meetings": "control"}


def identify(
    is_hook: bool, membership: Membership, settings: ExchangeSettings, parameters: Parameters
) -> Identity:
    """It has no defaults, which a release may change, and no decisions, which may be replayed."""
    place = {name: getattr(membership, name) for name in ("rank", "workers", "replicas")}
    return {
        "place": {"is_hook": is_hook, **place},
        "settings": settings.given(),
        "trained": parameters.trained,
        "parameters": [dict(layout) for layout in parameters.layouts],
    }


def has_same_ranks(saved: Identity, ours: Identity) -> bool:
    """Whichever of them saved it."""
    return saved["place"] | {"rank": 0} == ours["place"] | {"rank": 0}


def require_same_run(
    saved: Identity, ours: Identity, ignored: tuple[str, ...] = ("workers_per_replica",)
) -> None:
    """By default, the ranks and the replicas may be others."""

    def settings(identity: Identity) -> list[str]:
        left_out = *ignored, *saved.get("unknown_options", [])
        values = with_defaults(identity["settings"])
        return spell({name: value for name, value in values.items() if name not in left_out})

    def parameters(identity: Identity) -> list[str]:
        return [f"a parameter {spell_layout(layout)}" for layout in identity["parameters"]]

    for lines in settings, parameters:
        if differing := first_difference(lines(saved), lines(ours)):
            then, now = differing
            raise SetupError(
                f"this state was saved with {then}, and is being loaded with {now}. Keep the "
                "same model and settings, or start a new run from the global weights."
            )
