"""Brings a saved state of any earlier format to today's. See docs/formats.md.

An upgrade maps plain data to plain data. It imports nothing that could change under it, and states
for itself whatever its format took for granted.
"""

import ast
import re
from typing import Any

import torch

from gsbp_ray.errors import SetupError

FORMAT = 4

State = dict[str, Any]


def upgrade(state: State) -> State:
    """The given state stays as it is."""
    if state.get("format") not in range(1, FORMAT + 1):
        raise SetupError(
            f"this state has format {state.get('format')!r}; this release of gsbp-ray reads "
            f"formats 1 to {FORMAT}, as its state_dict() writes them"
        )
    while (number := state["format"]) < FORMAT:
        state = _UPGRADES[number](state) | {"format": number + 1}
    return state


def _from_1(state: State) -> State:
    """Format 1 had no shared momentum, and its `gsbp` had a rule that followed from the ranks."""
    identity, progress = state["identity"], {"revision": 1}
    upgraded = state | {"loaded": False, "progress": progress}
    if "method='gsbp'" not in identity["settings"]:
        return upgraded
    replicas = int(identity["place"][2].split()[0])
    strength = min(max(replicas - 4, 0) / 12, 1) * ("restraint=True" in identity["settings"])
    rule = {"stride": 1 - strength / 2, "outer_momentum": 0.0}
    return upgraded | {
        "identity": identity | {"unknown_options": ["shared_momentum"]},
        "progress": {"rule": rule} if "global_weights" in state["method"] else {},
    }


def _from_2(state: State) -> State:
    """Format 2 had its identity as text, and exchanged in every step and in two phases."""
    state = dict(state)
    progress, tensors = state.pop("progress"), dict(state["method"])
    identity = _identity_from_text(state["identity"])
    if identity["settings"]["method"] == "powersgd" and progress.get("revision") == 1:
        # These were only a warm start, for another rank of the approximation.
        tensors = {name: tensor for name, tensor in tensors.items() if name == "residual"}
    if identity["settings"]["method"] == "gsbp" and identity["place"]["is_hook"]:
        # The hook has no `gsbp` any more. What it had not sent is a residual like that of `topk`.
        identity["settings"] |= {"method": "topk", "delay": None, "options": {}}
        tensors = {name: tensor for name, tensor in tensors.items() if name == "residual"}
    state |= {"identity": identity, "method": tensors, "spared_values": 0}
    if "peak_rate" not in state:  # only methods on weights have rounds
        return state

    ratio = identity["settings"]["ratio"] or 100.0
    ratio, delay = progress.get("setting") or (ratio, 0)
    rule, in_flight = progress.get("rule"), progress.get("in_flight", [])
    notes = (
        {name: rule[name] for name in ("stride", "outer_momentum")} | {"drift": None}
        if rule
        else {}
    )
    # A fragment that `diloco` had in flight is still in the local weights, and waits for its turn.
    rounds = {
        "earlier_steps": progress.get("earlier_steps", 0),
        "decisions": [entry | {"every": 1} for entry in progress.get("decisions", [])],
        "plan": {"ratio": ratio, "every": 1, "delay": delay},
        "last_start": state["exchanges"],
        "edited": [],
        "in_flight": [_round_from_2(saved, delay) for saved in in_flight],
    }
    # Weights that the script had just loaded are an edit, which no round may carry.
    is_loaded = state.pop("loaded") or any(saved["loaded"] is not None for saved in in_flight)
    if in_flight and (is_loaded or any(saved["obsolete"] for saved in in_flight)):
        rounds["in_flight"], tensors["age"] = [], tensors["age"].clamp(min=0)
    edits = {"edited": [is_loaded] * len(state["weights"]), "last_edit": None, "amplifies": True}
    return state | edits | {"rounds": rounds, "notes": notes, "own_share": 1.0, "zeros": {}}


def _from_3(state: State) -> State:
    """Format 3 had fp32 copies of half-precision weights, and its momentum and drift in fp32."""
    if not state.get("weights"):  # only a method on weights has any, and not at a site
        return state
    layouts = state["identity"]["parameters"]
    state, tensors, notes = dict(state), dict(state["method"]), dict(state["notes"])
    sizes = [len(tensor) for tensor in state["weights"]]
    tensors["shared_weights"] = tensors.pop("global_weights")
    if state["identity"]["settings"]["method"] == "gsbp" and "velocity" in tensors:
        tensors["velocity"] = without_padding(tensors["velocity"], sizes).bfloat16()
    if notes.get("drift"):
        notes["drift"] = _drift_from_3(notes["drift"], sizes)
    in_flight = [_round_from_3(saved, tensors) for saved in state["rounds"]["in_flight"]]
    state["rounds"] = state["rounds"] | {"in_flight": in_flight}

    weights, remainders, hidden = [], {}, state.pop("zeros")
    for index, (whole, layout) in enumerate(zip(state["weights"], layouts, strict=True)):
        weights.append(whole.to(getattr(torch, layout["dtype"])))
        start, values = hidden.get(index, (0, whole[:0]))
        if layout["dtype"] != "float32":
            finer = whole - weights[-1]
            finer[start : start + len(values)] += values
            remainders[index] = {"start": 0, "values": finer}
        elif len(values):
            remainders[index] = {"start": start, "values": values}
    state |= {"weights": weights, "remainders": remainders, "keeping_zeros": tuple(hidden)}
    state["uses_gain"] = state.pop("amplifies")
    return state | {"method": tensors, "notes": notes}


