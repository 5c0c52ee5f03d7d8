"""Causal language modelling: each token of a sequence is predicted from those before it."""

import math
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from gsbp_ray.collective.channel import Channel
from gsbp_ray.errors import SetupError
from gsbp_ray.spec.split_record import EarlierData
from gsbp_ray.spec.workload import hub_of
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.samples import Samples
from gsbp_ray.workloads.data.sources.text import open_text
from gsbp_ray.workloads.data.splits import split_source
from gsbp_ray.workloads.models.gpt_mini import MiniFamily
from gsbp_ray.workloads.models.hugging_face import HuggingFaceFamily
from gsbp_ray.workloads.models.preparation import freeze
from gsbp_ray.workloads.models.tokenizers import Tokenizer
from gsbp_ray.workloads.task import Evaluation, Task

# Of a long text, so many tokens give a steady loss, and more would only take time.
HELD_OUT_SHARE, MOST_HELD_OUT = 0.05, 2**17
_LARGEST_EXPONENT = 700  # of a float


class Family(Protocol):
    """A kind of language model."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def usual_length(self) -> int: ...

    @property
    def longest(self) -> int | None: ...

    def build(self, length: int) -> nn.Module: ...

    def logits(self, model: nn.Module, tokens: Tensor) -> Tensor: ...

    def exported_state(self, model: nn.Module) -> dict[str, Tensor]: ...

    def files(self, length: int) -> dict[str, bytes]:
        """What `from_pretrained` needs beside the weights."""


class Language(Task):
    def _open(self, earlier: EarlierData | None) -> None:
        spec, roots = self.spec, self._roots
        kind = HuggingFaceFamily if hub_of(spec.model.name) else MiniFamily
        self._family: Family = kind(spec.model, roots)
        length = spec.data.sequence_length or self._family.usual_length
        if length > (longest := self._family.longest or length):
            raise SetupError(f"data.sequence_length: {spec.model.name} takes at most {longest}")
        self.tokens_per_sample = self._length = length
        findings = Findings()
        source = open_text(spec.data, roots, findings, self._family.tokenizer, length)

        def share(sequences: int) -> float:
            return min(HELD_OUT_SHARE, MOST_HELD_OUT / (length * sequences))

        self.data = split_source(source, spec.data, findings, share, earlier)

    def build_model(self) -> nn.Module:
        model = self._family.build(self._length)
        freeze(model.train(), self.spec.model)
        return model.to(self.device)

    def describe_data(self) -> str:
        return (
            f"{len(self.data.train):,} training and {len(self.data.validation):,} validation "
            f"sequences of {self._length} tokens"
        )

    def training_batch(self, positions: Tensor) -> Tensor:
        return _stacked(self.data.train, positions)

    def validation_batch(self, positions: Tensor) -> Tensor:
        return _stacked(self.data.validation, positions)

    def outputs(self, model: nn.Module, batch: Tensor) -> Tensor:
        return self._family.logits(model, batch.to(self.device, non_blocking=True)[:, :-1])

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        batch = batch.to(self.device, non_blocking=True)
        return cross_entropy(
            self.outputs(model, batch).flatten(0, 1).float(), batch[:, 1:].flatten()
        )

    def score(self, model: nn.Module, batches: Iterable[Tensor], channel: Channel) -> Evaluation:
        totals = torch.zeros(2, dtype=torch.float64, device=channel.device)
        for batch in batches:
            totals[0] += len(batch)
            totals[1] += len(batch) * self.loss(model, batch).double()
        samples, total = channel.all_reduce(totals).tolist()
        loss = total / samples
        perplexity = math.exp(min(loss, _LARGEST_EXPONENT))
        return Evaluation(round(samples), {"eval_loss": loss, "perplexity": perplexity})

    def exported_state(self, model: nn.Module) -> dict[str, Tensor]:
        return self._family.exported_state(model)

    def model_files(self) -> dict[str, bytes]:
        return self._family.files(self._length)


def _stacked(samples: Samples, positions: Tensor) -> Tensor:
    return torch.stack([samples[position][0] for position in positions.tolist()])
