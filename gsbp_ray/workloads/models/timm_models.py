"""`timm:NAME`: an image classifier of timm."""

import difflib
from typing import Any

from torch import Tensor, nn

from gsbp_ray.errors import SetupError
from gsbp_ray.workloads.models.hub import fetching, hub_library


def published_config(name: str) -> Any:
    """timm's own facts about the model's weights, such as their preprocessing."""
    timm = hub_library("timm", "timm")
    if not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_models())
        hint = f"; did you mean {' or '.join(close)}?" * bool(close)
        raise SetupError(f"model.name: timm has no model {name}{hint}")
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        known = ", ".join(timm.list_pretrained(f"{name.partition('.')[0]}.*")) or "none"
        raise SetupError(f"model.name: timm has no weights {name}; it has {known}") from error


def build(name: str, outputs: int, options: dict[str, Any]) -> nn.Module:
    return hub_library("timm", "timm").create_model(name, num_classes=outputs, **options)


def download(name: str, options: dict[str, Any]) -> dict[str, Tensor]:
    """Through a model with the same options, so that timm resizes the position embeddings."""
    with fetching(f"timm:{name}", "put its file on every node, and give that as model.weights"):
        return (
            hub_library("timm", "timm").create_model(name, pretrained=True, **options).state_dict()
        )
