"""Keeps a torchvision detector's box arithmetic in fp32 under autocast.

Anchors take their type from the feature maps, and the box coder from the head's outputs. In bf16,
corners past 256 pixels would be rounded to even numbers, and past 1024 to multiples of eight.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import (
    anchor_utils,
    faster_rcnn,
    fcos,
    retinanet,
    rpn,
    ssd,
    ssdlite,
)

_ANCHORS = anchor_utils.AnchorGenerator, anchor_utils.DefaultBoxGenerator
_HEADS = (
    *(rpn.RPNHead, faster_rcnn.FastRCNNPredictor, retinanet.RetinaNetHead, fcos.FCOSHead),
    *(ssd.SSDHead, ssdlite.SSDLiteHead),
)


def keep_boxes_in_fp32(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, _ANCHORS):
            module.register_forward_pre_hook(_with_fp32_features)
        elif isinstance(module, _HEADS):
            module.register_forward_hook(_as_fp32)


def _with_fp32_features(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, list[Tensor]]:
    images, features = arguments
    # Only their height, width, type and device are looked at.
    return images, [f.new_empty((0, 0, *f.shape[-2:]), dtype=torch.float32) for f in features]


def _as_fp32(_: nn.Module, __: Any, outputs: Any) -> Any:
    if isinstance(outputs, dict):
        return {name: tensor.float() for name, tensor in outputs.items()}
    return tuple(
        [t.float() for t in part] if isinstance(part, list) else part.float() for part in outputs
    )
