"""A small GPT-2 on bytes. Its tensors are named and laid out as `transformers` has GPT-2's."""

import json

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear, scaled_dot_product_attention

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.data_roots import DataRoots
from gsbp_ray.spec.workload import ModelSpec
from gsbp_ray.workloads.models.tokenizers import END_OF_TEXT, ByteTokenizer
from gsbp_ray.workloads.models.weights import load_into, read_weights

SIZES = {"layers": 4, "width": 128, "heads": 4}
_LARGEST = {"layers": 256, "width": 16_384, "heads": 256}
_SPREAD = 0.02


class _Dense(nn.Module):
    def __init__(self, inputs: int, outputs: int, spread: float = _SPREAD) -> None:
        super().__init__()
        self.weight = nn.Parameter(spread * torch.randn(inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, states: Tensor) -> Tensor:
        return linear(states, self.weight.T, self.bias)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self._heads, spread = heads, _SPREAD / (2 * layers) ** 0.5
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.ModuleDict(
            {"c_attn": _Dense(width, 3 * width), "c_proj": _Dense(width, width, spread)}
        )
        self.mlp = nn.ModuleDict(
            {"c_fc": _Dense(width, 4 * width), "c_proj": _Dense(4 * width, width, spread)}
        )

    def forward(self, states: Tensor) -> Tensor:
        mixed = self.attn["c_attn"](self.ln_1(states)).unflatten(2, (3, self._heads, -1))
        queries, keys, values = mixed.permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(queries, keys, values, is_causal=True)
        states = states + self.attn["c_proj"](attended.transpose(1, 2).flatten(2))
        return states + self.mlp["c_proj"](gelu(self.mlp["c_fc"](self.ln_2(states))))


class GptMini(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, context: int) -> None:
        super().__init__()
        tables = {"wte": nn.Embedding(END_OF_TEXT + 1, width), "wpe": nn.Embedding(context, width)}
        for table in tables.values():
            nn.init.normal_(table.weight, std=_SPREAD)
        blocks = nn.Sequential(*(_Block(width, heads, layers) for _ in range(layers)))
        self.transformer = nn.ModuleDict({**tables, "h": blocks, "ln_f": nn.LayerNorm(width)})

    def forward(self, tokens: Tensor) -> Tensor:
        parts = self.transformer
        states = parts["wte"](tokens) + parts.get_parameter("wpe.weight")[: tokens.shape[1]]
        return linear(parts["ln_f"](parts["h"](states)), parts.get_parameter("wte.weight"))


class MiniFamily:
    usual_length, longest = 64, None

    def __init__(self, spec: ModelSpec, roots: DataRoots) -> None:
        self._spec, self._roots, self.tokenizer = spec, roots, ByteTokenizer()
        for name, value in spec.options.items():
            if name not in SIZES:
                raise SetupError(f"model.options: gpt-mini has {', '.join(SIZES)}, and no {name}")
            if type(value) is not int or not 1 <= value <= _LARGEST[name]:
                raise SetupError(
                    f"model.options: {name} is a whole number from 1 to {_LARGEST[name]}"
                )
        self._sizes = {name: int(spec.options.get(name) or usual) for name, usual in SIZES.items()}
        if self._sizes["width"] % self._sizes["heads"]:
            raise SetupError("model.options: gpt-mini's width must be a multiple of its heads")

    def build(self, length: int) -> nn.Module:
        model = GptMini(**self._sizes, context=length)
        if weights := read_weights(self._spec, self._roots):
            load_into(model, weights, set(), [])
        return model

    def logits(self, model: nn.Module, tokens: Tensor) -> Tensor:
        return model(tokens)

    def exported_state(self, model: nn.Module) -> dict[str, Tensor]:
        return model.state_dict()

    def files(self, length: int) -> dict[str, bytes]:
        config = {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "vocab_size": self.tokenizer.size,
            "n_positions": length,
            "n_layer": self._sizes["layers"],
            "n_embd": self._sizes["width"],
            "n_head": self._sizes["heads"],
            "activation_function": "gelu",
            **dict.fromkeys(("bos_token_id", "eos_token_id"), END_OF_TEXT),
            **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
        }
        return {"config.json": json.dumps(config, indent=2).encode()} | self.tokenizer.files()
