"""Uses an exported language model, which is a folder with a whole model or with an adapter."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from gsbp_ray.errors import SetupError
from gsbp_ray.records.file_bytes import chunks_of
from gsbp_ray.transport.tensor_files import pack
from gsbp_ray.workloads.models.hub import fetching, hub_library, peft_library
from gsbp_ray.workloads.models.hugging_face import whole_model_files
from gsbp_ray.workloads.models.lora import merged_state

_ADAPTER_CONFIG = "adapter_config.json"


def is_language_model(folder: Path) -> bool:
    return (folder / _ADAPTER_CONFIG).is_file() or (folder / "config.json").is_file()


class Generator:
    def __init__(self, folder: Path, models_with_code: Sequence[str]) -> None:
        self._model, self._tokenizer = _load(folder, models_with_code)
        self._model.to("cuda" if torch.cuda.is_available() else "cpu")

    def answer(self, prompt: str, max_tokens: int, is_raw: bool) -> str:
        """The likeliest token each time. The prompt goes into any chat template, unless raw."""
        tokenizer, model = self._tokenizer, self._model
        if uses_template := bool(tokenizer.chat_template) and not is_raw:
            turn = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        tokens = tokenizer(prompt, add_special_tokens=not uses_template, verbose=False)["input_ids"]
        longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        room = longest - len(tokens) if longest else max_tokens
        if not tokens or room < 1:
            limit = f"the model takes {longest:,} with its answer" if tokens else "needs one"
            raise SetupError(f"the prompt has {len(tokens):,} tokens, and {limit}")
        own_ends = model.generation_config.eos_token_id
        ends = [*(own_ends if isinstance(own_ends, list) else [own_ends]), tokenizer.eos_token_id]
        inputs = torch.tensor([tokens], device=model.device)
        [output] = model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=min(max_tokens, room),
            do_sample=False,
            eos_token_id=[end for end in ends if end is not None] or None,
            pad_token_id=tokenizer.eos_token_id,
        )
        return tokenizer.decode(output[len(tokens) :], skip_special_tokens=True)


def save_merged(adapter: Path, folder: Path) -> None:
    """In the type that the base was published in. The sum is taken in fp32, and rounded once."""
    model, tokenizer = _load(adapter, ())
    library = hub_library("transformers", "transformers")
    dtype = library.AutoConfig.from_pretrained(_base_of(adapter)).dtype or torch.float32
    model.config.dtype = dtype
    weights = pack(merged_state(model.get_base_model(), dtype), {"format": "pt"})
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "model.safetensors").open("wb") as file:
        file.writelines(chunks_of(weights))
    for name, content in whole_model_files(
        model.config, model.generation_config, tokenizer
    ).items():
        (folder / name).write_bytes(content)


def _load(folder: Path, models_with_code: Sequence[str]) -> tuple[Any, Any]:
    library, base = hub_library("transformers", "transformers"), _base_of(folder)
    trust = {"trust_remote_code": base in models_with_code}
    with fetching(base, "an adapter needs the model that it was trained on"):
        model = library.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, **trust)
        if base != str(folder):
            model = peft_library().PeftModel.from_pretrained(model, folder)
        return model.eval(), library.AutoTokenizer.from_pretrained(folder, **trust)


def _base_of(folder: Path) -> str:
    """The folder itself, if it holds a whole model."""
    if not (config := folder / _ADAPTER_CONFIG).is_file():
        return str(folder)
    try:
        return str(json.loads(config.read_bytes())["base_model_name_or_path"])
    except (ValueError, KeyError, TypeError) as error:
        raise SetupError(f"{config} names no base model") from error
