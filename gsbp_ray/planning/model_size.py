"""How many weights a spec's model has, from its files' headers."""

import json
import math
from pathlib import Path
from typing import NamedTuple

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.tasks import HUGGING_FACE
from gsbp_ray.spec.workload import ModelSpec, hub_of
from gsbp_ray.workloads.models.hub import fetching, hub_library

_ADVICE = "pass the number that are trained as --parameters"
_BYTES_OF_A_WEIGHT = {"fp32": 4, "bf16": 2, "nf4": 0.5 + 4 / 64}
_NO_LINEAR_LAYERS = "embed", "wte", "wpe", "lm_head"


class ModelSize(NamedTuple):
    trained: int
    frozen_bytes: int = 0


def size_of(spec: JobSpec) -> ModelSize:
    model = spec.model
    if spec.script or hub_of(model.name) != HUGGING_FACE or model.options or model.freeze:
        what = spec.script.path if spec.script else model.name
        raise SetupError(f"only torch could count the weights of {what}: {_ADVICE}")
    # Masks are stored as tensors of more dimensions than a weight has.
    shapes = {name: shape for name, shape in _shapes(model).items() if len(shape) <= 3}
    total = sum(map(math.prod, shapes.values()))
    if not model.lora_rank:
        return ModelSize(total)
    linear = {
        name.removesuffix(".weight"): shape
        for name, shape in shapes.items()
        if len(shape) == 2 and not any(word in name for word in _NO_LINEAR_LAYERS)
    }
    endings = tuple(f".{target}" for target in model.lora_targets or ()) or ""
    adapted = sum(sum(shape) for name, shape in linear.items() if name.endswith(endings))
    in_linear, each = sum(map(math.prod, linear.values())), _BYTES_OF_A_WEIGHT[model.base_dtype]
    frozen_bytes = in_linear * each + (total - in_linear) * max(each, 2)
    return ModelSize(model.lora_rank * adapted, round(frozen_bytes))


def _shapes(model: ModelSpec) -> dict[str, list[int]]:
    if not (folder := Path(model.hub_name).expanduser()).is_dir():
        hub = hub_library("huggingface_hub", "transformers")
        with fetching(model.name, _ADVICE):
            files = hub.get_safetensors_metadata(model.hub_name).files_metadata.values()
        return {name: tensor.shape for file in files for name, tensor in file.tensors.items()}
    shapes: dict[str, list[int]] = {}
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            length = min(int.from_bytes(file.read(8), "little"), path.stat().st_size)
            try:
                header = json.loads(file.read(length))
            except ValueError as error:
                raise SetupError(f"model.name: {path} is not a safetensors file") from error
        shapes |= {name: about["shape"] for name, about in header.items() if "shape" in about}
    if not shapes:
        raise SetupError(f"model.name: {folder} holds no .safetensors file; {_ADVICE}")
    return shapes
