"""All that it takes to build a model again. An exported model carries it."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn
from torchvision import models
from torchvision.models.detection import ssdlite

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.tasks import TIMM
from gsbp_ray.spec.torchvision_models import DETECTORS
from gsbp_ray.spec.workload import hub_of, is_own_model
from gsbp_ray.workloads.factories import call_factory
from gsbp_ray.workloads.models import timm_models
from gsbp_ray.workloads.models.resnet_mini import ResNetMini

_FIXED_SIZES = {"ssd300_vgg16": 300, "ssdlite320_mobilenet_v3_large": 320}


@dataclass(frozen=True)
class Architecture:
    name: str
    options: dict[str, Any] = field(default_factory=dict)  # the builder's keywords
    small_stem: bool = False
    # SSDlite halves its backbone's last channels, except to take ImageNet's weights.
    full_tail: bool = False

    def build(self, outputs: int) -> nn.Module:
        if is_own_model(self.name):
            model = call_factory("model.name", self.name, num_classes=outputs, **self.options)
            if not isinstance(model, nn.Module):
                found = type(model).__name__
                raise SetupError(f"model.name: {self.name} returned a {found}, not an nn.Module")
            return model
        try:
            if self.name == "resnet-mini":
                return ResNetMini(outputs, **self.options)
            if hub_of(self.name):
                return timm_models.build(self.name.removeprefix(TIMM), outputs, self.options)
            model = models.get_model(self.name, num_classes=outputs, **self.options)
        except (TypeError, ValueError, KeyError, AssertionError) as error:
            raise SetupError(f"model.options: {self.name} cannot be built so: {error}") from error
        if self.small_stem:
            _shrink_stem(model)
        if self.full_tail:
            _widen_tail(model, outputs)
        return model


def builder_options(name: str, image_size: int | None, pretrained: bool) -> dict[str, Any]:
    """What torchvision's builders must be told, to fit these images and to download nothing."""
    if hub_of(name):
        config = timm_models.published_config(name.removeprefix(TIMM))
        is_resized = config.fixed_input_size and image_size not in (None, config.input_size[-1])
        return {"img_size": image_size} if is_resized else {}
    if name in DETECTORS:
        if name in _FIXED_SIZES and image_size not in (None, _FIXED_SIZES[name]):
            raise SetupError(f"data.image_size: {name} takes {_FIXED_SIZES[name]} pixels only")
        if name in _FIXED_SIZES or image_size is None:
            return {"weights_backbone": None}
        longest = math.ceil(image_size * 5 / 3)
        return {"weights_backbone": None, "min_size": image_size, "max_size": longest}
    if name in ("inception_v3", "googlenet"):
        # Inception's auxiliary classifier has a 5 x 5 kernel, which smaller images do not fill.
        auxiliary = name == "googlenet" or (image_size or 0) >= 299
        return {"init_weights": True, "aux_logits": auxiliary, "transform_input": pretrained}
    return {"image_size": image_size} if name.startswith("vit_") else {}


def _widen_tail(model: Any, outputs: int) -> None:
    """As torchvision's builder does, but only while it downloads those weights."""
    norm = partial(nn.BatchNorm2d, eps=0.001, momentum=0.03)
    model.backbone = ssdlite._mobilenet_extractor(
        models.mobilenet_v3_large(norm_layer=norm), 6, norm
    )
    channels = ssdlite.det_utils.retrieve_out_channels(model.backbone, (320, 320))
    anchors = model.anchor_generator.num_anchors_per_location()
    model.head = ssdlite.SSDLiteHead(channels, anchors, outputs, norm)


def _shrink_stem(model: Any) -> None:
    """The usual changes for CIFAR: the first layers keep the image's resolution."""
    if isinstance(model, models.ResNet):
        model.conv1 = nn.Conv2d(3, model.conv1.out_channels, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
    else:
        model.features[0][0].stride = model.features[2].conv[1][0].stride = (1, 1)
