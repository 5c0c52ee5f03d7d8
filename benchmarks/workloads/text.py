"""Two transformers on Python's documentation."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn

from benchmarks.transformer import Transformer
from benchmarks.workloads import corpus
from benchmarks.workloads.base import ScoredWorkload, Split, mean_over_ranks, own_part


def adamw(parameters: Iterable[Tensor], lr: float, momentum: float = 0.9) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr, (momentum, 0.98), weight_decay=0.1, fused=True)


def small_transformer() -> Transformer:
    return Transformer(layers=2, width=64, heads=4, context=corpus.BYTE_CONTEXT)


class Text(ScoredWorkload):
    """0.1 M parameters, on bytes."""

    steps, rate, momentum, score, batch_size = 800, 0.00849, 0.8, "loss", 32
    context, read = corpus.BYTE_CONTEXT, staticmethod(corpus.read_bytes)

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._text, self._held_out = self.read(folder)

    def model(self) -> Transformer:
        return small_transformer()

    def optimizer(self, model: nn.Module, lr: float, momentum: float) -> torch.optim.Optimizer:
        return adamw(model.parameters(), lr, momentum)

    def batches(self, seed: int) -> Iterator[Tensor]:
        order = torch.Generator().manual_seed(seed)
        while True:
            yield own_part(corpus.draw_sequences(self._text, self.batch_size, order, self.context))

    def backward(self, model: nn.Module, batch: Tensor) -> None:
        with self.autocast():
            loss = model(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)

    def evaluate(self, model: nn.Module, split: Split) -> dict[str, float]:
        sequences = self._held_out[split]
        with self.autocast():
            losses = [model(part) * len(part) for part in own_part(sequences).split(64)]
        return {"loss": mean_over_ranks(torch.stack(losses).sum(), len(sequences))}


class LargeText(Text):
    """5.25 M parameters, on byte-pair tokens."""

    steps, rate, batch_size, replicas, may_use_bf16 = 300, 0.002, 16, 4, True
    context, read = corpus.TOKEN_CONTEXT, staticmethod(corpus.read_tokens)

    def model(self) -> Transformer:
        return Transformer(4, 256, 4, self.context, corpus.TOKENS)


class MixedText(Text):
    """For one process, which reads some `texts` in turn and scores a model on all `corpora`."""

    momentum = 0.9

    def __init__(
        self, corpora: Sequence[corpus.Corpus], texts: Sequence[Tensor], batch_size: int
    ) -> None:
        self._corpora, self._texts, self.batch_size, self.bf16 = corpora, texts, batch_size, False

    def batches(self, seed: int) -> Iterator[Tensor]:
        order, turns = torch.Generator().manual_seed(seed), cycle(self._texts)
        while True:
            counts = Counter(islice(turns, self.batch_size)).items()
            yield torch.cat([corpus.draw_sequences(text, n, order) for text, n in counts])

    @torch.no_grad()
    def evaluate(self, model: nn.Module, split: Split, most: int | None = None) -> dict[str, float]:
        def loss_of(sequences: Tensor) -> float:
            return sum(float(model(p)) * len(p) for p in sequences.split(64)) / len(sequences)

        return {"loss": fmean(loss_of(held_out[split][:most]) for _, held_out in self._corpora)}
