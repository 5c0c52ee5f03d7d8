"""The kinds of value that specs are made of."""

import unicodedata
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
)

from gsbp_ray.spec.methods import IMPORT_PATH, MAX_RATIO


def _refuse_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


def _refuse_control_characters(text: str) -> str:
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise ValueError("expected one line of text, without tabs or control characters")
    return text


Whole = Annotated[int, BeforeValidator(_refuse_truth_value)]
Number = Annotated[float, BeforeValidator(_refuse_truth_value)]
Line = Annotated[str, Field(min_length=1), AfterValidator(_refuse_control_characters)]
Options = Annotated[dict[Line, bool | int | float | Line | None], Field(max_length=32)]
_FixedRatio = Annotated[
    float, Field(ge=1, le=MAX_RATIO, allow_inf_nan=False), BeforeValidator(_refuse_truth_value)
]
_FIXED_RATIO: TypeAdapter[float] = TypeAdapter(_FixedRatio)


def _read_ratio(value: Any) -> Any:
    """One error at the field itself, where the union would give one for each of its sides."""
    try:
        return value if value == "auto" else _FIXED_RATIO.validate_python(value)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise ValueError(f"{cause}; a ratio is a number, or auto") from None


Ratio = Annotated[_FixedRatio | Literal["auto"], BeforeValidator(_read_ratio)]


def names_own_code(name: str | None) -> bool:
    """Whether it has the form package.module:factory."""
    return bool(name and IMPORT_PATH.fullmatch(name))


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        validate_default=True,
    )
