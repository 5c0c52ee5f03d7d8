"""LoRA by PEFT: adds the adapters, and gives them alone or merged into their base."""

import copy
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.workload import ModelSpec
from gsbp_ray.transport.tensor_files import LazyTensors
from gsbp_ray.workloads.models.hub import peft_library

_ADAPTER = "default"
_PEFT_PREFIX = "base_model.model."


def add_adapters(model: nn.Module, spec: ModelSpec, base: str) -> Any:
    """Returns the configuration that PEFT would save with them."""
    peft = peft_library("model.lora_rank")
    assert spec.lora_rank
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=spec.lora_rank,
        lora_alpha=spec.lora_alpha or 2 * spec.lora_rank,
        target_modules=spec.lora_targets or "all-linear",
        fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in model.modules()),
    )
    names = model.named_parameters(remove_duplicate=False)
    owners = [(parameter, f".{name.rpartition('.')[0]}") for name, parameter in names]
    for target in spec.lora_targets or ():
        if not (found := [p for p, owner in owners if owner.endswith(f".{target}")]):
            raise SetupError(f"model.lora_targets: {spec.name} has no layer {target}")
        if any(sum(p is other for other, _ in owners) > 1 for p in found):
            raise SetupError(f"model.lora_targets: {target} is tied, so LoRA cannot be merged")
    try:
        adapted = peft.inject_adapter_in_model(config, model, _ADAPTER)
    except ValueError as error:
        raise SetupError(f"model.lora_targets: {str(error)[:300]}") from error
    for parameter in model.parameters():
        if parameter.requires_grad:  # they come in their base's type
            parameter.data = parameter.data.float()
    saved = copy.copy(adapted.peft_config[_ADAPTER])
    saved.base_model_name_or_path, saved.inference_mode = base, True
    return saved


def adapter_state(model: nn.Module) -> dict[str, Tensor]:
    peft = peft_library()
    state = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    return {_PEFT_PREFIX + name: tensor for name, tensor in state.items()}


def merged_state(model: nn.Module, dtype: torch.dtype) -> Mapping[str, Tensor]:
    """With any adapters added in, and a tied tensor once, as `save_pretrained` would have it."""
    state, seen, adapters = {}, set(), defaultdict(list)
    layer: Any
    for layer in model.modules():
        if hasattr(layer, "get_delta_weight"):
            # The experts of a mixture are one parameter, and have a wrapper for that.
            name = getattr(layer, "parameter_name", "weight")
            adapters[id(getattr(layer.get_base_layer(), name))].append(layer)

    def merged(tensor: Tensor) -> Tensor:
        deltas = (layer.get_delta_weight(_ADAPTER).detach() for layer in adapters[id(tensor)])
        total = sum(deltas, tensor.detach())
        return total.to(dtype) if isinstance(tensor, nn.Parameter) else total

    for name, tensor in model.state_dict(keep_vars=True).items():
        if ".lora_" not in name and id(tensor) not in seen:
            seen.add(id(tensor))
            state[re.sub(r"(\.base_layer)+\.", ".", name)] = partial(merged, tensor)
    return LazyTensors(state)  # or a device would hold the model twice
