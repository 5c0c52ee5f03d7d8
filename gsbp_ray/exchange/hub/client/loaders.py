"""Gives each site other samples, although each one's trainer believes that it is alone."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset


@dataclass
class Place:
    """Loaders are often made before the optimizer, so they look this up when they start."""

    site: int = 0
    sites: int = 1  # that the run started with

    @property
    def offset(self) -> float:
        """A share of an epoch. The first sites are evenly spaced, and later ones fall between."""
        lap, within = divmod(self.site, self.sites)
        between = sum((lap >> bit & 1) / 2 ** (bit + 1) for bit in range(lap.bit_length()))
        return (within + between) / self.sites


PLACE = Place()


def site_loader(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Make a training loader give each site of a hub's run other samples, and return it.

    Each site begins every epoch at a place of its own, and goes round from there. Of a stream, it
    takes every so-manyth item. Without a hub, the loader gives what it gave before.

    Args:
        loader: It is changed in place.
    """
    # A loader refuses assignments to these once it is made.
    own = vars(loader)
    own["_iterator"] = None  # persistent workers have the earlier sampler
    if isinstance(loader.dataset, IterableDataset):
        own["dataset"] = _wrapped(_StridedStream, loader.dataset)
    else:
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        own[name] = _wrapped(_RotatedSampler, own[name])
    return loader


def is_site_loader(loader: DataLoader[Any]) -> bool:
    return any(isinstance(part, _View) for part in vars(loader).values())


def _wrapped(kind: type["_View"], inner: Any) -> "_View":
    return inner if isinstance(inner, kind) else kind(inner)


class _View:
    def __init__(self, inner: Iterable[Any]) -> None:
        self._inner: Any = inner
        self._place = PLACE  # so that it is pickled for a loader's processes

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)


class _RotatedSampler(_View):
    def __len__(self) -> int:
        return len(self._inner)

    def __iter__(self) -> Iterator[Any]:
        order = iter(self._inner)
        length = len(self._inner) if hasattr(self._inner, "__len__") else 0
        if not length:
            yield from islice(order, self._place.site % self._place.sites, None, self._place.sites)
            return
        passed_over = list(islice(order, int(self._place.offset * length)))
        yield from order
        yield from passed_over


class _StridedStream(_View, IterableDataset[Any]):
    def __len__(self) -> int:
        return len(self._inner) // self._place.sites

    def __iter__(self) -> Iterator[Any]:
        return islice(self._inner, self._place.site % self._place.sites, None, self._place.sites)