def without_padding(rows: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    """A row for each block of 64 values, as one flat tensor of the values that exist."""
    parts = zip(rows.split([-(-size // 64) for size in sizes]), sizes, strict=True)
    return torch.cat([part.flatten()[:size] for part, size in parts])


def _drift_from_3(saved: State, sizes: list[int]) -> State:
    """A sample of the gradients that was under way starts again."""
    check, tensors = saved["check"], saved["tensors"]
    return {
        "survey": (check["due"], check["is_suspected"], bool(tensors)),
        "sample": None,
        "squares": None,
        "drift": without_padding(tensors["drift"], sizes).bfloat16() if tensors else None,
        "scales": tensors.get("scales"),
        "corrected": saved["corrected"],
    }


def _round_from_3(saved: State, tensors: State) -> State:
    """Where only one round could be in flight, its blocks kept their ages."""
    notes = saved["notes"]
    if "drawn" not in notes or notes.get("ages") is not None:
        return saved
    return saved | {"notes": notes | {"ages": tensors["age"][notes["drawn"]]}}


def _round_from_2(saved: State, delay: int) -> State:
    return {
        "step": saved["step"] + 1,
        "span": 1,
        "lands_at": saved["step"] + 1 + delay,
        "sent": saved["sent"],
        "received": saved["received"],
        "reduced": saved["reduced"].flatten(1),
        "notes": {name: saved[name] for name in ("drawn", "ages")},
    }


# Formats 1 and 2 wrote these out, whether or not the user had given them.
_DEFAULTS_OF_2: dict[str, State] = {
    "gsbp": {"temperature": 0.3, "likelihood": True, "prior": True, "restraint": True},
    "gsbp-plain": {"refresh_every": None, "prior_decay": 0.9},
    "dgc": {"momentum": None, "warmup_steps": 0, "clip_norm": None},
    "powersgd": {"precision": "fp32"},
    "local-sgd": {"precision": "fp32"},
    "diloco": {"outer_lr": 0.7, "outer_momentum": 0.9, "precision": "fp32"}
    | {"fragments": 1, "overlap": 0, "keep_local": 0},
    "sparseloco": {"period": 15, "outer_lr": 1, "error_decay": 0.95},
}


def _identity_from_text(text: State) -> State:
    form, ranks, replicas = text["place"]
    rank, workers = map(int, re.findall(r"\d+", ranks))
    place = {"rank": rank, "workers": workers, "replicas": int(replicas.split()[0])}

    values = [line.split("=", 1) for line in text["settings"]]
    settings: State = {name: _value_of(spelled) for name, spelled in values[:4]} | {"every": None}
    options = {name: _value_of(spelled) for name, spelled in values[4:]}
    settings["delay"] = options.pop("delay", None) if settings["method"] == "gsbp" else None
    defaults = _DEFAULTS_OF_2.get(settings["method"], {}).items()
    settings["options"] = {name: v for name, v in options.items() if (name, v) not in defaults}
    return {
        "place": {"is_hook": form == "a DDP hook", **place},
        "settings": settings,
        "unknown_options": text.get("unknown_options", []),
        "trained": None,
        "parameters": [_layout_from_text(line) for line in text["parameters"]],
    }


def _value_of(spelled: str) -> Any:
    """What is not a plain value stays the text of its `repr`."""
    try:
        value = ast.literal_eval(spelled)
    except (ValueError, SyntaxError):
        return spelled
    return value if isinstance(value, bool | int | float | str | None) else spelled


def _layout_from_text(line: str) -> State:
    found = re.fullmatch(r"a parameter (\[.*?]) torch\.(\w+)(?: in memory order (\[.*]))?", line)
    assert found, line
    order = found[3] and ast.literal_eval(found[3])
    return {"shape": ast.literal_eval(found[1]), "dtype": found[2], "order": order}


_UPGRADES = {1: _from_1, 2: _from_2, 3: _from_3}
