"""The parts of a spec that say what is trained: the model and the data."""

import difflib
import re
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from gsbp_ray.spec.data_roots import is_address
from gsbp_ray.spec.fields import Line, Number, Options, Section, Whole, names_own_code
from gsbp_ray.spec.tasks import HUGGING_FACE, NAMED_SETS, TASKS, TIMM, TaskName
from gsbp_ray.spec.torchvision_models import CLASSIFIERS, DETECTORS

Augmentation = Literal[
    "flip", "crop", "resized_crop", "color_jitter", "trivial_augment", "rand_augment"
]

MODEL_NAMES = tuple(n for task in TASKS.values() for n in task.models if not n.endswith(":"))
SOURCE_NAMES = tuple(name for task in TASKS.values() for name in task.sources)
_WITH_PATH = tuple(name for name in SOURCE_NAMES if name not in ("digits", *NAMED_SETS))
_IMAGES = tuple(name for name in SOURCE_NAMES if name != "text")
# The fields of `data` that only some sources have any use for.
_ONLY_FOR = {
    "boxes_refer_to": TASKS["detection"].sources,
    "label_column": ("csv",),
    "sequence_length": ("text",),
    "token_type": ("text",),
    "ignore_columns": ("text",),
    **dict.fromkeys(
        ("text_column", "messages_column", "prompt_column", "answer_column"), ("text",)
    ),
    "white_level": tuple(name for name in _WITH_PATH if name in _IMAGES),
}

_TIMM_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
# With these, timm would read or write a path of the spec's choosing.
_TIMM_PATHS = ("checkpoint_path", "cache_dir", "pretrained")
_WEIGHTS_NAME = re.compile(r"DEFAULT|(IMAGENET1K|COCO)_[A-Z0-9_]+")
_SMALL_STEMS = ("resnet", "resnext", "wide_resnet", "mobilenet_v2")


def has_small_stem(model_name: str) -> bool:
    return model_name in CLASSIFIERS and model_name.startswith(_SMALL_STEMS)


def hub_of(model_name: str) -> str | None:
    """`TIMM` or `HUGGING_FACE`. timm's own factory is a user's code like any other."""
    prefix = f"{model_name.partition(':')[0]}:"
    is_factory = ":" not in model_name or model_name == "timm:create_model"
    return prefix if prefix in (TIMM, HUGGING_FACE) and not is_factory else None


def is_own_model(model_name: str) -> bool:
    return names_own_code(model_name) and not hub_of(model_name)


def _require_known(noun: str, name: str, known: Sequence[str], listing: str) -> str:
    if name not in known and not names_own_code(name):
        close = difflib.get_close_matches(name.lower(), known)
        hint = f"did you mean {' or '.join(close)}?" if close else f"use {listing}"
        raise ValueError(f"unknown {noun} {name!r}; {hint}")
    return name


