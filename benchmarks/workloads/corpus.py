"""Python's documentation, as bytes or as tokens, in three splits; and another kind of text."""

import json
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

BYTE_CONTEXT, TOKEN_CONTEXT, TOKENS = 48, 64, 4096
# Of every 20 pieces of 4 KB, the first is for tuning, and the second gives the figures.
_PIECE, _PIECES = 4096, 20
_HELD_OUT_SEQUENCES = 512

Corpus = tuple[Tensor, dict[str, Tensor]]  # the training text, and each other split's sequences


def read_bytes(folder: Path) -> Corpus:
    pieces = _read_pieces(folder)
    training = pieces.pop("training").flatten()
    return training, {
        split: rows.unfold(1, BYTE_CONTEXT + 1, 4 * (BYTE_CONTEXT + 1)).flatten(0, 1).long()
        for split, rows in pieces.items()
    }


def read_problems(folder: Path) -> Corpus:
    """GSM8K's bytes. The last twentieth is held out, and its sequences go to the splits in turn."""
    rows = map(json.loads, (folder / "gsm8k-train.jsonl").read_text().splitlines())
    content = "\n\n".join(f"{row['question']}\n{row['answer']}" for row in rows).encode()
    text, length = torch.frombuffer(bytearray(content), dtype=torch.uint8), BYTE_CONTEXT + 1
    training, held_out = text.tensor_split([len(text) * 19 // 20])
    sequences = held_out.unfold(0, length, length).long()
    return training, {"test": sequences[::2], "validation": sequences[1::2]}


def read_tokens(folder: Path) -> Corpus:
    """Those of a byte-level BPE of the training split. The first call writes them to `folder`."""
    path = folder / "python-docs-tokens.pt"
    with FileLock(f"{path}.lock"):
        if not path.exists():
            torch.save(_tokenize(_read_pieces(folder)), path)
    tokens = torch.load(path)
    training = tokens.pop("training")
    return training, {split: _spread_sequences(own) for split, own in tokens.items()}


def draw_sequences(
    text: Tensor, count: int, order: torch.Generator, context: int = BYTE_CONTEXT
) -> Tensor:
    starts = torch.randint(len(text) - context - 1, (count, 1), generator=order)
    return text[starts + torch.arange(context + 1)].long()


def _read_pieces(folder: Path) -> dict[str, Tensor]:
    content = bytearray((folder / "python-docs.txt").read_bytes())
    pieces = torch.frombuffer(content, dtype=torch.uint8)[: len(content) // _PIECE * _PIECE]
    pieces = pieces.view(-1, _PIECE)
    place = torch.arange(len(pieces)) % _PIECES
    chosen = {"training": place > 1, "validation": place == 0, "test": place == 1}
    return {split: pieces[rows] for split, rows in chosen.items()}


def _tokenize(pieces: dict[str, Tensor]) -> dict[str, Tensor]:
    from tokenizers import ByteLevelBPETokenizer  # comes with transformers

    texts = {
        split: [piece.numpy().tobytes().decode(errors="ignore") for piece in rows]
        for split, rows in pieces.items()
    }
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts["training"], TOKENS, show_progress=False)
    return {
        split: torch.tensor([token for part in tokenizer.encode_batch(own) for token in part.ids])
        for split, own in texts.items()
    }


def _spread_sequences(tokens: Tensor) -> Tensor:
    stride = len(tokens) // _HELD_OUT_SEQUENCES
    return tokens.unfold(0, TOKEN_CONTEXT + 1, stride)[:_HELD_OUT_SEQUENCES]
