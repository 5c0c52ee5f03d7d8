"""Saves every rank's state, and restores it, also for another number of workers."""

import io
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gsbp_ray.collective.channel import Channel
from gsbp_ray.compression.agreement import digest
from gsbp_ray.errors import SetupError
from gsbp_ray.runs.checkpoint_store import (
    CheckpointStore,
    DamagedCheckpointError,
    checkpoint_name,
    step_of,
)
from gsbp_ray.spec.records import Manifest
from gsbp_ray.training.parallel import Parallel

logger = logging.getLogger(__name__)


class Checkpoints:
    """All workers make the same calls."""

    def __init__(
        self, store: CheckpointStore, parallel: Parallel, channel: Channel, attempt: int, keep: int
    ) -> None:
        self._store, self._parallel, self._channel = store, parallel, channel
        self._attempt, self._keep = attempt, keep
        self._replicas = parallel.exchange.stats().replicas

    def save(self, step: int, **position: Any) -> None:
        """`position` is the rest of the manifest. Rank 0's is written."""
        name, content = checkpoint_name(step, self._attempt), io.BytesIO()
        torch.save(self._parallel.state_dict() | {"generators": self._generators()}, content)
        checksum = self._store.write_part(name, self._channel.rank, content.getbuffer())
        checksums = self._channel.gather_json(checksum)
        if self._channel.rank == 0:
            manifest = Manifest(replicas=self._replicas, checksums=checksums, **position)
            self._store.commit(name, manifest, self._keep)
            logger.info(f"Saved the checkpoint of step {step}.")

    def restore(self) -> tuple[Manifest | None, str | None]:
        """Load the latest sound checkpoint, if any. Also returns what was wrong with later ones."""
        names = self._channel.gather_json(self._store.committed())[0]
        damage: list[str] = []
        for name in names:
            problem = None
            try:
                manifest = self._store.read_manifest(name)
                same = (len(manifest.checksums), manifest.replicas) == self._shape()
                ranks = [self._channel.rank] if same else range(len(manifest.checksums))
                states = (self._read(name, rank, manifest) for rank in ranks)
                joined = not same and len(manifest.checksums) > manifest.replicas
                state = _mean_of(_one_for_each_replica(states) if joined else states)
            except DamagedCheckpointError as error:
                problem = f"the checkpoint of step {step_of(name)} is damaged ({error})"
            if problems := [found for found in self._channel.gather_json(problem) if found]:
                damage.append(problems[0])
                continue
            self._load(state, same, manifest.last.step)
            if damage and self._channel.rank == 0:
                for damaged in names[: len(damage)]:
                    self._store.set_aside(damaged)
            continued = f"the job continued from that of step {step_of(name)}"
            return manifest, "; ".join([*damage, continued]) if damage else None
        if damage:
            raise SetupError(f"{'; '.join(damage)}; there is no earlier one")
        return None, None

    def _shape(self) -> tuple[int, int]:
        return self._channel.world_size, self._replicas

    def _read(self, name: str, rank: int, manifest: Manifest) -> dict[str, Any]:
        content = io.BytesIO(self._store.read_part(name, rank, manifest))
        return torch.load(content, "cpu", weights_only=True)

    def _load(self, state: dict[str, Any], same_workers: bool, step: int) -> None:
        if not same_workers:
            self._parallel.continue_run(state, step)
            return
        self._parallel.load_state_dict(state)
        torch.set_rng_state(state["generators"]["cpu"])
        if "cuda" in state["generators"]:
            torch.cuda.set_rng_state(state["generators"]["cuda"], self._channel.device)

    def _generators(self) -> dict[str, Tensor]:
        device = self._channel.device
        on_gpu = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
        return {"cpu": torch.get_rng_state(), **on_gpu}


def _one_for_each_replica(states: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """A replica's workers hold the same residual, and replicas may differ in size."""
    seen = set()
    for state in states:
        own = state["optimizer"]["gsbp"]
        tensors = [t.flatten().float() for t in (*own["weights"], *own["method"].values())]
        if (checksum := digest(tensors) if tensors else None) not in seen:
            seen.add(checksum)
            yield state


def _mean_of(states: Iterator[dict[str, Any]]) -> dict[str, Any]:
    """The mean of each floating-point tensor, and else the first state's value."""
    mean = next(states)
    for count, state in enumerate(states, start=2):
        mean = _moved_towards(mean, state, 1 / count)
    return mean


def _moved_towards(mean: Any, value: Any, share: float) -> Any:
    if isinstance(mean, dict):
        # A parameter that only some ranks have stepped has optimizer state only there.
        both = {key: _moved_towards(mean[key], value[key], share) for key in mean if key in value}
        return mean | value | both
    if isinstance(mean, Tensor) and mean.is_floating_point():
        return mean.lerp(value, share)
    return mean