class ModelSpec(Section):
    name: Line = Field("resnet-mini", max_length=200)
    weights: Line | None = Field(None, max_length=1024)
    freeze: list[Line] = Field([], max_length=200)
    freeze_batch_norm: bool = False
    small_stem: bool | None = None
    options: Options = Field({})
    pretrained: bool | None = None
    lora_rank: Whole | None = Field(None, ge=1, le=4096)
    lora_alpha: Number | None = Field(None, gt=0, le=1e6)
    lora_targets: list[Line] | None = Field(None, min_length=1, max_length=200)
    base_dtype: Literal["fp32", "bf16", "nf4"] = "fp32"
    merge_lora: bool = False
    trust_remote_code: bool = False

    @property
    def weights_file(self) -> str | None:
        """None where `weights` is one of torchvision's names."""
        return None if _WEIGHTS_NAME.fullmatch(self.weights or "") else self.weights

    @property
    def hub_name(self) -> str:
        return self.name.partition(":")[2]

    @property
    def folder(self) -> str | None:
        """Of a Hugging Face model whose name can only be a path."""
        is_path = hub_of(self.name) == HUGGING_FACE and self.hub_name.startswith(("/", ".", "~"))
        return self.hub_name if is_path else None

    @property
    def starts_from_hub(self) -> bool:
        """A timm name asks for weights by its tag, as in resnet18.a1_in1k."""
        hub = hub_of(self.name)
        if not hub or self.weights_file or self.pretrained is False:
            return False
        return bool(self.pretrained or self.weights or hub == HUGGING_FACE or "." in self.name)

    @property
    def is_pretrained(self) -> bool:
        return self.starts_from_hub or self.weights is not None

    @property
    def exports_adapter(self) -> bool:
        """An adapter is of use only where its base can be loaded again by name."""
        has_base = self.starts_from_hub and not self.options
        return bool(self.lora_rank) and has_base and not self.merge_lora

    @field_validator("base_dtype")
    @classmethod
    def _suits_model(cls, dtype: str, info: ValidationInfo) -> str:
        if dtype != "fp32" and hub_of(info.data.get("name", HUGGING_FACE)) != HUGGING_FACE:
            raise ValueError("it is for hf: models; for the others, use training.precision")
        if dtype == "nf4" and not info.data.get("lora_rank", 1):
            raise ValueError("quantised weights cannot be trained: set model.lora_rank")
        return dtype

    @field_validator("name")
    @classmethod
    def _is_known(cls, name: str) -> str:
        hub, rest = hub_of(name), name.partition(":")[2]
        if hub and (not rest or (hub == TIMM and not _TIMM_NAME.fullmatch(rest))):
            example = "resnet18.a1_in1k" if hub == TIMM else "distilbert/distilgpt2"
            raise ValueError(f"expected a model's name after {hub}, such as {hub}{example}")
        listing = "a torchvision name, gpt-mini, timm:NAME, hf:NAME or module:factory"
        return name if hub else _require_known("model", name, MODEL_NAMES, listing)

    @field_validator("weights")
    @classmethod
    def _exists_for_model(cls, weights: str | None, info: ValidationInfo) -> str | None:
        name = info.data.get("name")
        if not (name and weights) or (hub_of(name) and weights == "DEFAULT"):
            return weights
        if hub_of(name) == HUGGING_FACE:
            raise ValueError("a Hugging Face model brings its own: name its folder, as in hf:/path")
        if _WEIGHTS_NAME.fullmatch(weights) and name not in CLASSIFIERS + DETECTORS:
            raise ValueError(f"torchvision has no weights for {name}; give a file")
        return weights

    @field_validator("options")
    @classmethod
    def _name_no_path(cls, options: Options, info: ValidationInfo) -> Options:
        refused = [key for key in options if key.startswith(_TIMM_PATHS)]
        if refused and hub_of(info.data.get("name", "")) == TIMM:
            raise ValueError(f"use model.weights or model.pretrained, and not {refused[0]}")
        return options

    @field_validator("pretrained")
    @classmethod
    def _is_from_a_hub(cls, pretrained: bool | None, info: ValidationInfo) -> bool | None:
        if pretrained is not None and not hub_of(info.data.get("name", TIMM)):
            raise ValueError("it is for timm: and hf: models; others take model.weights")
        if pretrained is not None and info.data.get("weights"):
            raise ValueError("give either this or model.weights")
        return pretrained

    @field_validator("lora_rank", "lora_alpha", "lora_targets", "merge_lora", "trust_remote_code")
    @classmethod
    def _is_for_hugging_face(cls, value: Any, info: ValidationInfo) -> Any:
        if value and hub_of(info.data.get("name", HUGGING_FACE)) != HUGGING_FACE:
            raise ValueError("it is only for hf: models")
        needs_rank = info.field_name in ("lora_alpha", "lora_targets", "merge_lora")
        if value and needs_rank and not info.data.get("lora_rank", 1):
            raise ValueError("set model.lora_rank as well")
        return value

    @field_validator("small_stem")
    @classmethod
    def _fits_model(cls, small_stem: bool | None, info: ValidationInfo) -> bool | None:
        if small_stem and "name" in info.data and not has_small_stem(info.data["name"]):
            raise ValueError("only torchvision's ResNets and mobilenet_v2 have a small stem")
        return small_stem


