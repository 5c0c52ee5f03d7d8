"""What classification and detection have in common."""

import json

import torch
from torch import nn

from gsbp_ray.records.split_record import EarlierData
from gsbp_ray.workloads.data.splits import open_data
from gsbp_ray.workloads.models.preparation import prepare_model
from gsbp_ray.workloads.task import Task


class ImageTask(Task):
    image_size: int | None = None
    background_outputs = 0

    def _open(self, earlier: EarlierData | None) -> None:
        assert self.spec.task is not None
        self.data = open_data(self.spec.data, self.spec.task, self.roots, earlier)

    def build_model(self) -> nn.Module:
        classes = self.data.classes
        outputs = len(classes) + self.background_outputs
        model, self._architecture = prepare_model(
            self.spec.model, classes, outputs, self.image_size, self.roots
        )
        for parameter in model.parameters():
            if parameter.dim() == 4 and self.takes_channels_last():
                parameter.data = parameter.data.to(memory_format=torch.channels_last)
        return model.to(self.device)

    def describe_data(self) -> str:
        data, size = self.data, f", at {self.image_size} pixels" if self.image_size else ""
        return (
            f"{len(data.train):,} training and {len(data.validation):,} validation samples "
            f"of {len(data.classes)} classes{size}"
        )

    def takes_channels_last(self) -> bool:
        """It is faster, but FSDP refuses it, and a user's own model may call `view`."""
        return ("model", "name") not in self.spec.own_code() and not self.spec.cluster.shard

    def model_metadata(self) -> dict[str, str]:
        white_level = self.spec.data.white_level
        return super().model_metadata() | {
            "options": json.dumps(self._architecture.options),
            "small_stem": json.dumps(self._architecture.small_stem),
            "full_tail": json.dumps(self._architecture.full_tail),
            "classes": json.dumps(self.data.classes),
            **({"white_level": str(white_level)} if white_level else {}),
        }
