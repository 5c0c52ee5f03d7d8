"""A conversation's tokens by a chat template, and which of them are its answers.

A template is any program. So each text gets a numbered mark, which shows whether and where it comes
out. An answer's edges are found from the marks, by rendering only the few messages before it.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError

from gsbp_ray.workloads.data.conversations import Conversation
from gsbp_ray.workloads.data.messages import REASONING_KEYS, Message
from gsbp_ray.workloads.models.tokenizers import Chat, Tokenizer, shared_length

_MARK = "q7zj{}jz7q"
_MARKS = re.compile(_MARK.format(r"(\d+)"))
# Not inside a tag or a switch such as /no_think, which templates look for.
_PLACE_FOR_MARK = re.compile(r"(?<![^\s>])\w|(?<=\")\w")
_REASONING, _THOUGHT_ENDS = "the reasoning", "</think>"
EARLIER_REASONING = "the chat template leaves out the reasoning of earlier turns"


class UnfitTemplateError(ValueError):
    """The template gives a text that is not right for this conversation."""

    def __init__(self, text: str, came_to: int = 0) -> None:
        """Of several spellings, the one that `came_to` the latest message tells the cause."""
        super().__init__(text)
        self.came_to = came_to


class _Piece(NamedTuple):
    message: int
    kind: str


def render_conversation(conversation: Conversation, tokenizer: Tokenizer) -> tuple[Chat, set[str]]:
    """With notes on what is left out."""
    errors: list[Exception] = []
    for messages in _spellings(conversation.messages):
        try:
            rendering = _Rendering(messages, conversation.tools, tokenizer)
            spans = list(map(rendering.span_of, conversation.answers))
            break
        except Exception as error:  # a template may raise anything
            errors.append(error)
    else:
        raise max(errors, key=_clarity)
    return Chat(rendering.text, [edge for span in spans for edge in span]), rendering.notes


def tokenize_chats(chats: list[Chat], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """A token `t` that is not scored is stored as `~t`."""
    for tokens, edges in tokenizer.encode_chats(chats):
        marked = ~np.array(tokens, np.int32)
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            marked[max(start, 1) : end] = tokens[max(start, 1) : end]
        yield marked


def _clarity(error: Exception) -> int:
    """Our own account tells the cause best, and then a template's own refusal."""
    if isinstance(error, UnfitTemplateError):
        return 2 + error.came_to
    return type(error) is TemplateError


def unmarked(tokens: Any) -> Any:
    """Of an array or a tensor."""
    return tokens ^ (tokens >> 31)


