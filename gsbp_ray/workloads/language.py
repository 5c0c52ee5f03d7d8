"""Causal language modelling: each token of a sequence is predicted from those before it."""

import math
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Protocol, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from gsbp_ray.errors import SetupError
from gsbp_ray.records.data_report import Passage
from gsbp_ray.records.split_record import EarlierData
from gsbp_ray.spec.workload import hub_of
from gsbp_ray.transport.channel import Channel
from gsbp_ray.workloads.data import upgrades
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.listing import Listing
from gsbp_ray.workloads.data.samples import Samples, Subset
from gsbp_ray.workloads.data.sources.examples import Examples
from gsbp_ray.workloads.data.sources.text import TextFiles, open_text
from gsbp_ray.workloads.data.splits import split_source
from gsbp_ray.workloads.data.streaming import open_tokens, token_files
from gsbp_ray.workloads.models.chat_template import unmarked
from gsbp_ray.workloads.models.gpt_mini import MiniFamily
from gsbp_ray.workloads.models.hugging_face import HuggingFaceFamily
from gsbp_ray.workloads.models.layers import move
from gsbp_ray.workloads.models.preparation import freeze
from gsbp_ray.workloads.models.tokenizers import Tokenizer
from gsbp_ray.workloads.task import Evaluation, Task

# Of a long text, so many tokens give a steady loss, and more would only take time.
HELD_OUT_SHARE, MOST_HELD_OUT = 0.05, 2**17
LONGEST_EXAMPLE = 1024
_PADDING = ~0  # a token that is not scored
_LARGEST_EXPONENT = 700  # of a float


class Family(Protocol):
    """A kind of language model."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def usual_length(self) -> int: ...

    @property
    def longest(self) -> int | None: ...

    def build(self, length: int) -> nn.Module:
        """On the host, and with weights that may be narrower than they are to be trained in."""

    def logits(self, model: nn.Module, tokens: Tensor) -> Tensor: ...

    def exported_state(self, model: nn.Module) -> Mapping[str, Tensor]: ...

    def files(self, length: int) -> dict[str, bytes]:
        """What `from_pretrained` needs beside the weights."""


class Language(Task):
    def _open(self, earlier: EarlierData | None) -> None:
        spec, roots = self.spec, self.roots
        self._family: Family = (
            HuggingFaceFamily(spec.model, roots, self.device)
            if hub_of(spec.model.name)
            else MiniFamily(spec.model, roots)
        )
        self._examples: Examples | None = None
        listing = Listing.of(spec.data, roots)
        if paths := token_files(listing, spec.data):
            self._set_length(self._family.usual_length)
            settings = spec.data, self._family.tokenizer.size, self._length, self._share, earlier
            self.data, self.needs_loaders = open_tokens(listing, paths, *settings), False
        else:
            self._open_text(
                TextFiles(spec.data, listing.on_this_node(), roots, Findings()), earlier
            )

    def _open_text(self, files: TextFiles, earlier: EarlierData | None) -> None:
        tokenizer, usual = self._family.tokenizer, self._family.usual_length
        if files.are_examples:
            usual = min(self._family.longest or LONGEST_EXAMPLE, LONGEST_EXAMPLE)
            self.has_fixed_shapes = False
            if tokenizer.prepare_for_chat():
                files.findings.warn("The model has no chat template, so it gets a plain one.")
        self._set_length(usual)
        splits = upgrades.text_splits(files, earlier) or files.splits()
        source = open_text(files, splits, tokenizer, self._length)
        if isinstance(examples := source.train, Examples):
            self._examples, self.tokens_per_sample = examples, float(examples.lengths.mean())
            self._scored_per_sample = float(examples.scored.mean())
        self.data = split_source(source, self.spec.data, files.findings, self._share, earlier)

    def _set_length(self, usual: int) -> None:
        self._length = length = self.spec.data.sequence_length or usual
        if length > (longest := self._family.longest or length):
            raise SetupError(
                f"data.sequence_length: {self.spec.model.name} takes at most {longest}"
            )
        self.tokens_per_sample = self._scored_per_sample = float(length)

    def _share(self, samples: int) -> float:
        """That is held out."""
        return min(HELD_OUT_SHARE, MOST_HELD_OUT / (self.tokens_per_sample * samples))

    def build_model(self) -> nn.Module:
        model = self._family.build(self._length)
        freeze(model.train(), self.spec.model)
        if not self.spec.cluster.shard:  # which moves it layer by layer
            move(model, self.device, widens=self.spec.model.base_dtype == "fp32")
        return model

    def describe_data(self) -> str:
        kind = "examples of up to" if self._examples else "sequences of"
        return (
            f"{len(self.data.train):,} training and {len(self.data.validation):,} validation "
            f"{kind} {self._length} tokens"
        )

    def count_tokens(self, samples: Samples) -> int:
        if not self._examples:
            return len(samples) * self._length
        whole, places = samples.parts if isinstance(samples, Subset) else (samples, slice(None))
        return int(cast(Examples, whole).lengths[places].sum())

    def example(self) -> list[Passage]:
        if not self._examples:
            return []
        runs = groupby(self.data.train[0][0].tolist(), lambda token: token >= 0)
        decode = self._family.tokenizer.decode
        return [Passage(text=decode([*map(unmarked, run)]), scored=scored) for scored, run in runs]

    def training_batch(self, positions: Tensor) -> Tensor:
        return _stacked(self.data.train, positions)

    def validation_batch(self, positions: Tensor) -> Tensor:
        return _stacked(self.data.validation, positions)

    def outputs(self, model: nn.Module, batch: Tensor) -> Tensor:
        tokens = batch.to(self.device, non_blocking=True)[:, :-1]
        return self._family.logits(model, unmarked(tokens))

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        total = self._total_loss(model, batch)
        # Over the usual count of tokens, so that each weighs the same on any worker and in any
        # batch. The value, which is only shown, is the mean over this batch's own.
        weighted = total / (len(batch) * self._scored_per_sample)
        return weighted + (total / max(_count_scored(batch), 1) - weighted).detach()

    def _total_loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        batch = batch.to(self.device, non_blocking=True)
        logits, targets = self.outputs(model, batch), batch[:, 1:].clamp(min=_PADDING)
        return cross_entropy(
            logits.flatten(0, 1).float(), targets.flatten(), ignore_index=_PADDING, reduction="sum"
        )

    def score(self, model: nn.Module, batches: Iterable[Tensor], channel: Channel) -> Evaluation:
        totals = torch.zeros(3, dtype=torch.float64, device=channel.device)
        for batch in batches:
            totals[0] += len(batch)
            totals[1] += _count_scored(batch)
            totals[2] += self._total_loss(model, batch).double()
        samples, tokens, total = channel.all_reduce(totals).tolist()
        loss = total / tokens
        perplexity = math.exp(min(loss, _LARGEST_EXPONENT))
        return Evaluation(round(samples), {"eval_loss": loss, "perplexity": perplexity})

    def exported_state(self, model: nn.Module) -> Mapping[str, Tensor]:
        return self._family.exported_state(model)

    def model_files(self) -> dict[str, bytes]:
        return self._family.files(self._length)


def _stacked(samples: Samples, positions: Tensor) -> Tensor:
    """Padded at the end, where a causal model needs no mask."""
    rows = [samples[position][0] for position in positions.tolist()]
    return pad_sequence(rows, batch_first=True, padding_value=_PADDING)


def _count_scored(batch: Tensor) -> int:
    return int((batch[:, 1:] >= 0).sum())
