"""Turns a row of chat or instruction data, in any of the usual layouts, into messages."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data import rows
from gsbp_ray.workloads.data.fields import Fields, is_passed_over
from gsbp_ray.workloads.data.messages import Message, MessageReader, without_nulls
from gsbp_ray.workloads.data.rows import Row

# One column with all the messages, or that of the prompt and that of the answer.
Layout = tuple[str, ...]

_CHATS = "messages", "conversations", "conversation"
_PROMPTS = "prompt", "question", "instruction", "query", "input"
_ANSWERS = "completion", "answer", "output", "response", "chosen"
_USUAL: tuple[Layout, ...] = (*zip(_CHATS), *product(_PROMPTS, _ANSWERS), ("chosen",))
USUAL_LAYOUTS = "messages; conversations; prompt with completion; instruction with output"
REJECTED = "the example is labelled as a bad answer"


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


def holds_conversations(path: str, spec: DataSpec) -> bool:
    """By its first row."""
    return rows.has_rows(path) and layout_in(rows.first_row(path), spec) is not None


def rows_of(path: str, spec: DataSpec) -> Iterator[Row]:
    named = {name.lower() for layout in layouts_of(spec) for name in layout}
    ignored = spec.ignore_columns or ()
    return rows.read_rows(path, lambda n: n.lower() in named or not is_passed_over(n, ignored))


def read_conversation(row: Row, spec: DataSpec) -> tuple[Conversation | None, set[str]]:
    """With notes on what it passes over. There is none where the row is of a rejected answer."""
    values, place, ignored = row.value, row.place, spec.ignore_columns or ()
    if not (layout := layout_in(values, spec)):
        wanted = " with ".join(layouts_of(spec)[0]) if names_columns(spec) else USUAL_LAYOUTS
        found = ", ".join(values) if isinstance(values, dict) else f"a {type(values).__name__}"
        raise SetupError(f"data.path: expected {place} to have {wanted}; found {found[:300]}")
    if layout[-1].lower() == "rejected":
        raise SetupError("data: the column rejected holds the answers that must not be learned")
    fields, reader = Fields(values, place, ignored), MessageReader(place, ignored)
    label = str(fields.peek("label")).strip().lower()
    if label == "false" and layout[-1].lower() != "label":
        return None, set()
    if len(layout) == 1:
        prompt, rest = list[Message](), reader.messages(reader.nested(fields.take(layout[0])) or [])
    else:
        prompt, rest = _prompt_and_answer(fields, layout, reader)
    prompt = _history(fields.take("history"), reader) + prompt
    if not any(message["role"] == "system" for message in prompt + rest):
        system = reader.text(fields.take("system", "system_prompt", "system_message"))
        prompt = [{"role": "system", "content": system}] * bool(system) + prompt
    messages, tools = prompt + rest, reader.nested(fields.take("tools", "functions"))

    def adds_nothing(name: str, value: Any) -> bool:
        if name in ("text", "rejected") or (name, label) == ("label", "true"):
            return name != "rejected" or _is_chosen(layout, values)
        if isinstance(value, str):
            return any(_is_part_of(value, message) for message in messages)
        return name == "chosen" and without_nulls(value) == without_nulls(values.get(layout[-1]))

    notes = {*fields.unread("column", adds_nothing), *reader.notes}
    # An opening greeting answers nothing.
    answers = [i for i in range(max(len(prompt), 1), len(messages)) if _is_to_learn(messages[i])]
    return Conversation(messages, answers, _as_functions(tools, place)), notes


def layout_in(values: Any, spec: DataSpec) -> Layout | None:
    """Parquet gives every row all columns, so one that is filled comes first."""
    if not isinstance(values, dict):
        return None
    ignored = {name.lower() for name in spec.ignore_columns or ()}
    known = {name.strip().lower(): v for name, v in values.items() if name.lower() not in ignored}
    fitting = [each for each in layouts_of(spec) if all(name.lower() in known for name in each)]

    def gaps(layout: Layout) -> list[bool]:
        return [known[layout[place].lower()] in (None, "") for place in (-1, 0)]

    return min(fitting, key=gaps, default=None)


def _prompt_and_answer(
    fields: Fields, layout: Layout, reader: MessageReader
) -> tuple[list[Message], list[Message]]:
    asked, answered = map(fields.take, layout)
    if not isinstance(asked, list):
        parts = map(reader.text, (asked, fields.take("input"), fields.take("context")))
        asked = "\n\n".join(part for part in parts if part.strip())
    prompt, rest = reader.turns(asked, "user"), reader.turns(answered, "assistant")
    # Preference data often repeat the prompt in the answer's column.
    return prompt, rest[len(prompt) :] if rest[: len(prompt)] == prompt else rest


def _history(value: Any, reader: MessageReader) -> list[Message]:
    """Messages, or pairs of a question and its answer."""
    turns = reader.nested(value) or []
    if isinstance(turns, list) and all(isinstance(t, list) and len(t) == 2 for t in turns):
        roles = "user", "assistant"
        turns = [
            {"role": r, "content": text} for t in turns for r, text in zip(roles, t, strict=True)
        ]
    return reader.messages(turns)


def _as_functions(tools: Any, place: str) -> list[Any] | None:
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise SetupError(f"data.path: expected the tools in {place} to be a list of objects")
    return [t if "function" in t else {"type": "function", "function": t} for t in tools]


def _is_chosen(layout: Layout, values: dict[str, Any]) -> bool:
    """Whether what is learned is known to be the preferred answer."""
    lowered = {name.lower(): value for name, value in values.items()}
    return "chosen" in lowered and lowered["chosen"] == lowered[layout[-1].lower()]


def _is_part_of(text: str, message: Message) -> bool:
    """A short one, such as a label, may be so by chance."""
    text, content = rows.clean(text).strip(), message["content"].strip()
    return not text or text == content or (len(text) > 20 and text in content)


def _is_to_learn(message: Message) -> bool:
    says_something = message["content"].strip() or message.get("tool_calls")
    return bool(message["role"] == "assistant" and says_something and message.get("weight", 1))
