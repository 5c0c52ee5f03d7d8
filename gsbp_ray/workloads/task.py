"""What the training loop needs of a kind of job."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gsbp_ray.records.data_report import Passage
from gsbp_ray.records.split_record import EarlierData
from gsbp_ray.spec.data_roots import DataRoots
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.transport.channel import Channel
from gsbp_ray.workloads.data.samples import Samples
from gsbp_ray.workloads.data.splits import DataSet

MODEL_FORMAT = 1


class Evaluation(NamedTuple):
    samples: int
    scores: dict[str, float]  # of those that the task's row in `spec/tasks.py` declares


class Task(ABC):
    """Making one finds the data. A batch is whatever it likes, on the CPU, from any process."""

    data: DataSet
    tokens_per_sample: float = 0
    # Whether all batches have one shape, so that it pays to search for the fastest kernels.
    has_fixed_shapes = True
    needs_loaders = True  # or else each would only read the same chunks again

    def __init__(
        self,
        spec: JobSpec,
        device: torch.device,
        roots: DataRoots = None,
        earlier: EarlierData | None = None,
    ) -> None:
        self.spec, self.device, self.roots = spec, device, roots
        self._open(earlier)

    @abstractmethod
    def _open(self, earlier: EarlierData | None) -> None:
        """Find the data. `earlier` is what a resumed run knows of them."""

    def prepare(self) -> None:  # noqa: B027
        """The slow work that batches need, and that a look at the data can do without."""

    @abstractmethod
    def build_model(self) -> nn.Module: ...

    @abstractmethod
    def describe_data(self) -> str: ...

    def count_tokens(self, samples: Samples) -> int | None:
        return None

    def example(self) -> list[Passage]:
        """One training sample as the model reads it, where only a part of that is scored."""
        return []

    @abstractmethod
    def training_batch(self, positions: Tensor) -> Any:
        """Augmented with torch's global generator, which the caller has seeded."""

    @abstractmethod
    def validation_batch(self, positions: Tensor) -> Any: ...

    @abstractmethod
    def outputs(self, model: nn.Module, batch: Any) -> Any: ...

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Tensor: ...

    @abstractmethod
    def score(self, model: nn.Module, batches: Iterable[Any], channel: Channel) -> Evaluation:
        """Of all workers' batches together. All workers call it, and get the same."""

    def exported_state(self, model: nn.Module) -> Mapping[str, Tensor]:
        """Its tensors may be shards."""
        return model.state_dict()

    def model_metadata(self) -> dict[str, str]:
        """What it takes to use the exported weights."""
        about = {"format": "pt", "gsbp_format": str(MODEL_FORMAT), "task": str(self.spec.task)}
        return about | {"model": self.spec.model.name}

    def model_files(self) -> dict[str, bytes]:
        """What is exported beside the weights."""
        return {}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """On exit each layer has its own mode again, so frozen ones stay frozen."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
