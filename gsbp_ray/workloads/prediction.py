"""Runs an exported model on image files."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torchvision.transforms import v2

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.data_roots import allows_module
from gsbp_ray.spec.workload import ModelSpec, hub_of, is_own_model
from gsbp_ray.workloads import image_views
from gsbp_ray.workloads.data.decoding import open_upright_rgb
from gsbp_ray.workloads.models.architecture import Architecture
from gsbp_ray.workloads.models.weights import read_file
from gsbp_ray.workloads.task import MODEL_FORMAT


class Predictor:
    def __init__(self, path: Path, modules: Sequence[str]) -> None:
        weights = read_file(path)
        self._about = about = weights.metadata
        if about.get("gsbp_format") != str(MODEL_FORMAT):
            raise SetupError(f"{path} is not a model that this release of gsbp-ray exports")
        if about["task"] == "language":
            raise SetupError(
                f"{path} is a language model: give its folder, as `gsbp export` makes it"
            )
        self._detects = about["task"] == "detection"
        if not self._detects and "image_size" not in about:
            raise SetupError(
                f"{path} takes tensors as its data set prepared them, and not image files: "
                "load it into your model with safetensors.torch.load_file"
            )
        name = about["model"]
        if is_own_model(name) and not allows_module(name, modules):
            raise SetupError(
                f"{path} is built by the code {name}; "
                f"if you trust that, pass --allow-module {name.partition(':')[0]}"
            )
        self._classes = json.loads(about["classes"])
        options, small_stem = (json.loads(about[key]) for key in ("options", "small_stem"))
        if hub_of(name):
            _require_allowed_in_a_spec(path, name, options)
        architecture = Architecture(name, options, small_stem, about.get("full_tail") == "true")
        self._white_level = float(about["white_level"]) if "white_level" in about else None
        self._model = architecture.build(len(self._classes) + self._detects).eval()
        self._model.load_state_dict(weights.tensors)

    @torch.no_grad()
    def predict(self, path: Path, top: int, threshold: float) -> list[dict[str, Any]]:
        """A classifier's `top` classes, or a detector's objects from `threshold` up."""
        image = open_upright_rgb(str(path), None, self._white_level)
        if self._detects:
            found = self._model([v2.functional.to_image(image) / 255])[0]
            rows = zip(*(found[key].tolist() for key in ("labels", "scores", "boxes")), strict=True)
            return [
                {"class": self._classes[label - 1], "score": score, "box": box}
                for label, score, box in rows
                if score >= threshold and label > 0
            ]
        about = self._about
        sizes = int(about["resize"]), int(about["image_size"])
        view = image_views.CentreView(*sizes, about.get("interpolation", "bilinear"))
        mean, std = (json.loads(about[key]) for key in ("mean", "std"))
        normalize = image_views.Normalize(mean, std, torch.device("cpu"))
        inputs = normalize(image_views.stack([view(image)])).contiguous()
        best = self._model(inputs)[0].softmax(0).topk(min(top, len(self._classes)))
        pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        return [{"class": self._classes[label], "score": score} for label, score in pairs]


def _require_allowed_in_a_spec(path: Path, name: str, options: dict[str, Any]) -> None:
    """timm's names and options can point at other files, and at the network."""
    try:
        ModelSpec(name=name, options=options)
    except ValueError as error:
        raise SetupError(f"{path} names a model that no job could have trained") from error
