"""Reads the messages of a chat, in their common spellings, into the one that templates expect."""

import json
from collections.abc import Collection
from typing import Any

from gsbp_ray.errors import SetupError
from gsbp_ray.workloads.data import rows
from gsbp_ray.workloads.data.fields import Fields

Message = dict[str, Any]
REASONING_KEYS = "reasoning_content", "reasoning", "thinking"

_CALLS = "function_call", "tool_call"
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    "ipython": "tool",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", *_CALLS), "assistant"),
}
_TEXT_PARTS, _REASONING_PARTS = ("text", "input_text", "output_text"), ("thinking", "reasoning")


class MessageReader:
    """For one row. `notes` gathers what it has passed over."""

    def __init__(self, place: str, ignored: Collection[str]) -> None:
        self._place, self._ignored, self.notes = place, ignored, set[str]()

    def messages(self, values: Any) -> list[Message]:
        if not isinstance(values, list) or not all(isinstance(value, dict) for value in values):
            raise SetupError(
                f"data.path: expected a list of messages in {self._place}, each with role and "
                "content"
            )
        return [self._message(without_nulls(value)) for value in values]

    def turns(self, value: Any, role: str) -> list[Message]:
        """Of a column that holds either one text or a list of messages."""
        if isinstance(value, list):
            return self.messages(value)
        return [{"role": role, "content": self.text(value)}]

    def text(self, value: Any) -> str:
        if isinstance(value, list | dict | bytes):
            found = type(value).__name__
            raise SetupError(f"data.path: expected text in {self._place}; found a {found}")
        return "" if value is None else rows.clean(str(value))

    def nested(self, value: Any, expected: str = "a list") -> Any:
        """A table may keep a list or an object as JSON text."""
        try:
            return json.loads(value or "null") if isinstance(value, str) else without_nulls(value)
        except (ValueError, RecursionError) as error:
            raise SetupError(
                f"data.path: expected {expected} in {self._place}; found text that is not JSON"
            ) from error

    def _message(self, values: Message) -> Message:
        fields = Fields(values, f"a message in {self._place}", self._ignored)
        speaker = str(fields.take("role", "from")).lower()
        if not (role := _ROLES.get(speaker)):
            raise SetupError(
                f"data.path: a message in {self._place} has the role {speaker[:50]}; "
                "expected system, user, assistant or tool"
            )
        content, calls = fields.take("content", "value", "text", "parts"), None
        if speaker in _CALLS:
            content, calls = None, content
        elif role == "tool" and _is_a_result(content):
            content = json.dumps(content, ensure_ascii=False)
        said, reasoning = self._content(content)
        message: Message = {"role": role, "content": said}
        if role == "assistant":
            calls = self.nested(calls or fields.take("tool_calls", *_CALLS), "a tool call")
            calls = [calls] if isinstance(calls, dict) else calls or []
            reasoning += self.text(fields.take(*REASONING_KEYS))
            optional = {"tool_calls": self._calls(calls), "reasoning_content": reasoning}
            message |= {key: value for key, value in optional.items() if value}
        for key in "weight", "name", "tool_call_id":
            if (value := fields.take(key)) is not None:
                message[key] = value
        if message.get("weight", 1) not in (0, 1):
            raise SetupError(
                f"data.path: a message in {self._place} has a weight other than 0 or 1"
            )
        self.notes.update(fields.unread("key", lambda _, value: value in (said, reasoning)))
        return message

    def _content(self, content: Any) -> tuple[str, str]:
        """What is said, and the reasoning."""
        if not isinstance(content, list):
            return self.text(content), ""
        said, reasoning = [], []
        for part in content:
            fields = Fields(part if isinstance(part, dict) else {"text": part}, self._place, ())
            kind = fields.take("type") or "text"
            if kind not in _TEXT_PARTS + _REASONING_PARTS:
                raise SetupError(
                    f"data.path: a message in {self._place} has a part that is not text"
                )
            text = self.text(fields.take("text", "value", "content", kind))
            if kind in _TEXT_PARTS:
                said.append(text)
            elif not {*REASONING_KEYS} & {*self._ignored}:
                reasoning.append(text)
            ignored = self._ignored
            self.notes.update(fields.unread("key", lambda name, _: name in ignored))  # noqa: B023
        return "".join(said), "".join(reasoning)

    def _calls(self, values: Any) -> list[Message]:
        calls = []
        for given in values if isinstance(values, list) else [None]:
            value = given if isinstance(given, dict) else {}
            function = value.get("function", value)
            name = function.get("name") if isinstance(function, dict) else None
            if not (function and name and isinstance(name, str)):
                raise SetupError(f"data.path: a tool call in {self._place} has no name")
            fields = Fields(function, f"a tool call in {self._place}", self._ignored)
            fields.take("name")
            spelled = fields.take("arguments", "parameters", "args", "input")
            arguments = self.nested(spelled, "a tool's arguments") or {}
            if not isinstance(arguments, dict):
                raise SetupError(f"data.path: a tool's arguments in {self._place} are no object")
            fields.unread("key", lambda *_: False)
            call = {"type": "function", "function": {"name": name, "arguments": arguments}}
            calls.append(call | ({"id": value["id"]} if "id" in value else {}))
        return calls


def _is_a_result(content: Any) -> bool:
    """Whether a tool's content is data, and not text or parts of it."""
    if isinstance(content, list):
        return not all(
            isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in content
        )
    return isinstance(content, dict)


def without_nulls(value: Any) -> Any:
    """Parquet gives each message the fields of all others."""
    if isinstance(value, dict):
        return {key: without_nulls(part) for key, part in value.items() if part is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