class DataSpec(Section):
    name: Line = Field("digits", max_length=200)
    path: Line | None = Field(None, max_length=1024)
    image_size: Whole | None = Field(None, ge=8, le=2048)
    augment: list[Augmentation] | None = Field(None, max_length=6)
    train_split: Line | None = Field(None, max_length=200)
    validation_split: Line | None = Field(None, max_length=200)
    validation_fraction: Number | None = Field(None, gt=0, le=0.5)
    unreadable: Literal["fail", "skip"] = "fail"
    options: Options = Field({})
    match_case: bool = False
    white_level: Number | None = Field(None, gt=0, le=1e12)
    boxes_refer_to: Literal["upright", "stored"] | None = None
    label_column: Line | None = Field(None, max_length=200)
    text_column: Line | None = Field(None, max_length=200)
    messages_column: Line | None = Field(None, max_length=200)
    prompt_column: Line | None = Field(None, max_length=200)
    answer_column: Line | None = Field(None, max_length=200)
    ignore_columns: list[Line] | None = Field(None, max_length=200)
    sequence_length: Whole | None = Field(None, ge=2, le=2**20)
    token_type: Literal["uint16", "uint32"] | None = None

    @property
    def address(self) -> str | None:
        """The path, where that is of text in an object store."""
        return self.path if self.name == "text" and is_address(self.path or "") else None

    @property
    def augmentations(self) -> list[Augmentation]:
        if self.augment is not None:
            return self.augment
        # A mirrored digit is another sign, and a factory may do its own augmenting.
        return (
            []
            if self.name in ("digits", "mnist", "text") or names_own_code(self.name)
            else ["flip"]
        )

    @field_validator("name")
    @classmethod
    def _is_known(cls, name: str) -> str:
        listing = f"one of {', '.join(SOURCE_NAMES)}, or module:factory"
        return _require_known("data", name, SOURCE_NAMES, listing)

    @field_validator("path")
    @classmethod
    def _fits_source(cls, path: str | None, info: ValidationInfo) -> str | None:
        name = info.data.get("name")
        if name in _WITH_PATH and path is None:
            raise ValueError(f"{name} needs the path of its files")
        if name == "digits" and path is not None:
            raise ValueError("digits is built in and takes no path; set data.name as well")
        return path

    @field_validator("train_split", "validation_split")
    @classmethod
    def _has_splits(cls, split: str | None, info: ValidationInfo) -> str | None:
        if split and info.data.get("name", "voc") not in _WITH_PATH:
            raise ValueError(f"only {', '.join(_WITH_PATH)} have splits to choose from")
        return split

    @field_validator(*_ONLY_FOR)
    @classmethod
    def _is_of_use(cls, value: Any, info: ValidationInfo) -> Any:
        sources = _ONLY_FOR[str(info.field_name)]
        if value and info.data.get("name", sources[0]) not in sources:
            raise ValueError(f"it is only for {', '.join(sources)}")
        return value

    @field_validator("answer_column")
    @classmethod
    def _is_one_layout(cls, answer: str | None, info: ValidationInfo) -> str | None:
        prompt = info.data.get("prompt_column", answer)
        if bool(answer) != bool(prompt):
            raise ValueError("give both prompt_column and answer_column, or neither")
        if sum(map(bool, (answer, *map(info.data.get, ("text_column", "messages_column"))))) > 1:
            raise ValueError("give only one of this, text_column and messages_column")
        return answer

    @field_validator("image_size", "augment")
    @classmethod
    def _is_for_images(cls, value: Any, info: ValidationInfo) -> Any:
        if value and info.data.get("name") == "text":
            raise ValueError("it is for images, and not for text")
        return value

    @field_validator("validation_fraction")
    @classmethod
    def _is_not_both(cls, fraction: float | None, info: ValidationInfo) -> float | None:
        if fraction and info.data.get("validation_split"):
            raise ValueError("give either this or validation_split")
        return fraction

    @field_validator("options")
    @classmethod
    def _are_for_a_factory(cls, options: Options, info: ValidationInfo) -> Options:
        if "path" in options:
            raise ValueError("give the path as data.path")
        if options and info.data.get("name") in SOURCE_NAMES:
            raise ValueError("only a package.module:factory takes options")
        return options


def task_of(section: ModelSpec | DataSpec) -> TaskName | None:
    """None for a user's own code, which may serve either."""
    name = (hub_of(section.name) if isinstance(section, ModelSpec) else None) or section.name
    return next((task for task, has in TASKS.items() if name in has.models + has.sources), None)


def require_fit(task: TaskName, model: ModelSpec, data: DataSpec) -> None:
    for noun, section in (("model", model), ("data", data)):
        if (own := task_of(section)) not in (None, task):
            raise ValueError(f"this is a {task} job, but the {noun} {section.name} is for {own}")
        if task == "language" and own is None:
            raise ValueError(f"a language job takes gpt-mini or hf:NAME, and text, as its {noun}")
    unfit = {"resized_crop", "trivial_augment", "rand_augment"}.intersection(data.augmentations)
    if task == "detection" and unfit:
        raise ValueError(f"detection cannot use {' or '.join(sorted(unfit))} in data.augment")
