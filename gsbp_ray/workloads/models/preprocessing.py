"""The images that a classifier expects, by its weights' own metadata where they have any."""

import json
from dataclasses import dataclass, replace

from torchvision import models

from gsbp_ray.spec.data_roots import DataRoots, locate
from gsbp_ray.spec.tasks import TIMM
from gsbp_ray.spec.torchvision_models import CLASSIFIERS
from gsbp_ray.spec.workload import ModelSpec, hub_of
from gsbp_ray.workloads.image_views import MEAN, STD
from gsbp_ray.workloads.models import timm_models
from gsbp_ray.workloads.models.weights import published_weights, read_metadata


@dataclass(frozen=True)
class Preprocessing:
    smallest: int = 8
    size: int = 224  # that it was designed for
    prefers_size: bool = False  # to that of the data's own images
    mean: tuple[float, ...] = MEAN
    std: tuple[float, ...] = STD
    interpolation: str = "bilinear"
    # Random resized crops enlarge objects, so validation images are cropped to this share too.
    centre_share: float = 0.875
    always_crops: bool = False


def preprocessing_of(spec: ModelSpec, roots: DataRoots) -> Preprocessing:
    found = Preprocessing()
    if hub_of(spec.name) == TIMM:
        found = _of_timm(spec)
    elif spec.name in CLASSIFIERS:
        found = _of_torchvision(spec)
    about = (
        read_metadata(locate("model.weights", path, roots)) if (path := spec.weights_file) else {}
    )
    if "gsbp_format" in about and "mean" in about:
        mean, std = (tuple(json.loads(about[key])) for key in ("mean", "std"))
        found = replace(
            found, mean=mean, std=std, interpolation=about.get("interpolation", "bilinear")
        )
    return found


def _of_timm(spec: ModelSpec) -> Preprocessing:
    config = timm_models.published_config(spec.hub_name)
    return Preprocessing(
        size=config.input_size[-1],
        prefers_size=spec.starts_from_hub or config.fixed_input_size,
        mean=tuple(config.mean),
        std=tuple(config.std),
        interpolation=config.interpolation,
        centre_share=min(config.crop_pct, 1),
        always_crops=spec.starts_from_hub or bool(spec.weights_file),
    )


def _of_torchvision(spec: ModelSpec) -> Preprocessing:
    published = published_weights(spec)
    weights = published or models.get_model_weights(spec.name).DEFAULT
    view = weights.transforms()
    smallest = 32 if spec.name.startswith("vit_") else weights.meta["min_size"][0]
    found = Preprocessing(smallest, view.crop_size[0])
    if not published:
        return found
    return replace(
        found,
        prefers_size=not spec.weights_file,
        mean=tuple(view.mean),
        std=tuple(view.std),
        interpolation=view.interpolation.value,
        centre_share=view.crop_size[0] / view.resize_size[0],
    )
