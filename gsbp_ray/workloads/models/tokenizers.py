"""From text to token numbers."""

import json
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

END_OF_TEXT = 256
_END_NAME = "<|endoftext|>"


class Tokenizer(Protocol):
    size: int
    # What comes before and after each document.
    start: list[int]
    end: list[int]

    def encode(self, texts: list[str]) -> Sequence[Any]: ...

    def fingerprint(self) -> str:
        """Changes when the numbers would."""


class ByteTokenizer:
    def __init__(self) -> None:
        self.size, self.end = END_OF_TEXT + 1, [END_OF_TEXT]
        self.start: list[int] = []

    def encode(self, texts: list[str]) -> Sequence[Any]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def fingerprint(self) -> str:
        return "bytes"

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
        return {name: json.dumps(document).encode() for name, document in documents.items()}
