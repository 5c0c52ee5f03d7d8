"""Turns a row of chat or instruction data, in any of the usual layouts, into messages."""

import json
from contextlib import closing
from typing import Any, NamedTuple

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data import rows
from gsbp_ray.workloads.data.rows import Row

Message = dict[str, Any]
# One column with all the messages, or that of the prompt and that of the answer.
Layout = tuple[str, ...]

_ALPACA = "instruction", "output"
_USUAL: tuple[Layout, ...] = (
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("question", "answer"),
    _ALPACA,
)
USUAL_LAYOUTS = "; ".join(" with ".join(layout) for layout in _USUAL)
_BESIDE = "system", "input", "tools"
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    "observation": "tool",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot"), "assistant"),
}


class Conversation(NamedTuple):
    messages: list[Message]
    answers: list[int]  # the messages to learn
    tools: Any = None


def layouts_of(spec: DataSpec) -> tuple[Layout, ...]:
    if spec.messages_column:
        return ((spec.messages_column,),)
    if spec.prompt_column and spec.answer_column:
        return ((spec.prompt_column, spec.answer_column),)
    return _USUAL


def names_columns(spec: DataSpec) -> bool:
    return layouts_of(spec) is not _USUAL


def columns_of(spec: DataSpec) -> set[str]:
    return {*_BESIDE, *(name for layout in layouts_of(spec) for name in layout)}


def holds_conversations(path: str, spec: DataSpec) -> bool:
    """By its first row."""
    if not rows.has_rows(path):
        return False
    with closing(rows.read_rows(path, columns_of(spec))) as all_rows:  # type: ignore[type-var]
        first = next(all_rows, None)
    return first is not None and _layout_in(first.value, spec) is not None


def read_conversation(row: Row, spec: DataSpec) -> Conversation:
    values, place = row.value, row.place
    if not (layout := _layout_in(values, spec)):
        wanted = " with ".join(layouts_of(spec)[0]) if names_columns(spec) else USUAL_LAYOUTS
        found = ", ".join(values) if isinstance(values, dict) else f"a {type(values).__name__}"
        raise SetupError(f"data.path: expected {place} to have {wanted}; found {found[:300]}")
    if len(layout) == 1:
        prompt, rest = [], _messages(_parsed(values[layout[0]], place) or [], place)
    else:
        asked, answered = (values[name] for name in layout)
        if layout == _ALPACA and (given := _text(values.get("input"), place)).strip():
            asked = f"{_text(asked, place)}\n\n{given}"
        prompt, rest = _turns(asked, "user", place), _turns(answered, "assistant", place)
    if system := _text(values.get("system"), place):
        has_one = any(message["role"] == "system" for message in prompt + rest)
        prompt = [{"role": "system", "content": system}] * (not has_one) + prompt
    messages = prompt + rest
    # An opening greeting answers nothing.
    answers = [i for i in range(max(len(prompt), 1), len(messages)) if _is_to_learn(messages[i])]
    return Conversation(messages, answers, _parsed(values.get("tools"), place) or None)


def _layout_in(values: Any, spec: DataSpec) -> Layout | None:
    """Parquet gives every row all columns, so one that is filled comes first."""
    names = values.keys() if isinstance(values, dict) else set()
    fitting = [layout for layout in layouts_of(spec) if names >= set(layout)]
    return min(fitting, key=lambda layout: values[layout[-1]] is None, default=None)


def _is_to_learn(message: Message) -> bool:
    says_something = message["content"].strip() or message.get("tool_calls")
    return bool(message["role"] == "assistant" and says_something and message.get("weight", 1))


def _turns(value: Any, role: str, place: str) -> list[Message]:
    if isinstance(value, list):
        return _messages(value, place)
    return [{"role": role, "content": _text(value, place)}]


def _messages(values: Any, place: str) -> list[Message]:
    if not isinstance(values, list) or not all(isinstance(value, dict) for value in values):
        raise SetupError(
            f"data.path: expected a list of messages in {place}, each with role and content"
        )
    return [_message(_without_nulls(value), place) for value in values]


def _message(fields: Message, place: str) -> Message:
    speaker = fields.pop("role", None) or fields.pop("from", None)
    if not (role := _ROLES.get(str(speaker).lower())):
        raise SetupError(
            f"data.path: a message in {place} has the role {str(speaker)[:50]}; "
            "expected system, user, assistant or tool"
        )
    content = fields.pop("content") if "content" in fields else fields.pop("value", None)
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise SetupError(f"data.path: a message in {place} has a part that is not text")
        content = "".join(_text(part.get("text"), place) for part in content)
    return fields | {"role": role, "content": _text(content, place)}


def _text(value: Any, place: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise SetupError(f"data.path: expected text in {place}; found a {type(value).__name__}")
    return "" if value is None else rows.clean(str(value))


def _parsed(value: Any, place: str) -> Any:
    """A table may keep a nested value as JSON text."""
    try:
        return json.loads(value or "null") if isinstance(value, str) else _without_nulls(value)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"data.path: expected a list in {place}; found text") from error


def _without_nulls(value: Any) -> Any:
    """Parquet gives each message the fields of all others."""
    if isinstance(value, dict):
        return {key: _without_nulls(part) for key, part in value.items() if part is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
