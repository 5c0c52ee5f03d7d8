"""`hf:NAME`: a causal language model of `transformers`, with its tokenizer and perhaps LoRA."""

import json
import os
import tempfile
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.data_roots import DataRoots, locate, require_allowed
from gsbp_ray.spec.workload import ModelSpec
from gsbp_ray.workloads.data import folders
from gsbp_ray.workloads.data.samples import digest_of
from gsbp_ray.workloads.factories import TRUTHS
from gsbp_ray.workloads.models import lora
from gsbp_ray.workloads.models.hub import fetching, hub_library, peft_library
from gsbp_ray.workloads.models.tokenizers import PLAIN_TEMPLATE, Chat, shared_length

_EXTRA = "transformers"
_PLAIN = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}


class HubTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self.inner, self.size = tokenizer, len(tokenizer)
        first, last = tokenizer.bos_token_id, tokenizer.eos_token_id
        self.start: list[int] = [first] * (tokenizer("a")["input_ids"][:1] == [first])
        self.end: list[int] = [last] * (last is not None)

    def encode(self, texts: list[str]) -> Sequence[Any]:
        return self.inner(texts, **_PLAIN)["input_ids"]

    def fingerprint(self) -> str:
        return digest_of(content for _, content in sorted(_saved(self.inner).items()))

    def prepare_for_chat(self) -> bool:
        if lacks_template := not self.inner.chat_template:
            self.inner.chat_template = "{{ bos_token }}" * len(self.start) + PLAIN_TEMPLATE
        return lacks_template

    def render(self, messages: list[dict[str, Any]], tools: Any, awaits_answer: bool) -> str:
        return self.inner.apply_chat_template(
            messages, tools=tools, add_generation_prompt=awaits_answer, tokenize=False
        )

    def encode_chats(self, chats: list[Chat]) -> Iterator[tuple[list[int], list[int]]]:
        if not getattr(self.inner, "is_fast", False):  # then it tells no offsets
            for text, edges in chats:
                [tokens] = self.encode([text])
                beginnings = (self.encode([text[:edge]])[0] for edge in edges)
                yield tokens, [shared_length(tokens, each) for each in beginnings]
            return
        found = self.inner([chat.text for chat in chats], return_offsets_mapping=True, **_PLAIN)
        each = zip(chats, found["input_ids"], found["offset_mapping"], strict=True)
        for chat, tokens, offsets in each:
            yield tokens, [bisect_right(offsets, edge, key=itemgetter(1)) for edge in chat.edges]

    def decode(self, tokens: list[int]) -> str:
        return self.inner.decode(tokens, clean_up_tokenization_spaces=False)