class _Rendering:
    """Raises `UnfitTemplateError` where a part of the conversation does not come out."""

    def __init__(self, messages: list[Message], tools: Any, tokenizer: Tokenizer) -> None:
        self._tools, self._tokenizer, self._pieces = tools, tokenizer, list[_Piece]()
        self._messages = [self._marked(number, each) for number, each in enumerate(messages)]
        self.text, self.notes = self._render(messages), set[str]()
        self._whole = self._render(self._messages)
        if _MARKS.sub("", self._whole) != self.text:
            raise UnfitTemplateError("it rewrites the texts, so the answers cannot be found")
        self._marks = list(_MARKS.finditer(self._whole))
        self._starts = [mark.start() for mark in self._marks]
        self._marks_lengths = [0, *accumulate(len(mark[0]) for mark in self._marks)]
        self._place = {int(mark[1]): mark.start() for mark in reversed(self._marks)}
        self._shown: list[list[int]] = [[] for _ in messages]  # each one's pieces that came out
        self._require_all_pieces()
        for tool in tools or ():
            if (name := str(tool["function"].get("name", ""))) not in self._whole:
                raise UnfitTemplateError(
                    f"it drops the description of the tool {name[:50]}. To train without those, "
                    "list tools in data.ignore_columns"
                )

    def span_of(self, answer: int) -> tuple[int, int]:
        """In `text`: from where the model would take over, to the end of its turn."""
        before = self._context_of(answer)
        start = self._agrees_until(before, awaits_answer=True)
        end = len(self._whole)
        if answer < len(self._messages) - 1:
            end = self._agrees_until([*before, answer], awaits_answer=False)
        inside = self._marks[bisect_left(self._starts, start) : bisect_left(self._starts, end)]
        if {int(mark[1]) for mark in inside} != set(self._shown[answer]):
            raise UnfitTemplateError(f"it mixes message {answer + 1} with the text of another")
        start, end = (
            at - self._marks_lengths[bisect_left(self._starts, at)] for at in (start, end)
        )
        for call in self._messages[answer].get("tool_calls", ()):
            _require_arguments(call["function"]["arguments"], self.text[start:end], answer)
        return start, end

    def _render(self, messages: list[Message], awaits_answer: bool = False) -> str:
        return self._tokenizer.render(messages, self._tools, awaits_answer)

    def _marked(self, number: int, message: Message) -> Message:
        def mark(text: str, kind: str) -> str:
            if not (found := _PLACE_FOR_MARK.search(text) or re.search(r"(?=\S)", text)):
                return text
            self._pieces.append(_Piece(number, kind))
            return text[: found.end()] + _MARK.format(len(self._pieces) - 1) + text[found.end() :]

        role, marked, content = message["role"], dict(message), message["content"]
        if reasoning := message.get(REASONING_KEYS[0]):
            marked |= dict.fromkeys(REASONING_KEYS, mark(reasoning, _REASONING))
        thought, said = "", content if isinstance(content, str) else content[0]["text"]
        if role == "assistant" and _THOUGHT_ENDS in said:
            thought, _, said = said.rpartition(_THOUGHT_ENDS)
            is_empty = not thought.replace("<think>", "").strip()
            thought = (thought if is_empty else mark(thought, _REASONING)) + _THOUGHT_ENDS
        said = thought + mark(said, "a tool's result" if role == "tool" else f"the {role}'s text")
        marked["content"] = said if isinstance(content, str) else [{"type": "text", "text": said}]
        if calls := message.get("tool_calls"):
            names = (mark(call["function"]["name"], "a tool call") for call in calls)
            marked["tool_calls"] = [
                call | {"function": call["function"] | {"name": name}}
                for call, name in zip(calls, names, strict=True)
            ]
        return marked

    def _require_all_pieces(self) -> None:
        last_answer = max(i for i, each in enumerate(self._messages) if each["role"] == "assistant")
        for index, (message, kind) in enumerate(self._pieces):
            if index in self._place:
                self._shown[message].append(index)
            elif kind == _REASONING and message < last_answer:
                self.notes.add(EARLIER_REASONING)
            else:
                advice = ". To train without it, list its key in data.ignore_columns"
                text = f"it drops {kind} in message {message + 1}{advice * (kind == _REASONING)}"
                raise UnfitTemplateError(text, message)

    def _context_of(self, answer: int) -> list[int]:
        """The system text, the latest question, and all since the latest answer to that."""

        def latest(role: str, since: int = 0) -> int | None:
            earlier = range(answer - 1, since - 1, -1)
            return next(
                (i for i in earlier if messages[i]["role"] == role and self._shown[i]), None
            )

        messages = self._messages
        asked = latest("user") or 0
        opening = [0] * (asked > 0 and messages[0]["role"] in ("system", "developer"))
        return [*opening, asked, *range(latest("assistant", asked + 1) or asked + 1, answer)]

    def _agrees_until(self, numbers: list[int], awaits_answer: bool) -> int:
        """Where the whole parts from what these messages give, going on from their last mark."""
        part = self._render([self._messages[number] for number in numbers], awaits_answer)
        shown = [piece for number in numbers for piece in self._shown[number]]
        there = {piece: part.find(_MARK.format(piece)) for piece in shown}
        last = max(
            (piece for piece in shown if there[piece] >= 0),
            key=self._place.__getitem__,
            default=None,
        )
        here, rest = (0, part) if last is None else (self._place[last], part[there[last] :])
        return here + shared_length(self._whole[here : here + len(rest)], rest)


def _require_arguments(arguments: Any, answer: str, number: int) -> None:
    values = json.loads(arguments) if isinstance(arguments, str) else arguments
    if any(key.isidentifier() and key.isascii() and key not in answer for key in values):
        raise UnfitTemplateError(f"it drops a tool's arguments in message {number + 1}")
    if values and (
        repr(values) in answer or (json.dumps(arguments) in answer and values != arguments)
    ):
        raise UnfitTemplateError(f"it writes the arguments in message {number + 1} as no JSON")


def _spellings(messages: list[Message]) -> Iterator[list[Message]]:
    """Templates differ in what they expect of reasoning, tool calls and content."""
    messages = [
        each | dict.fromkeys(REASONING_KEYS, each[REASONING_KEYS[0]])
        if REASONING_KEYS[0] in each
        else each
        for each in messages
    ]
    kinds = [messages]
    if any("tool_calls" in each for each in messages):
        kinds += [_with_ids(messages, as_text) for as_text in (False, True)]
    yield from kinds
    for kind in kinds:
        yield [each | {"content": [{"type": "text", "text": each["content"]}]} for each in kind]


def _with_ids(messages: list[Message], has_arguments_as_text: bool) -> list[Message]:
    """Each result then names the call that it answers. Mistral's ids have nine characters."""
    spelled, unanswered, count = [], list[Message](), 0
    for message in map(dict, messages):
        if calls := message.get("tool_calls"):
            unanswered = []
            for count, call in enumerate(calls, count + 1):  # noqa: B020
                function = dict(call["function"])
                if has_arguments_as_text:
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
                unanswered.append({"id": f"call{count:05}"} | call | {"function": function})
            message["tool_calls"] = list(unanswered)
        elif message["role"] == "tool" and unanswered:
            call = unanswered.pop(0)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        spelled.append(message)
    return spelled
