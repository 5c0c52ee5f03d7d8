"""The text as the tokens of a byte-level BPE, which is trained on its training part alone."""

from pathlib import Path

import torch
from torch import Tensor

VOCABULARY, CONTEXT = 4096, 64
_HELD_OUT_SEQUENCES = 512


def read_tokens(folder: str, pieces: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    """The training tokens, and the held-out sequences. The first call writes them to `folder`."""
    path = Path(folder, "python-docs-tokens.pt")
    if not path.exists():
        torch.save(_tokenize(pieces), path)
    tokens = torch.load(path)
    training = tokens.pop("training")
    return training, {split: _spread_sequences(own) for split, own in tokens.items()}


def _tokenize(pieces: dict[str, Tensor]) -> dict[str, Tensor]:
    from tokenizers import ByteLevelBPETokenizer  # comes with transformers

    texts = {
        split: [piece.numpy().tobytes().decode(errors="ignore") for piece in rows]
        for split, rows in pieces.items()
    }
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts["training"], VOCABULARY, show_progress=False)
    return {
        split: torch.tensor([token for part in tokenizer.encode_batch(own) for token in part.ids])
        for split, own in texts.items()
    }


def _spread_sequences(tokens: Tensor) -> Tensor:
    return tokens.unfold(0, CONTEXT + 1, len(tokens) // _HELD_OUT_SEQUENCES)[:_HELD_OUT_SEQUENCES]