class HuggingFaceFamily:
    def __init__(self, spec: ModelSpec, roots: DataRoots, device: torch.device) -> None:
        self._spec, self._place, self._device = spec, _find(spec, roots), device
        if spec.base_dtype == "nf4" and not spec.exports_adapter:
            raise SetupError(
                "model.base_dtype: a quantised base must be a published model as it is, and only "
                "its adapter can be exported: leave out model.options, pretrained and merge_lora"
            )
        self._library = library = hub_library("transformers", _EXTRA)
        self._trust = {"trust_remote_code": spec.trust_remote_code}
        with self._fetching():
            described = library.PretrainedConfig.get_config_dict(self._place)[0]
            is_known = described.get("model_type") in library.CONFIG_MAPPING
            if "auto_map" in described and not is_known and not spec.trust_remote_code:
                raise SetupError(
                    f"model.name: {spec.name} brings code of its own, which runs only with "
                    "model.trust_remote_code"
                )
            self._config = library.AutoConfig.from_pretrained(self._place, **self._trust)
            tokenizer = library.AutoTokenizer.from_pretrained(self._place, **self._trust)
        self.tokenizer = HubTokenizer(tokenizer)
        self._published_dtype = self._config.dtype or torch.float32
        self._configure()
        text = self._config.get_text_config()
        self.longest: int | None = getattr(text, "max_position_embeddings", None)
        self.usual_length = min(self.longest or 512, 512)
        if not any(self.tokenizer.encode(["a"])):
            raise SetupError(f"model.name: {spec.name} has no tokenizer's files")
        if self.tokenizer.size > text.vocab_size:
            raise SetupError(
                f"model.name: the tokenizer of {spec.name} has {self.tokenizer.size:,} tokens, "
                f"and its model {text.vocab_size:,}"
            )

    def build(self, length: int) -> nn.Module:
        auto = self._library.AutoModelForCausalLM
        spec, published = self._spec, self._published_dtype
        trained = torch.float32 if spec.base_dtype == "fp32" else torch.bfloat16
        with self._fetching():
            if spec.starts_from_hub:
                # In its own type a file is only mapped, so a node's workers share one copy.
                dtype = published if trained == torch.float32 else trained
                settings = {"config": self._config, "dtype": dtype, **self._quantization()}
                model = auto.from_pretrained(self._place, **settings, **self._trust)
            else:
                model = auto.from_config(self._config, dtype=trained, **self._trust)
        model.config.dtype = trained
        self._config, self._generation = model.config, model.generation_config
        self._config.architectures = [type(model).__name__]
        self._require_causal(model)
        if self._spec.lora_rank:
            self._adapter_config = lora.add_adapters(model, self._spec, self._place)
            self._config.dtype = self._published_dtype
        return model

    def logits(self, model: nn.Module, tokens: Tensor) -> Tensor:
        return model(input_ids=tokens, use_cache=False).logits

    def exported_state(self, model: nn.Module) -> Mapping[str, Tensor]:
        if self._spec.exports_adapter:
            return lora.adapter_state(model)
        return lora.merged_state(model, self._config.dtype)

    def files(self, length: int) -> dict[str, bytes]:
        if self._spec.exports_adapter:
            return _saved(self._adapter_config) | _saved(self.tokenizer.inner)
        return whole_model_files(self._config, self._generation, self.tokenizer.inner)

    def _quantization(self) -> dict[str, Any]:
        if self._spec.base_dtype != "nf4":
            return {}
        peft_library("model.lora_rank")
        hub_library("bitsandbytes", "qlora", "model.base_dtype")
        config = self._library.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
        return {"quantization_config": config, "device_map": self._device}

    def _fetching(self) -> AbstractContextManager[None]:
        is_folder = os.path.isabs(self._place)
        advice = "put its folder on every node, and name that, as in hf:/models/gpt2"
        return fetching(
            self._spec.name, "is it what save_pretrained wrote?" if is_folder else advice
        )

    def _configure(self) -> None:
        """Options only change what the configuration has: the loader's own could name code."""
        config, name = self._config, self._spec.name
        if getattr(config, "quantization_config", None):
            raise SetupError(f"model.name: {name} is quantized; take the model that it came from")
        # A configuration could otherwise name a kernel on the hub, which is remote code too.
        config._attn_implementation = config._experts_implementation = None
        known = {k: v for k, v in config.to_dict().items() if not k.startswith("_")}
        for key, value in self._spec.options.items():
            key = config.attribute_map.get(key, key)
            if key not in known or key.endswith("implementation"):
                raise SetupError(f"model.options: the configuration of {name} has no {key}")
            if not isinstance(known[key], str):
                value = TRUTHS.get(str(value).lower(), value)
            try:
                setattr(config, key, value)
            except Exception as error:  # the library's own kind
                raise SetupError(f"model.options: {' '.join(str(error).split())}") from error

    def _require_causal(self, model: nn.Module) -> None:
        """An encoder such as BERT loads too, and would see the tokens that it is to predict."""
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            tokens = torch.tensor([[1, 2], [1, 3]], device=next(model.parameters()).device)
            first, second = self.logits(model.eval(), tokens)[:, 0].float()
        if torch.dist(first, second) > 1e-4 * first.norm():
            raise SetupError(f"model.name: {self._spec.name} looks ahead, so it is not causal")


def whole_model_files(config: Any, generation: Any, tokenizer: Any) -> dict[str, bytes]:
    """What `from_pretrained` needs beside the weights."""
    # Not by `save_pretrained`, which refuses settings that many published models have.
    settings = generation.to_json_string(use_diff=True).encode()
    return _saved(config) | _saved(tokenizer) | {"generation_config.json": settings}


def _find(spec: ModelSpec, roots: DataRoots) -> str:
    """A name on the hub, or an absolute folder that keeps to the data roots."""
    name = spec.hub_name
    # The library would take a name for a folder wherever there is one.
    if not spec.folder and not any(Path(base, name).exists() for base in (".", *(roots or ()))):
        return name
    folder = locate("model.name", name, roots)
    if not (folder / "config.json").is_file() or (folder / "adapter_config.json").exists():
        raise SetupError(f"model.name: expected {folder} to hold a whole model, with a config.json")
    for path in folders.files_under(folder, (".index.json",), roots):  # which checks links too
        try:
            shards = set(json.loads(folders.read_text(path))["weight_map"].values())
        except (ValueError, KeyError, AttributeError, TypeError) as error:
            raise SetupError(f"model.name: {path} is not an index of weights") from error
        for shard in shards:
            require_allowed(folder / str(shard), roots)
    return str(folder)


def _saved(part: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        part.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
