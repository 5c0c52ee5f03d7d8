"""The part of a spec that names a user's own training script."""

import dataclasses
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from gsbp_ray.spec.fields import Line, Number, Section
from gsbp_ray.spec.tasks import TASKS, TaskFacts


def _whole_as_text(value: Any) -> Any:
    """Other numbers have several spellings, and a script may mind which."""
    return str(value) if type(value) is int else value


def _require_passable(text: str) -> str:
    if "\0" in text or text != text.encode(errors="replace").decode():
        raise ValueError("it cannot hold a zero byte, or half of a character")
    return text


Argument = Annotated[str, BeforeValidator(_whole_as_text), AfterValidator(_require_passable)]
HIDDEN = "(hidden)"  # in place of a variable's value, wherever a spec is shown
_SET_BY_THE_JOB = re.compile(
    r"(GSBP|MASTER|TORCHELASTIC)_.*|((LOCAL|GROUP|NODE|ROLE)_)?(RANK|WORLD_SIZE)|PYTHONPATH|"
    r"CUDA_VISIBLE_DEVICES"
)


class ScriptSpec(Section):
    path: Line = Field(max_length=1024)
    args: list[Argument] = Field([], max_length=1000)
    env: dict[Line, Argument] = Field({}, max_length=100)
    requirements: Line | None = Field(None, max_length=1024)
    score: Line | None = Field(None, max_length=100)
    goal: Literal["minimize", "maximize"] | None = None
    tolerance: Number | None = Field(None, gt=0, le=1e12)
    overrule_compression: bool = False

    @field_validator("env")
    @classmethod
    def _can_be_set(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if not (name.isascii() and name.isidentifier()):
                raise ValueError(f"{name[:100]!r} is no name for a variable")
            if _SET_BY_THE_JOB.fullmatch(name):
                raise ValueError(f"the job sets {name} itself")
            if value == HIDDEN:
                raise ValueError(f"the service never shows the value of {name}: give it again")
        return env

    @field_validator("goal")
    @classmethod
    def _goes_with_score(cls, goal: str | None, info: ValidationInfo) -> str | None:
        if bool(goal) != bool(info.data.get("score", goal)):
            raise ValueError("give both the score's name and its goal, minimize or maximize")
        return goal

    @property
    def facts(self) -> TaskFacts:
        usual = TASKS["script"]
        kind = dataclasses.replace(
            usual.scores[0], title=self.score or "score", higher_is_better=self.goal != "minimize"
        )
        tolerance = self.tolerance or usual.tolerance
        return dataclasses.replace(
            usual, scores=(kind,), tolerance=tolerance, is_tolerance_relative=not self.tolerance
        )
