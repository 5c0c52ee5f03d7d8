"""Gives each site samples of its own, although each one's trainer believes that it is alone.

Data that several sites hold are dealt out among them. A site trains on all of its own.
"""

import os
import random
import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, compress, count, islice
from typing import Any, TypeVar

import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from gsbp_ray.exchange.hub.client.access import HubAccess
from gsbp_ray.exchange.hub.client.fingerprint import (
    fingerprint,
    first_samples,
    seeded,
    spread_samples,
)

Answer = TypeVar("Answer")


@dataclass
class Place:
    """This process as a site. Loaders are often made before the optimizer, and look it up later."""

    site: int = 0
    sites: int = 1  # that the run started with
    access: HubAccess | None = None  # once it has joined
    undealt: list["_Dealt"] = field(default_factory=list)
    _tokens: dict[int, str] = field(default_factory=dict)

    @property
    def token(self) -> str:
        """By which a hub knows this incarnation. A forked process has its own."""
        return self._tokens.setdefault(os.getpid(), secrets.token_hex(16))

    @property
    def offset(self) -> float:
        """A share of an epoch. The first sites are evenly spaced, and later ones fall between."""
        lap, within = divmod(self.site, self.sites)
        between = sum((lap >> bit & 1) / 2 ** (bit + 1) for bit in range(lap.bit_length()))
        return (within + between) / self.sites

    def note_join(self, access: HubAccess) -> None:
        self.access = access
        while self.undealt:
            self.undealt.pop(0).deal(access)

    def note_leave(self) -> None:
        """If it joins again, it does so as another incarnation."""
        self.access, self._tokens = None, {}


PLACE = Place()


