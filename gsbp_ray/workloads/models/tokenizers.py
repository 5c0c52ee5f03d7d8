"""From text to token numbers."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple, Protocol, TypeVar

import jinja2
import numpy as np

END_OF_TEXT = 256
_END_NAME = "<|endoftext|>"
_CHARACTERS_AT_ONCE = 2**19
# For a model that has no chat template.
PLAIN_TEMPLATE = (
    "{% if tools %}{{ 'Tools:\\n' }}{{ tools | tojson }}{{ '\\n\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}{{ ':\\n' }}"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{{ eos_token if message.role == 'assistant' and eos_token else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)

Item = TypeVar("Item")


class Chat(NamedTuple):
    """What `render` gave, and where each of its answers starts and ends."""

    text: str
    edges: list[int]


class Tokenizer(Protocol):
    size: int
    # What comes before and after each document.
    start: list[int]
    end: list[int]

    def encode(self, texts: list[str]) -> Sequence[Any]: ...

    def fingerprint(self) -> str:
        """Changes when the numbers would."""

    def prepare_for_chat(self) -> bool:
        """Returns whether it takes the plain template, for lack of its own."""

    def render(self, messages: list[dict[str, Any]], tools: Any, awaits_answer: bool) -> str: ...

    def encode_chats(self, chats: list[Chat]) -> Iterator[tuple[list[int], list[int]]]:
        """Each one's tokens, and how many of them end by each of its edges.

        So a token that lies across the start of an answer belongs to it, as in TRL.
        """

    def decode(self, tokens: list[int]) -> str: ...


def in_batches(items: Iterable[Item], text_of: Callable[[Item], str]) -> Iterator[list[Item]]:
    """A tokenizer spreads one batch over all cores."""
    batch, characters = [], 0
    for item in items:
        batch.append(item)
        if (characters := characters + len(text_of(item))) >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def shared_length(first: Any, second: Any) -> int:
    """Of the beginning of two texts, or of two lists of tokens."""
    return len(commonprefix([first, second]))  # noqa: RUF071


class ByteTokenizer:
    def __init__(self) -> None:
        self.size, self.end = END_OF_TEXT + 1, [END_OF_TEXT]
        self.start: list[int] = []
        self._template: jinja2.Template | None = None

    def encode(self, texts: list[str]) -> Sequence[Any]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def fingerprint(self) -> str:
        return "bytes"

    def prepare_for_chat(self) -> bool:
        environment = jinja2.Environment()
        # As transformers has it, which renders the exported template.
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        self._template = environment.from_string(PLAIN_TEMPLATE)
        return True

    def render(self, messages: list[dict[str, Any]], tools: Any, awaits_answer: bool) -> str:
        assert self._template
        return self._template.render(
            messages=messages, tools=tools, add_generation_prompt=awaits_answer, eos_token=_END_NAME
        )

    def encode_chats(self, chats: list[Chat]) -> Iterator[tuple[list[int], list[int]]]:
        for text, edges in chats:
            # No text in UTF-8 has the byte 255, so it can stand for the end.
            parts = [
                text[start:end].encode().replace(_END_NAME.encode(), b"\xff")
                for start, end in pairwise([0, *edges, len(text)])
            ]
            tokens = [byte + (byte == 255) for byte in b"".join(parts)]
            yield tokens, list(accumulate(map(len, parts[:-1])))

    def decode(self, tokens: list[int]) -> str:
        content = bytes(min(token, 255) for token in tokens)
        return content.replace(b"\xff", _END_NAME.encode()).decode(errors="replace")

    def files(self) -> dict[str, bytes]:
        """The same tokenizer for `AutoTokenizer`: a byte-level BPE that has no merges."""
        # That format spells the bytes which are not printable as the characters from 256 on.
        printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
        others = iter(range(256, 512))
        vocabulary = {chr(byte if byte in printable else next(others)): byte for byte in range(256)}
        level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        documents = {
            "tokenizer.json": {
                "version": "1.0",
                "added_tokens": [
                    {"id": END_OF_TEXT, "content": _END_NAME, "special": True, **flags}
                ],
                "pre_tokenizer": level,
                "decoder": level,
                "model": {
                    "type": "BPE",
                    "vocab": vocabulary | {_END_NAME: END_OF_TEXT},
                    "merges": [],
                },
            },
            "tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer", "eos_token": _END_NAME},
        }
        files = {name: json.dumps(document).encode() for name, document in documents.items()}
        return files | ({"chat_template.jinja": PLAIN_TEMPLATE.encode()} if self._template else {})
