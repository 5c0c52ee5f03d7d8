"""The versions of a saved state, and whether one belongs to this rank. See docs/formats.md."""

import dataclasses
from typing import Any

import torch

from gsbp_ray.compression.update_rule import UpdateRule
from gsbp_ray.errors import SetupError
from gsbp_ray.spec.methods import GsbpOptions

FORMAT = 2
# The keys of a state's byte counts, and the channel of `Links` that each belongs to.
BYTE_COUNTS = {"between": "exchange", "everyone": "world", "meetings": "control"}
_ON_OTHER_RANKS = (
    "Each rank must load what it saved itself. Only a portable_state_dict() loads on other ranks."
)
_IN_ANOTHER_RUN = "Keep the same model and settings, or start a new run from the global weights."


def require_identity(state: dict[str, Any], identity: dict[str, list[str]]) -> None:
    _require_known_format(state)
    for topic, ours in identity.items():
        if state["format"] == 1:  # which never had shared momentum, so asking for that is right
            ours = [line for line in ours if line != "shared_momentum=False"]
        if (saved := state["identity"][topic]) != ours:
            last = "the default" if topic == "settings" else "nothing more"
            pairs = zip([*saved, last], [*ours, last], strict=False)
            then, now = next(pair for pair in pairs if pair[0] != pair[1])
            advice = _ON_OTHER_RANKS if topic == "place" else _IN_ANOTHER_RUN
            raise SetupError(
                f"this state was saved with {then}, and is being loaded with {now}. {advice}"
            )


def require_same_run(state: dict[str, Any], identity: dict[str, list[str]]) -> None:
    """As `require_identity`, but the ranks and the replicas may be others."""

    def without_ranks(topics: dict[str, list[str]]) -> dict[str, list[str]]:
        settings = [line for line in topics["settings"] if "workers_per_replica=" not in line]
        return {"settings": settings, "parameters": topics["parameters"]}

    require_identity(
        state | {"identity": without_ranks(state["identity"])}, without_ranks(identity)
    )


def replicas_of(state: dict[str, Any]) -> int:
    return int(state["identity"]["place"][2].split()[0])


def upgrade(state: dict[str, Any], optimizer: torch.optim.Optimizer | None) -> dict[str, Any]:
    """The same state in today's format. `optimizer` is of the kind that it was saved with."""
    _require_known_format(state)
    if state["format"] == FORMAT:
        return state
    progress: dict[str, Any] = {}
    if optimizer is not None and "energy" in state["method"]:
        # Format 1 did not hold gsbp's rule, which followed from these.
        replicas = replicas_of(state)
        restraint = "restraint=True" in state["identity"]["settings"]
        options = GsbpOptions(restraint=restraint, shared_momentum=False)
        rule = dataclasses.asdict(UpdateRule.choose(replicas, optimizer, options))
        progress = {"rule": rule, "earlier_steps": 0, "decisions": [], "setting": None}
        progress["in_flight"] = []
    elif "energy" in state["method"]:
        progress = {"extrapolates": False}
    return state | {"format": FORMAT, "progress": progress, "loaded": False}


def _require_known_format(state: dict[str, Any]) -> None:
    if state.get("format") not in range(1, FORMAT + 1):
        raise SetupError(
            f"this state has format {state.get('format')!r}; this release of gsbp-ray reads "
            f"formats 1 to {FORMAT}, as its state_dict() writes them"
        )
