"""The hub's copy of the shared state and the entries that led to it, in memory and on disk."""

import json
import secrets
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.exchange.hub.protocol.messages import Parcel
from gsbp_ray.exchange.hub.server.plans import Planner
from gsbp_ray.exchange.hub.server.reduction import Reducer
from gsbp_ray.exchange.hub.state import (
    Draws,
    GlobalWeights,
    Tensors,
    buffers_in,
    name_weights,
    records_in,
    weights_in,
)
from gsbp_ray.runs.store.hub_folder import MODEL_FILE, STATE_FILE, HubFolder

_CPU = torch.device("cpu")
_ERROR = "hub's error"
# Beyond so many, replaying entries takes longer than writing the state does.
_MOST_ENTRIES_TO_REPLAY = 1000
_LEAST_KEPT_BYTES = 2**25


class Kept(NamedTuple):
    parcel: Parcel
    made_at: float


class Ledger:
    def __init__(self, folder: HubFolder, setup: m.RunSetup, decisions: Sequence[Any] = ()) -> None:
        self._folder, self.setup = folder, setup
        self.history, self.number, self.progress = secrets.token_hex(8), 0, m.Progress()
        self.has_ended = False
        self.planner = Planner(setup, decisions)
        self.draws, self.weights = Draws(setup, _CPU), GlobalWeights(setup, _CPU)
        # The kernels also move a replica's own weights. The hub has none, so all share one tensor.
        unused = torch.zeros(max(self.weights.blocks.sizes))
        self.weights.blocks.bind(
            self.weights.tensors, [unused[: len(x)] for x in self.weights.tensors]
        )
        self.reducer = Reducer(self.weights.blocks)
        self._buffers: Tensors = {}
        self._kept: deque[Kept] = deque()
        self._kept_bytes = self._unsaved_bytes = self._saved_number = 0
        self._state_bytes = 2 * self.reducer.error.nbytes
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    @classmethod
    def found(cls, folder: HubFolder, setup: m.RunSetup, tensors: Tensors, sites: int) -> "Ledger":
        """A new run, from its first site's weights."""
        ledger = cls(folder, setup)
        ledger.progress = m.Progress(rates=[0.0] * setup.groups, sites=sites)
        ledger.weights.replace(weights_in(tensors))
        ledger.draws.open_next(ledger.planner.to_open([], 0))
        ledger.save(waits=True)
        return ledger

    @classmethod
    def open(cls, folder: HubFolder) -> "Ledger | None":
        """The run that the folder holds, as far as its last whole entry."""
        if not (path := folder.path / STATE_FILE).exists():
            return None
        try:
            with safetensors.safe_open(path, "pt") as file:
                snapshot = msgspec.json.decode(file.metadata()["snapshot"], type=m.Snapshot)
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, msgspec.DecodeError) as error:
            raise SetupError(f"{path} is damaged: {error}") from error
        ledger = cls(folder, snapshot.setup, snapshot.decisions)
        ledger.history, ledger.progress = snapshot.history, snapshot.progress
        ledger.has_ended = snapshot.is_final
        ledger.number = ledger._saved_number = snapshot.number
        ledger.draws.load(snapshot, tensors)
        ledger.weights.load(tensors)
        ledger.reducer.error.copy_(tensors[_ERROR])
        ledger._buffers = buffers_in(tensors)
        for parcel in folder.entries_after(snapshot.number):
            if ledger.draws.open:  # that error went into a later mean, and the new one is lost
                ledger.reducer.error[ledger.draws.open[ledger.draws.closed + 1].drawn] = 0
            ledger.keep(parcel, made_at=float("-inf"))
            ledger.apply(parcel)
        return ledger

    def keep(self, parcel: Parcel, made_at: float) -> None:
        """For sites that are behind: as much as arrives while a snapshot is on its way."""
        self.number += 1
        self._kept.append(Kept(parcel, made_at))
        self._kept_bytes += _bytes_of(parcel)
        self._unsaved_bytes += _bytes_of(parcel)
        while (
            self._kept_bytes > max(2 * self._state_bytes, _LEAST_KEPT_BYTES) and len(self._kept) > 1
        ):
            self._kept_bytes -= _bytes_of(self._kept.popleft().parcel)

    def kept(self, number: int) -> Kept | None:
        back = self.number - number
        return self._kept[-1 - back] if 0 <= back < len(self._kept) else None

    def apply(self, parcel: Parcel) -> None:
        entry, body = parcel
        assert isinstance(entry, m.Entry)
        self.progress, self.has_ended = entry.progress, entry.kind == "final"
        if entry.kind == "round":
            records = records_in(body, self.draws.open[self.draws.closed + 1].plan.blocks)
            closed = self.draws.close_oldest(records, entry.progress)
            self.weights.land(entry, closed.plan, closed.drawn, records, None)
        else:
            tensors = safetensors.torch.load(body)
            self.weights.replace(weights := weights_in(tensors))
            self._buffers |= buffers_in(tensors)
            errors = self.reducer.error.split(self.weights.blocks.counts)
            for index in weights:
                errors[index].zero_()
        if entry.decision and entry.decision not in self.planner.decisions:
            self.planner.decisions.append(entry.decision)  # type: ignore[arg-type]
        self.draws.open_next(entry.opens)

    def snapshot(self, known: Sequence[int] = ()) -> Parcel:
        """`known` has the checksums of a site's tensors; those that are the same are left out."""
        own = self.weights.checksums().tolist()
        other = [i for i in range(len(own)) if i >= len(known) or known[i] != own[i]]
        return Parcel(self._head(), safetensors.torch.save(self._tensors(other)))

    def save_if_due(self) -> None:
        is_long = self.number - self._saved_number > _MOST_ENTRIES_TO_REPLAY
        is_large = self._unsaved_bytes > max(self._state_bytes, _LEAST_KEPT_BYTES)
        if (is_long or is_large) and (not self._writing or self._writing.done()):
            self.save(waits=False)

    def save(self, waits: bool) -> None:
        if self._writing:
            self._writing.result()
        tensors = self._tensors(range(len(self.weights.tensors))) | {_ERROR: self.reducer.error}
        about = {"snapshot": msgspec.json.encode(self._head()).decode()}
        model = {name: self._shaped(index) for index, name in enumerate(self.setup.names)}
        files = {
            STATE_FILE: safetensors.torch.save(tensors, about),
            MODEL_FILE: safetensors.torch.save(
                model | self._buffers, {"step": json.dumps(self.progress.step)}
            ),
        }
        self._saved_number, self._unsaved_bytes = self.number, 0
        self._writing = self._writer.submit(self._folder.write_state, files, self.number)
        if waits:
            self._writing.result()

    def _head(self) -> m.Snapshot:
        decisions: Any = self.planner.decisions
        position = (
            self.progress,
            self.draws.closed,
            [each.plan for each in self.draws.open.values()],
        )
        return m.Snapshot(
            self.history, self.number, self.setup, *position, decisions, self.has_ended
        )

    def _tensors(self, indices: Sequence[int]) -> Tensors:
        weights = name_weights({i: self.weights.tensors[i] for i in indices}, self._buffers)
        return weights | self.weights.momentum() | self.draws.tensors()

    def _shaped(self, index: int) -> Tensor:
        """A flat tensor is in the order that its parameter has in memory."""
        shape, order = (self.setup.layouts[index][key] for key in ("shape", "order"))
        if not order:
            return self.weights.tensors[index].view(shape)
        in_memory = self.weights.tensors[index].view([shape[dim] for dim in order])
        return (
            in_memory.permute([order.index(dim) for dim in sorted(order)]).contiguous().view(shape)
        )


def _bytes_of(parcel: Parcel) -> int:
    return len(parcel.body) + 1000
