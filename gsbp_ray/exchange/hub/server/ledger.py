"""The hub's copy of the shared state and the entries that led to it, in memory and on disk."""

import json
import logging
import secrets
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import safetensors
import torch
from msgspec.structs import replace
from torch import Tensor

from gsbp_ray.compression.gsbp.data_check import Survey
from gsbp_ray.compression.gsbp.kernels.arguments import Landing
from gsbp_ray.compression.gsbp.shared_state import SharedState
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.replica.checksums import weight_checksums
from gsbp_ray.compression.state.upgrades import without_padding
from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.exchange.hub.protocol.messages import Parcel
from gsbp_ray.exchange.hub.server.plans import RoundPlans
from gsbp_ray.exchange.hub.server.reduction import Reducer
from gsbp_ray.exchange.hub.server.resources import Memory, on_all_cores
from gsbp_ray.exchange.hub.state import (
    SCALES,
    OpenRounds,
    Tensors,
    blocks_of,
    buffers_in,
    frozen_in,
    in_fewest_bytes,
    load_snapshot,
    mean_in,
    name_weights,
    plan_of,
    sizes_of,
    weights_in,
)
from gsbp_ray.records.file_bytes import Content
from gsbp_ray.runs.store.hub_folder import (
    MODEL_FILE,
    STATE_FILE,
    UNTRAINED_FILE,
    Drawn,
    HubFolder,
    Stored,
)
from gsbp_ray.spec.methods import GsbpOptions
from gsbp_ray.transport.tensor_files import (
    LazyTensors,
    copy_in_chunks,
    joined,
    open_tensors,
    pack,
    unpack,
)

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_ERROR = "hub's error"
_OF_THE_ERROR = _ERROR, "scales of the hub's error"
# Beyond so many, replaying entries takes longer than writing the state does.
_MOST_ENTRIES_TO_REPLAY = 1000
_LEAST_KEPT_BYTES = 2**25


class Kept(NamedTuple):
    """An entry that a site which is behind may still need."""

    entry: m.Message
    body: Content | None  # None where it is read from its file
    size: int
    made_at: float


