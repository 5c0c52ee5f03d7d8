"""Gives each sample of a new run its side, so that nothing that is scored is trained on."""

import numpy as np
import torch

from gsbp_ray.errors import SetupError
from gsbp_ray.records.split_record import TRAINING, UNUSED, VALIDATION
from gsbp_ray.workloads.data.contents import Contents
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.samples import Labels, Samples, Source, names_of

SPLIT_SEED = 0  # not the job's seed: runs that are compared must be scored on the same images
_ALL_COPIES = "Every validation sample is trained on as well, or has a copy that is"


def choose_sides(source: Source, share: float, findings: Findings) -> np.ndarray:
    """Of the training samples, and then of any validation samples. Else `share` is held out."""
    train, given = source.train, source.validation
    if given is not None and not (seen := _trained_on(given, source)).all():
        reason = "the validation sample's content is trained on"
        findings.leave_out_parts(reason, names_of(given, seen), int(seen.sum()))
        return np.concatenate([np.full(len(train), TRAINING), np.where(seen, UNUSED, VALIDATION)])

    sides = _hold_out(train, share, train.contents())
    if {TRAINING, VALIDATION} <= set(np.unique(sides)):
        reason, unused = "it is a copy of what is held out for validation", sides == UNUSED
        findings.leave_out_parts(reason, names_of(train, unused), int(unused.sum()))
        if given is not None:
            findings.warn(f"{_ALL_COPIES}, so a share of the training split is held out instead.")
        return np.concatenate([sides, np.full(len(given or ()), UNUSED)])

    findings.warn(f"{_ALL_COPIES}, and nothing else could be held out: the score means nothing.")
    if given is not None:
        return np.repeat([TRAINING, VALIDATION], [len(train), len(given)])
    if VALIDATION in (sides := _hold_out(train, share, None)):
        return sides
    if len(train) == 1:
        raise SetupError("data: there is one sample, which cannot serve to train and to validate")
    raise SetupError("data: no class has a second sample, to validate on")


def shuffled(count: int) -> np.ndarray:
    return torch.randperm(count, generator=torch.Generator().manual_seed(SPLIT_SEED)).numpy()


def last_of_each_class(labels: Labels, order: np.ndarray, count: int) -> np.ndarray:
    """Of the `count` samples, those in `order` that a class needs to be trained at all."""
    places, last = np.full(count, -1), np.full(labels.classes.max(initial=0) + 1, -1)
    places[order] = np.arange(len(order))
    np.maximum.at(last, labels.classes, places[labels.samples])
    return order[last[last >= 0]]


def _trained_on(validation: Samples, source: Source) -> np.ndarray:
    if not ((own := validation.contents()) and (trained := source.train.contents())):
        return np.zeros(len(validation), bool)
    copies = own.marked(np.isin(own.digests, trained.digests), len(validation))
    return copies if source.excerpts is None else copies | source.excerpts


def _hold_out(samples: Samples, share: float, contents: Contents | None) -> np.ndarray:
    size, labels = len(samples), samples.labels()
    order, sides = shuffled(size), np.full(size, TRAINING)
    if contents:
        order = order[~contents.marked(contents.is_copy, size)[order]]
    count = max(round(share * len(order)), 1)
    if labels:
        held = _stratified(labels, order, count, size)
    else:
        if contents:  # holding out a part of a document costs all of its copies
            repeats = np.isin(contents.digests, contents.digests[contents.is_copy])
            order = order[np.argsort(contents.marked(repeats, size)[order], stable=True)]
        held = order[:-1][:count]
    sides[held] = VALIDATION
    if contents:
        is_held = np.isin(contents.digests, contents.digests[sides[contents.samples] == VALIDATION])
        sides[contents.marked(contents.is_copy & is_held, size)] = UNUSED
    return sides


def _stratified(labels: Labels, order: np.ndarray, count: int, size: int) -> np.ndarray:
    """The same share of each class, and at least one of each that has a second sample.

    scikit-learn's splitters refuse a class of one, and leave small classes unscored.
    """
    # An image with objects of several classes goes with the rarest of them, and 0 is for none.
    rarity = np.argsort(np.argsort(-np.bincount(labels.classes), stable=True)) + 1
    strata = np.zeros(size, int)
    np.maximum.at(strata, labels.samples, rarity[labels.classes])
    totals = np.bincount(strata[order])
    spare = order[~np.isin(order, last_of_each_class(labels, order, size))]
    spare = spare[np.argsort(strata[spare], stable=True)]
    own = strata[spare]
    ranks = np.arange(len(spare)) - np.searchsorted(own, own)
    is_first = (ranks == 0) & (own > 0)
    turns = np.where(is_first, 0, (ranks + 0.5) / totals[own])
    return spare[np.argsort(turns, stable=True)[: max(count, is_first.sum())]]
