"""A language model's defaults, where they differ from those that suit images."""

from typing import Any

from gsbp_ray.spec.tasks import HUGGING_FACE

_ADAMW = {
    "name": "adamw",
    "beta2": 0.98,
    "weight_decay": 0.1,
    "decay_norms_and_biases": False,
    "clip_norm": 1.0,
    "warmup_fraction": 0.05,
}
_TRAINING = {"batch_size": 16, "epochs": 1, "eval_every_steps": 250}
# About the same few minutes, whatever the length of the text.
_MINI_BUDGET = {"epochs": 10, "max_steps": 1000}
_MINI_RATE, _FRESH_RATE, _TUNING_RATE, _LORA_RATE = 0.003, 0.0006, 0.0001, 0.0005

# The fields that have no one default.
BY_TASK = (
    *(("optimizer", name) for name in _ADAMW),
    *(("training", name) for name in _TRAINING),
    ("model", "name"),
)


def with_task_defaults(document: Any) -> Any:
    """A spec as it was written, with these added. What is malformed stays, to be refused."""
    if not isinstance(document, dict):
        return document
    model, data = (_given(document, section) or {} for section in ("model", "data"))
    if data.get("name") != "text":
        return document
    is_mini = not str(model.get("name")).startswith(HUGGING_FACE)
    optimizer, training = (_given(document, section) or {} for section in ("optimizer", "training"))
    defaults: dict[str, dict[str, Any]] = {"model": {"name": "gpt-mini"}, "training": {**_TRAINING}}
    if optimizer.get("name", "adamw") == "adamw":
        defaults["optimizer"] = _ADAMW | {"lr": _MINI_RATE if is_mini else _rate_of(model)}
    if not is_mini:
        defaults["training"]["batch_size"] = 4
    elif training.keys().isdisjoint(_MINI_BUDGET):
        defaults["training"] |= _MINI_BUDGET
    if is_mini and "max_steps" in training and "epochs" not in training:
        defaults["training"]["epochs"] = _MINI_BUDGET["epochs"]
    return document | {
        section: values | given
        for section, values in defaults.items()
        if (given := _given(document, section)) is not None
    }


def _given(document: dict[str, Any], section: str) -> dict[str, Any] | None:
    values = document.get(section)
    return {} if values is None else values if isinstance(values, dict) else None


def _rate_of(model: dict[str, Any]) -> float:
    if model.get("lora_rank"):
        return _LORA_RATE
    return _FRESH_RATE if model.get("pretrained") in (False, "false", "no", "off") else _TUNING_RATE