class Ledger:
    """A run as its hub holds it. Only `apply` changes it."""

    def __init__(self, folder: HubFolder, run: m.RunDescription) -> None:
        self._folder, self.run = folder, run
        self.history, self.number, self.progress = secrets.token_hex(8), 0, m.Progress()
        self.has_ended = False
        self.plans = RoundPlans(run)
        rule, options = UpdateRule(**run.rule), GsbpOptions(**run.options)
        self._memory = Memory()
        self.shared = SharedState(blocks_of(run), rule, options, run.seed, self._memory.zeros)
        self.rounds = OpenRounds(self.shared.sampler, run)
        self.reducer = Reducer(self.shared.blocks, self._memory)
        self._besides: dict[str, Tensor] = {}  # the drift's scales
        self._buffers: dict[str, Tensor] = {}
        lost = "what the model's file has of frozen weights, until the run's end"
        self._frozen = folder.read_or_set_aside(UNTRAINED_FILE, unpack, lost) or {}
        self._kept: deque[Kept] = deque()
        self.published_bytes = self._kept_bytes = self._unsaved_bytes = self._saved_number = 0
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    @classmethod
    def found(
        cls, folder: HubFolder, run: m.RunDescription, tensors: Tensors, sites: int
    ) -> "Ledger":
        """A new run, from its first site's weights."""
        ledger = cls(folder, run)
        ledger.progress = m.Progress(rates=[0.0] * run.groups, sites=sites)
        ledger.shared.restart(weights_in(tensors))
        ledger.keep_untrained(tensors)
        ledger.rounds.open_next(ledger.plans.to_open([], 0))
        ledger.save(waits=True)
        return ledger

    @classmethod
    def open(cls, folder: HubFolder) -> "Ledger | None":
        """The run that the folder holds, with every entry that is whole."""
        if not (path := folder.path / STATE_FILE).exists():
            return None
        try:
            tensors, about = open_tensors(path)
            snapshot = msgspec.json.decode(about["snapshot"], type=m.Snapshot)
        except (safetensors.SafetensorError, msgspec.DecodeError) as error:
            raise SetupError(
                f"{path} is damaged: {error}. Start a run in another --home, with a script that "
                f"first loads {MODEL_FILE} from this one."
            ) from error
        # Format 1 had a row for each block.
        padded = [n for n in ("velocity", _ERROR) if n in tensors and tensors[n].dim() == 2]
        sizes = sizes_of(snapshot.run)
        tensors = joined(tensors, {name: without_padding(tensors[name], sizes) for name in padded})
        ledger = cls(folder, snapshot.run)
        ledger.plans = RoundPlans(snapshot.run, snapshot.decisions, snapshot.progress.step)
        ledger.history, ledger.progress = snapshot.history, snapshot.progress
        ledger.has_ended = snapshot.is_final
        ledger.number = ledger._saved_number = snapshot.number
        ledger.rounds.load(snapshot, tensors)
        load_snapshot(ledger.shared, tensors)
        if _ERROR in padded:
            ledger.reducer.load_exact(tensors[_ERROR])
        elif _ERROR in tensors:
            for name, target in zip(_OF_THE_ERROR, ledger.reducer.error, strict=True):
                copy_in_chunks(tensors, name, target)
        ledger._keep_besides(tensors)
        ledger._replay()
        return ledger

    def _replay(self) -> None:
        files, unusable, lost = self._folder.entries_after(self.number), list[str](), 0
        for name, stored in files:
            self.reducer.forget()  # it went into later means, and their own is lost
            if stored and not lost and _entry_of(stored).number == self.number + 1:
                self.keep(stored.parcel, made_at=float("-inf"))
                self.apply(stored.parcel)
                continue
            if not lost:
                first_step, self._kept, self._kept_bytes = self.progress.step, deque(), 0
                self.rounds.cancel_all()
            number = int(name.removeprefix("entries/"))
            lost, self.number = lost + number - self.number - 1, number
            if not (stored and self._apply_after_a_gap(stored)):
                lost, unusable = lost + 1, [*unusable, name]
        if lost:
            self.rounds.open_next(self.plans.to_open([], self.progress.step))
            where = f" What is left of them is in {self._folder.set_aside(unusable)}." * bool(
                unusable
            )
            logger.warning(
                f"Lost are the updates of {lost} damaged or missing entries, from step "
                f"{first_step} on. The others bring the run to step {self.progress.step}.{where}"
            )
        if lost or self._folder.has_lost_files:
            self.history = secrets.token_hex(8)  # so that every site fetches the state anew
            self.save(waits=True)

    def _apply_after_a_gap(self, stored: Stored) -> bool:
        """The sampler would draw other blocks by now, so this goes by those that are stored."""
        entry, drawn = replace(_entry_of(stored), opens=[]), stored.drawn
        if entry.kind == "round":
            if not drawn or len(drawn.blocks) != -(-self.shared.blocks.count // 8):
                return False
            bits = np.unpackbits(np.frombuffer(drawn.blocks, np.uint8))[: self.shared.blocks.count]
            if len(blocks := torch.from_numpy(bits.nonzero()[0])) != drawn.plan.blocks:
                return False
            self.rounds.open_as_drawn(drawn.plan, blocks)
        elif not entry.run and any(
            i >= len(self.run.names) for i in weights_in(unpack(stored.parcel.body))
        ):
            return False
        self.apply(Parcel(entry, stored.parcel.body))
        return True

    def drawn_for(self, entry: m.Entry) -> Drawn | None:
        """Before it is applied."""
        if entry.kind != "round":
            return None
        (plan, draw), bits = self.rounds.oldest, np.zeros(self.shared.blocks.count, bool)
        bits[draw.blocks.numpy()] = True
        return Drawn(plan, np.packbits(bits).tobytes())

    def keep_untrained(self, tensors: Tensors) -> None:
        """Any frozen weights and buffers among them, which only the folder's model needs."""
        self._buffers |= buffers_in(tensors)
        if frozen := frozen_in(tensors):
            self._folder.write_untrained(content := pack(frozen))
            self._frozen = unpack(content)

    @property
    def _state_bytes(self) -> int:
        return 8 * self.shared.blocks.size

    @property
    def _keeps_files(self) -> bool:
        """Whether the kept entries are too many for the memory."""
        return 2 * self._state_bytes > _LEAST_KEPT_BYTES

    def keep(self, parcel: Parcel, made_at: float) -> None:
        """For sites that are behind: as much as arrives while a snapshot is on its way."""
        self.number, self.published_bytes = self.number + 1, self.published_bytes + len(parcel.body)
        body, size = None if self._keeps_files else parcel.body, len(parcel.body) + 1000
        self._kept.append(Kept(parcel.message, body, size, made_at))
        self._kept_bytes += size
        self._unsaved_bytes += size
        while (
            self._kept_bytes > max(2 * self._state_bytes, _LEAST_KEPT_BYTES) and len(self._kept) > 1
        ):
            self._kept_bytes -= self._kept.popleft().size

    def kept(self, number: int) -> Kept | None:
        back = self.number - number
        return self._kept[-1 - back] if 0 <= back < len(self._kept) else None

    def kept_parcel(self, number: int) -> Parcel | None:
        if not (kept := self.kept(number)):
            return None
        try:
            body = self._folder.entry_body(number) if kept.body is None else kept.body
        except FileNotFoundError:
            return None
        return Parcel(kept.entry, body)

    def apply(self, parcel: Parcel) -> None:
        entry, body = parcel
        assert isinstance(entry, m.Entry)
        earlier, self.progress = self.progress, entry.progress
        self.has_ended = entry.kind == "final"
        if entry.run:
            self._grow(entry.run)
        drifts = [(Survey(*p.survey).data_differ, p.drift_resets) for p in (earlier, self.progress)]
        if drifts[1][0] and (entry.run or drifts[0] != drifts[1]):
            self.reducer.follow_drifts()
        if entry.kind == "round":
            mean = mean_in(entry, body, self.rounds.oldest.plan, self.shared.rule)
            plan, draw = self.rounds.close_oldest(mean.terms, entry.progress)
            rule = self.shared.rule_at(plan_of(plan), entry.progress.uses_gain)

            def land(part: slice) -> None:
                own = mean._replace(terms=mean.terms[:, :, part])
                self.shared.land(rule, Landing(draw.blocks[part], own))

            on_all_cores(land, plan.blocks)
        else:
            tensors = unpack(body)
            self.shared.restart(weights := weights_in(tensors))
            self._keep_besides(tensors)
            self.reducer.forget([*weights])
        if entry.decision and entry.decision not in self.plans.decisions:  # as in a replay
            self.plans.decisions.append(entry.decision)  # type: ignore[arg-type]
        self.rounds.open_next(entry.opens)

    def snapshot(self, known: Mapping[str, int]) -> Parcel:
        """`known` has the checksums of a site's tensors; those that are the same are left out."""
        own = zip(self.run.names, weight_checksums(self.shared.weights).tolist(), strict=True)
        other = [index for index, (name, checksum) in enumerate(own) if known.get(name) != checksum]
        return Parcel(self._head(), pack(self._tensors(other)))

    def latest_weights(self) -> Tensors:
        """For the end of a run that no site is left in."""
        return name_weights(dict(enumerate(self.shared.weights)), self._buffers)

    def save_if_due(self) -> None:
        is_long = self.number - self._saved_number > _MOST_ENTRIES_TO_REPLAY
        is_large = self._unsaved_bytes > max(self._state_bytes, _LEAST_KEPT_BYTES)
        if (is_long or is_large) and (not self._writing or self._writing.done()):
            self.save(waits=False)

    def save(self, waits: bool) -> None:
        if self._writing:
            self._writing.result()
        tensors = self._tensors(range(len(self.shared.weights)))
        if self.reducer.error.scales.any():  # a hub for two sites rounds nothing
            tensors = joined(tensors, dict(zip(_OF_THE_ERROR, self.reducer.error, strict=True)))
        about = {"snapshot": msgspec.json.encode(self._head()).decode()}
        trained = {name: partial(self._shaped, index) for index, name in enumerate(self.run.names)}
        model = joined(self._frozen, self._buffers, LazyTensors(trained))
        tied = {a: partial(model.__getitem__, n) for a, n in self.run.aliases.items() if n in model}
        step = {"step": json.dumps(self.progress.step)}
        files = {
            STATE_FILE: pack(tensors, about),
            MODEL_FILE: pack(joined(model, LazyTensors(tied)), step),
        }
        self._saved_number, self._unsaved_bytes = self.number, 0
        still_needed = len(self._kept) * (self._keeps_files and not self.has_ended)
        self._writing = self._writer.submit(
            self._folder.write_state, files, self.number - still_needed
        )
        if waits:
            self._writing.result()

    def _grow(self, run: m.RunDescription) -> None:
        self.run, earlier = run, self.reducer
        self.plans = RoundPlans(run, self.plans.decisions, self.progress.step)
        self.shared.resize(blocks_of(run))
        self.rounds.resize(run)
        self.reducer = Reducer(self.shared.blocks, self._memory)
        self.reducer.take_over(earlier)

    def _keep_besides(self, tensors: Tensors) -> None:
        self._buffers |= buffers_in(tensors)
        self._besides |= {SCALES: tensors[SCALES].clone()} if SCALES in tensors else {}

    def _head(self) -> m.Snapshot:
        decisions: Any = self.plans.decisions
        position = self.progress, self.rounds.closed, [each.plan for each in self.rounds.values()]
        return m.Snapshot(self.history, self.number, self.run, *position, decisions, self.has_ended)

    def _tensors(self, indices: Sequence[int]) -> Tensors:
        weights: Mapping[int, Tensor] = {index: self.shared.weights[index] for index in indices}
        if not self.number:
            weights = in_fewest_bytes(weights)
        has_moved = self.number and self.shared.tensors.velocity.view(torch.int16).count_nonzero()
        momentum = self.shared.momentum() if has_moved else {}
        named = name_weights(weights, self._buffers)
        return joined(named, self._besides, momentum, self.rounds.tensors())

    def _shaped(self, index: int) -> Tensor:
        """A flat tensor is in the order that its parameter has in memory."""
        shape, order = (self.run.layouts[index][key] for key in ("shape", "order"))
        if not order:
            return self.shared.weights[index].view(shape)
        in_memory = self.shared.weights[index].view([shape[dim] for dim in order])
        return (
            in_memory.permute([order.index(dim) for dim in sorted(order)]).contiguous().view(shape)
        )


def _entry_of(stored: Stored) -> m.Entry:
    entry = stored.parcel.message
    assert isinstance(entry, m.Entry)
    return entry
