"""Which samples a worker trains on at each step, as a function of the seed alone."""

import math
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.training.loader_server import LoaderServer
from gsbp_ray.training.loaders import MakeBatch, Order, make_batches
from gsbp_ray.training.shuffles import Chunks, Shuffle, whole_shuffle, windowed_shuffle
from gsbp_ray.workloads.data.sources.tokens import CorpusPart


@dataclass(frozen=True)
class Sampler:
    """Every epoch is one shuffle, dealt out to the workers. A last partial step is left out.

    A step always takes `accumulation` batches for each of `workers`. The `present` workers share
    its samples evenly, and take them in parts that need no more memory than a batch.

    The first `sites` each have a part of the shuffle. Those that join later have other shuffles.
    """

    samples: int
    batch_size: int
    rank: int
    workers: int
    seed: int
    present: int | None = None
    accumulation: int = 1
    sites: int = 1  # that the run starts with
    site: int = 0
    chunks: Chunks | None = None  # of samples that stream

    @classmethod
    def of(cls, spec: JobSpec, samples: Sized, rank: int, present: int) -> "Sampler":
        training = spec.training
        workers = spec.cluster.workers if spec.cluster.is_elastic else present
        place = rank, workers, training.seed, present
        return cls(
            len(samples),
            training.batch_size,
            *place,
            training.accumulation,
            spec.sites.min if spec.sites else 1,
            chunks=Chunks(samples.counts, samples.window)
            if isinstance(samples, CorpusPart)
            else None,
        )

    def __post_init__(self) -> None:
        if not self.steps_per_epoch:
            times = f" x {self.accumulation} accumulated batches" * (self.accumulation > 1)
            times += f" at each of {self.sites} sites" * (self.sites > 1)
            raise SetupError(
                f"one step takes {self.workers} workers x {self.batch_size} samples{times}, "
                f"but the data has {self.samples} to train on: "
                "lower training.batch_size or cluster.workers"
            )

    @property
    def per_step(self) -> int:
        """The samples of all workers."""
        return self.batch_size * self.workers * self.accumulation

    @property
    def own_seed(self) -> int:
        """This site's, for dropout and augmentation."""
        return derive_seed(self.seed, self.site, self.sites) if self.site else self.seed

    @property
    def steps_per_epoch(self) -> int:
        return self.samples // self.sites // self.per_step

    @property
    def weights(self) -> list[float]:
        """Of this worker's parts of a step. They make the mean over workers one over samples."""
        total = self.per_step
        present = self.present or self.workers
        return [len(part) * present / total for part in self._own_parts(torch.arange(total))]

    def position_after(self, steps: int) -> tuple[int, int]:
        """The epoch and its samples done, which mean the same to any number of workers."""
        epoch, within = divmod(steps, self.steps_per_epoch)
        return epoch, within * self.per_step

    def steps_to(self, epoch: int, samples_done: int) -> int:
        within = samples_done // self.per_step
        return epoch * self.steps_per_epoch + min(within, self.steps_per_epoch - 1)

    def steps(self, first: int, count: int) -> Iterator[Order]:
        """One order for each of `weights` in each step."""
        total, (lap, part_of_site) = self.per_step, divmod(self.site, self.sites)
        shuffle_seed = derive_seed(self.seed, lap) if lap else self.seed
        each, rest = divmod(self.samples, self.sites)
        start_of_site = part_of_site * each + min(part_of_site, rest)
        for step in range(first, first + count):
            epoch, within = divmod(step, self.steps_per_epoch)
            if step == first or within == 0:
                order = self._shuffle(derive_seed(shuffle_seed, epoch))
            start = start_of_site + within * total
            parts = self._own_parts(order(start, start + total))
            for number, part in enumerate(parts):
                yield (
                    part.clone(),
                    derive_seed(self.own_seed, step, self.rank + number * self.workers),
                )

    def _shuffle(self, seed: int) -> Shuffle:
        return (
            windowed_shuffle(self.chunks, seed)
            if self.chunks
            else whole_shuffle(self.samples, seed)
        )

    def _own_parts(self, samples: Tensor) -> tuple[Tensor, ...]:
        share = samples.tensor_split(self.present or self.workers)[self.rank]
        # Batch norm cannot train on a single sample, so a part may have one more than a batch.
        most = len(share) // min(self.batch_size, 2)
        return share.tensor_split(min(math.ceil(len(share) / self.batch_size), most))


def derive_seed(*parts: int) -> int:
    return hash(parts) % 2**63  # Python's hash of integers is the same in every process


class Loaders(NamedTuple):
    """The processes that make batches ahead of time."""

    processes: int = 0
    server: LoaderServer | None = None  # which forks them, where the worker itself must not

    @classmethod
    def of(cls, spec: JobSpec, device: torch.device) -> "Loaders":
        on_gpu = device.type == "cuda"
        # A worker has a thread for each of its CPUs, and needs one to drive its GPU. Without a
        # GPU, loading ahead would take its time from the step.
        usual = max(torch.get_num_threads() - 1, 1) * on_gpu
        asked = spec.training.loader_processes
        processes = usual if asked is None else asked
        return cls(processes, LoaderServer(device) if processes and on_gpu else None)


def load_batches(
    make_batch: MakeBatch,
    orders: Iterable[Order],
    processes: int,
    server: LoaderServer | None = None,
) -> Iterator[Any]:
    """The same batches wherever they are made. For a server, `make_batch` is a task's method."""
    return (server.batches if server else make_batches)(make_batch, orders, processes)
