"""From a spec's model section to a model that is ready to train."""

import json
from collections.abc import Callable
from typing import Any

from torch import nn

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.data_roots import DataRoots
from gsbp_ray.spec.workload import ModelSpec, has_small_stem, is_own_model
from gsbp_ray.workloads.factories import find_factory, with_truths
from gsbp_ray.workloads.models import timm_models
from gsbp_ray.workloads.models.architecture import Architecture, builder_options
from gsbp_ray.workloads.models.weights import Weights, load_into, read_weights

SMALL_IMAGES = 64
_SSDLITE_TAIL, _FULL_TAIL = "backbone.features.1.3.0.weight", 960


def prepare_model(
    spec: ModelSpec, classes: list[str], outputs: int, image_size: int | None, roots: DataRoots
) -> tuple[nn.Module, Architecture]:
    own_options = with_truths(_builder(spec.name), spec.options)
    if spec.starts_from_hub:
        sized = builder_options(spec.name, image_size, True) | own_options
        weights: Weights | None = Weights(spec.name, timm_models.download(spec.hub_name, sized))
    else:
        weights = read_weights(spec, roots)
    earlier = weights.metadata if weights and weights.classes else {}
    small_stem = spec.small_stem
    if small_stem is None and weights:
        small_stem = json.loads(earlier.get("small_stem", "false"))
    elif small_stem is None:
        small_stem = has_small_stem(spec.name) and (image_size or 0) <= SMALL_IMAGES
    # Inception's published weights expect their own scaling of the inputs.
    published = json.loads(earlier.get("options", "{}")).get("transform_input", bool(weights))
    options: dict[str, Any] = builder_options(spec.name, image_size, published) | own_options
    architecture = Architecture(spec.name, options, small_stem, _has_full_tail(spec, weights))

    model = architecture.build(outputs)
    if weights:
        wider = architecture.build(outputs + 1).state_dict()
        head = {name for name, t in model.state_dict().items() if t.shape != wider[name].shape}
        load_into(model, weights, head, classes)
    freeze(model.train(), spec)
    return model, architecture


def _builder(name: str) -> Callable[..., Any]:
    """Built-in ones pass their keywords on, and have no text among them such as `off`."""
    return find_factory("model.name", name) if is_own_model(name) else lambda: None


def _has_full_tail(spec: ModelSpec, weights: Weights | None) -> bool:
    last = weights.tensors.get(_SSDLITE_TAIL) if weights else None
    return spec.name.startswith("ssdlite") and last is not None and len(last) == _FULL_TAIL


def batch_norms(module: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    return [m for m in module.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]


def freeze(model: nn.Module, spec: ModelSpec) -> None:
    """A frozen layer keeps its batch-norm statistics too."""
    layers = dict(model.named_modules())
    for name in spec.freeze:
        if name not in layers:
            parent = name.rpartition(".")[0]
            beside = [n for n in layers if n and n.rpartition(".")[0] == parent]
            offered = ", ".join(beside or dict(model.named_children()))
            raise SetupError(f"model.freeze: {spec.name} has no layer {name}; it has {offered}")
    frozen = [layers[name] for name in spec.freeze]
    for layer in frozen + (list(batch_norms(model)) if spec.freeze_batch_norm else []):
        layer.requires_grad_(False)
        for norm in batch_norms(layer):
            norm.eval()
