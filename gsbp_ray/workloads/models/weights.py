"""Starts a model from torchvision's weights or a file, with a new head where classes differ."""

import json
import logging
import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn
from torchvision import models
from torchvision.ops import FrozenBatchNorm2d

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.data_roots import DataRoots, locate
from gsbp_ray.spec.torchvision_models import CLASSIFIERS, DETECTORS
from gsbp_ray.spec.workload import ModelSpec
from gsbp_ray.workloads.data.node_cache import alone

logger = logging.getLogger(__name__)

_BACKBONE = "backbone.body."
_USUAL_EPS = 1e-5
_AUXILIARY_HEADS = ("AuxLogits.", "aux1.", "aux2.")


@dataclass(frozen=True)
class Weights:
    origin: str
    tensors: dict[str, Tensor]
    metadata: dict[str, str] = field(default_factory=dict)
    backbone_only: bool = False

    @property
    def classes(self) -> list[str] | None:
        return json.loads(self.metadata["classes"]) if "gsbp_format" in self.metadata else None


def published_weights(spec: ModelSpec) -> Any:
    """torchvision's entry for the spec's weights: by its name, or by that of its file."""
    if not spec.weights or spec.name not in CLASSIFIERS + DETECTORS:
        return None
    known = models.get_model_weights(spec.name).__members__
    if spec.weights_file:
        name = Path(spec.weights_file).name
        return next((w for w in known.values() if w.url.endswith(f"/{name}")), None)
    if spec.weights not in known and not _is_for_a_backbone(spec.name, spec.weights):
        raise SetupError(
            f"model.weights: {spec.name} has {', '.join(known)}, and no {spec.weights}"
        )
    return known.get(spec.weights)


def read_weights(spec: ModelSpec, roots: DataRoots) -> Weights | None:
    published = published_weights(spec)
    if spec.weights is None:
        return None
    if spec.weights_file is None:
        return _from_torchvision(spec.name, spec.weights)
    weights = read_file(locate("model.weights", spec.weights_file, roots))
    if published:  # its builder knows more about the file than the file does
        with _as_downloaded(published.url, weights.tensors):
            return Weights(weights.origin, _from_torchvision(spec.name, published.name).tensors)
    if spec.name in DETECTORS and "conv1.weight" in weights.tensors:  # a ResNet classifier
        tensors = {_BACKBONE + name: tensor for name, tensor in weights.tensors.items()}
        return Weights(weights.origin, tensors, backbone_only=True)
    return weights


@contextmanager
def _as_downloaded(url: str, tensors: dict[str, Tensor]) -> Iterator[None]:
    """In a cache of torch's own. Not the user's file itself, which torch would unpickle."""
    earlier = torch.hub._hub_dir
    with tempfile.TemporaryDirectory() as hub:
        (checkpoints := Path(hub, "checkpoints")).mkdir()
        torch.save(tensors, checkpoints / url.rpartition("/")[2])
        torch.hub.set_dir(hub)
        try:
            yield
        finally:
            torch.hub._hub_dir = earlier  # `set_dir` cannot go back to following TORCH_HOME


def read_metadata(path: Path) -> dict[str, str]:
    """Empty where there is none to read; `read_file` says what is wrong with a file."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (safetensors.SafetensorError, OSError):
        return {}


def read_file(path: Path) -> Weights:
    try:
        if path.suffix.lower() == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
                metadata = file.metadata() or {}
        else:
            tensors, metadata = torch.load(path, "cpu", weights_only=True), {}
            tensors = tensors.get("state_dict") or tensors.get("model") or tensors
        # What DDP and torch.compile put before each name.
        plain = {k.replace("_orig_mod.", "").removeprefix("module."): v for k, v in tensors.items()}
    except (
        *(safetensors.SafetensorError, pickle.UnpicklingError, OSError),
        *(RuntimeError, EOFError, AttributeError, KeyError, IndexError),
    ) as error:
        raise SetupError(
            f"cannot read {path} as a .safetensors file or a saved state_dict: "
            f"{str(error).partition('. ')[0]}"
        ) from error
    return Weights(str(path), plain, metadata)


def load_into(model: nn.Module, weights: Weights, head: set[str], classes: list[str]) -> None:
    """`head` names the tensors whose shape depends on the number of classes."""
    own, given = model.state_dict(), weights.tensors

    def fits(name: str) -> bool:
        return name in given and given[name].shape == own[name].shape

    main_head = {name for name in head if not name.startswith(_AUXILIARY_HEADS)}
    keeps_head = all(map(fits, main_head)) and weights.classes in (None, classes)
    loaded = {}
    for name in own:
        if name in head and not keeps_head:
            continue
        if weights.backbone_only and not (name.startswith("backbone.") and name in given):
            continue
        if fits(name):
            loaded[name] = given[name]
        elif not (name.startswith(_AUXILIARY_HEADS) or name.endswith(".num_batches_tracked")):
            found = f"it as {list(given[name].shape)}" if name in given else "no such tensor"
            raise SetupError(
                f"model.weights: the model has {name} {list(own[name].shape)}, and "
                f"{weights.origin} has {found}. Is it from another architecture?"
            )
    if not loaded:
        raise SetupError(f"model.weights: no tensor of {weights.origin} belongs to this model")
    model.load_state_dict(own | loaded)
    kept = "its head" if keeps_head and not weights.backbone_only else "a new head"
    logger.info(f"Starting from {len(loaded)} tensors of {weights.origin}, with {kept}.")


def _is_for_a_backbone(model_name: str, name: str) -> bool:
    return model_name in DETECTORS and name.startswith("IMAGENET")


def _from_torchvision(model_name: str, name: str) -> Weights:
    for_backbone = _is_for_a_backbone(model_name, name)
    try:
        with alone("download-weights"):
            keyword = "weights_backbone" if for_backbone else "weights"
            model = models.get_model(model_name, **{keyword: name}, progress=False)
    except KeyError as error:
        raise SetupError(f"model.weights: the backbone of {model_name} has no {name}") from error
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:200]
        raise SetupError(
            f"model.weights: the file is not {name} of {model_name}: {cause}"
        ) from error
    except OSError as error:
        raise SetupError(
            f"model.weights: cannot download {name} of {model_name} ({error}); "
            "put the file on every node, and give its path"
        ) from error
    for norm in model.modules():
        # Some weights were trained with another eps. This scale gives the same with the usual one.
        if isinstance(norm, FrozenBatchNorm2d) and norm.eps != _USUAL_EPS:
            norm.weight *= ((norm.running_var + _USUAL_EPS) / (norm.running_var + norm.eps)).sqrt()
    return Weights(f"torchvision's {name}", model.state_dict(), backbone_only=for_backbone)