def site_loader(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Make a training loader give each site of a hub's run other samples, and return it.

    Each site begins every epoch at a place of its own, and goes round from there. Of a stream that
    other sites have too, it takes every so-manyth item. Without a hub, nothing changes.

    Args:
        loader: It is changed in place. All of a site's ranks pass theirs.
    """
    if not is_site_loader(loader) and not (view := _view_of(loader)).is_sized:
        view.deal(PLACE.access) if PLACE.access else PLACE.undealt.append(view)
    return loader


def divide_epochs(loader: DataLoader[Any], access: HubAccess) -> int:
    """For a trainer: each site with these data takes a part of an epoch. Returns how many do."""
    (view := _view_of(loader)).deal(access)
    return view.parts


def step_of_run(access: HubAccess) -> int:
    """For a trainer that has yet to join. All of a site's workers call it."""
    from gsbp_ray.exchange.hub.client.visits import ask_for_step  # which needs more than torch

    return _from_first_worker(lambda: ask_for_step(access))


def skip_batches(loader: DataLoader[Any], batches: int) -> None:
    """Those that the run has had before this site came, over as many epochs as that takes."""
    if isinstance(view := _view_of(loader), _DealtOrder) and view.is_sized:
        view.to_skip = batches
        return

    def after_skipping(each: Iterator[Any]) -> Iterator[Any]:
        nonlocal batches
        batches -= sum(1 for _ in islice(each, batches))
        yield from each

    pass_batches_through(loader, after_skipping)


def pass_batches_through(loader: Any, change: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
    """Python looks for `__iter__` in the class, so the loader gets a subclass of its own."""
    kind = type(loader)
    own = type(kind.__name__, (kind,), {"__iter__": lambda self: change(kind.__iter__(self))})
    # Not by assignment, since Accelerate's loaders pose as the class of the one that they wrap.
    vars(object)["__class__"].__set__(loader, own)


def is_site_loader(loader: DataLoader[Any]) -> bool:
    return any(isinstance(part, _Dealt) for part in vars(loader).values())


def _from_first_worker(ask: Callable[[], Answer]) -> Answer:
    """Only one of a site's workers talks to its hub. All of them call this."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return ask()
    answer: list[Any] = [None if dist.get_rank() else ask()]
    dist.broadcast_object_list(answer)
    return answer[0]


def _view_of(loader: DataLoader[Any]) -> "_Dealt":
    # A loader refuses assignments to these once it is made.
    own, is_stream = vars(loader), isinstance(loader.dataset, IterableDataset)
    name = (
        "dataset" if is_stream else "sampler" if loader.batch_sampler is None else "batch_sampler"
    )
    if not isinstance(own[name], _Dealt):
        own[name] = _DealtStream(own[name]) if is_stream else _DealtOrder(own[name], loader.dataset)
        own["_iterator"] = None  # persistent workers have the earlier sampler
    return own[name]


class _Dealt:
    """One site's part of what a sampler or a stream gives."""

    is_sized = False

    def __init__(self, inner: Iterable[Any]) -> None:
        self._inner: Any = inner
        # Beyond the first `parts` places, a site has a part of a deal of its own.
        self.place, self.parts = 0, 1
        self._is_dealt = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __len__(self) -> int:
        return -(-len(self._inner) // self.parts)

    def deal(self, access: HubAccess) -> None:
        # Only here, since a script without a hub needs no more than torch.
        from gsbp_ray.exchange.hub.client.visits import ask_for_share
        from gsbp_ray.exchange.hub.protocol.messages import Holds

        def ask() -> tuple[int, int]:
            share = ask_for_share(access, Holds(PLACE.token, self._fingerprint()))
            return share.place, share.parts

        if not self._is_dealt:
            (self.place, self.parts), self._is_dealt = _from_first_worker(ask), True

    def _fingerprint(self) -> str:
        raise NotImplementedError

    def _every_so_manyth(self, items: Iterable[Any]) -> Iterator[Any]:
        lap, part = divmod(self.place, self.parts)
        if not lap:
            return islice(items, part, None, self.parts)
        draws = random.Random(lap)
        return compress(items, (draws.randrange(self.parts) == part for _ in count()))


class _DealtOrder(_Dealt):
    def __init__(self, inner: Iterable[Any], dataset: Any) -> None:
        super().__init__(inner)
        self._dataset, self._passes, self.to_skip = dataset, 0, 0
        self.is_sized = hasattr(getattr(inner, "sampler", inner), "__len__")

    def __iter__(self) -> Iterator[Any]:
        if not self.is_sized:
            yield from self._every_so_manyth(self._inner)
            return
        # An epoch that is skipped keeps a batch, since scripts expect one.
        skipped, self.to_skip = min(self.to_skip, len(self) - 1), max(self.to_skip - len(self), 0)
        yield from islice(self._own_order(), max(skipped, 0), None)

    def _own_order(self) -> Iterable[Any]:
        (lap, part), self._passes = divmod(self.place, self.parts), self._passes + 1
        if self.parts == 1:  # in case another site has these data after all
            order = iter(self._inner)
            passed_over = list(islice(order, int(PLACE.offset * len(self))))
            return chain(order, passed_over)
        with seeded(self._passes):
            whole = list(self._inner)
        if lap:
            random.Random(f"{lap} {self._passes}").shuffle(whole)
        return (whole + whole[: self.parts])[part :: self.parts][: len(self)]

    def _fingerprint(self) -> str:
        return fingerprint(spread_samples(self._dataset))


class _DealtStream(_Dealt, IterableDataset[Any]):
    def __init__(self, inner: Iterable[Any]) -> None:
        super().__init__(inner)
        self._unread: list[Any] = []  # what a look at a source has taken from it for good

    def __iter__(self) -> Iterator[Any]:
        unread, self._unread, worker = self._unread, [], get_worker_info()
        return self._every_so_manyth(chain(() if worker and worker.id else unread, self._inner))

    def _fingerprint(self) -> str:
        first, again = first_samples(self._inner), first_samples(self._inner)
        if (found := fingerprint(first)) != fingerprint(again):
            self._unread = first + again
        return found
