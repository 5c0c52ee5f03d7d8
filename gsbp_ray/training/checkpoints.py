"""Saves every rank's state, and restores it, also for another number of workers."""

import io
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gsbp_ray.compression.state.resizing import mean_state
from gsbp_ray.errors import SetupError
from gsbp_ray.records.file_bytes import FileBytes
from gsbp_ray.records.run import Manifest
from gsbp_ray.runs.store.checkpoints import (
    CheckpointStore,
    DamagedCheckpointError,
    checkpoint_name,
    step_of,
)
from gsbp_ray.runs.store.outage import Outage
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.training.parallel import Parallel
from gsbp_ray.transport.channel import Channel

logger = logging.getLogger(__name__)

RETRY_S = 5


class Checkpoints:
    """All workers make the same calls."""

    def __init__(
        self,
        store: CheckpointStore,
        parallel: Parallel,
        channel: Channel,
        attempt: int,
        spec: JobSpec,
        notify: Callable[[str], None],
    ) -> None:
        """`notify` tells the user that saving fails, and that it works again."""
        self._notify = notify
        self._store, self._parallel, self._channel = store, parallel, channel
        self._attempt, self._spec = attempt, spec.checkpoint
        self._replicas = parallel.replicas
        self._shards = [] if parallel.shard is None else channel.gather_json(parallel.shard)
        self._outage = Outage("use the checkpoints", spec.cluster.storage_timeout_s)
        self._tried_at = time.monotonic()

    def is_overdue(self) -> bool:
        """By this worker's clock."""
        every_s = RETRY_S if self._outage.is_on else self._spec.every_s
        return every_s is not None and time.monotonic() - self._tried_at >= every_s

    def save(
        self, step: int, position: dict[str, Any], prepare: Callable[[], None], may_wait: bool
    ) -> None:
        """`position` is the rest of the manifest, and rank 0's is written, after its `prepare`.

        While the storage fails, one that `may_wait` is left to a later step.
        """

        def write() -> None:
            try:
                self._write(step, position, prepare)
            except OSError as error:
                self._notify(f"no checkpoint can be saved, and the job keeps trying: {error}")
                raise
            if self._outage.is_on:
                self._notify(f"checkpoints could not be saved for a while, until step {step}")

        if may_wait:
            self._outage.attempt(write)
        else:
            self._outage.retry(write)
        self._tried_at = time.monotonic()

    def _write(self, step: int, position: dict[str, Any], prepare: Callable[[], None]) -> None:
        name, rank, content = checkpoint_name(step, self._attempt), self._channel.rank, FileBytes()
        torch.save(self._parallel.state_dict() | {"generators": self._generators()}, content.file)

        def write_part() -> int:
            if rank == 0:
                prepare()
            return self._store.write_part(name, rank, content)

        try:
            checksums = self._on_all_ranks(write_part)
        except OSError:
            with suppress(OSError):  # on a full disk, half a checkpoint would keep it full
                self._store.remove_part(name, rank)
            raise
        manifest = Manifest(
            replicas=self._replicas, checksums=checksums, shards=self._shards, **position
        )
        self._on_all_ranks(lambda: None if rank else self._commit(name, manifest))

    def _commit(self, name: str, manifest: Manifest) -> None:
        self._store.commit(name, manifest, self._spec.keep, self._spec.keep_best)
        logger.info(f"Saved the checkpoint of step {step_of(name)}.")

    def _on_all_ranks(self, action: Callable[[], Any]) -> list[Any]:
        """Every rank's result. If the storage fails for one, all raise, and so stay in step."""
        own: tuple[Any, str | None]
        try:
            own = action(), None
        except OSError as error:
            own = None, str(error)
        results, problems = zip(*self._channel.gather_json(own), strict=True)
        if problem := next(filter(None, problems), None):
            raise OSError(problem)
        return list(results)

    def restore(self) -> tuple[Manifest | None, str | None]:
        """Load the latest sound checkpoint, if any. Also returns what was wrong with later ones."""
        return self._outage.retry(self._restore)

    def _restore(self) -> tuple[Manifest | None, str | None]:
        names = self._on_all_ranks(self._store.committed)[0]
        damage: list[str] = []
        for name in names:
            found: list[tuple[Manifest, dict[str, Any]]] = []
            if problems := [*filter(None, self._on_all_ranks(partial(self._fetch, name, found)))]:
                damage.append(problems[0])
                continue
            [(manifest, state)] = found
            if damage:
                self._on_all_ranks(lambda: self._set_aside(names[: len(damage)]))
            self._load(state, self._has_our_shape(manifest), manifest.last.step)
            continued = f"the job continued from that of step {step_of(name)}"
            return manifest, "; ".join([*damage, continued]) if damage else None
        if damage:
            raise SetupError(f"{'; '.join(damage)}; there is no earlier one")
        return None, None

    def _fetch(self, name: str, found: list[tuple[Manifest, dict[str, Any]]]) -> str | None:
        """Adds the checkpoint to `found`, or returns what is wrong with it."""
        try:
            manifest = self._store.read_manifest(name)
            same = self._has_our_shape(manifest)
            ranks = [self._channel.rank] if same else self._counterparts(manifest)
            states = (self._read(name, rank, manifest) for rank in ranks)
            joined = not same and len(ranks) > manifest.replicas
            ours = (lambda state: state["optimizer"]["gsbp"]) if joined else None
            found.append((manifest, mean_state(states, ours)))
        except DamagedCheckpointError as error:
            return f"the checkpoint of step {step_of(name)} is damaged ({error})"
        return None

    def _set_aside(self, names: list[str]) -> None:
        for name in names if self._channel.rank == 0 else []:
            self._store.set_aside(name)

    def _has_our_shape(self, manifest: Manifest) -> bool:
        ours = self._channel.world_size, self._replicas, self._shards
        return (len(manifest.checksums), manifest.replicas, manifest.shards) == ours

    def _counterparts(self, manifest: Manifest) -> list[int]:
        """The saved ranks that held what this one does."""
        then, now = (max(shards, default=0) + 1 for shards in (manifest.shards, self._shards))
        if then != now:
            raise SetupError(
                f"the checkpoint has each replica in {then} shards, and these workers would hold "
                f"it in {now}. The number of nodes may change, but not the workers of each."
            )
        shards = manifest.shards or [0] * len(manifest.checksums)
        return [rank for rank, shard in enumerate(shards) if shard == (self._parallel.shard or 0)]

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
