"""A worker's own weights beside the global ones, and what the hub's entries do to both."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import safetensors.torch
import torch
from torch import Tensor, nn

from gsbp_ray.compression.gsbp.codec import own_share_in
from gsbp_ray.compression.gsbp.kernels import kernels_for, wire
from gsbp_ray.compression.replica.buffers import saved_buffers
from gsbp_ray.compression.replica.edits import Edits
from gsbp_ray.compression.replica.parameters import Parameters, to_host
from gsbp_ray.compression.replica.zeros import KeptZeros
from gsbp_ray.exchange.hub.client.participant import News
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.exchange.hub.state import (
    GlobalWeights,
    Tensors,
    buffers_in,
    name_weights,
    rule_of,
    weights_in,
)
from gsbp_ray.spec.decisions import Decision


class Replica:
    def __init__(self, model: nn.Module, parameters: Parameters) -> None:
        self._model, self._parameters = model, parameters
        parameters.make_masters()
        self.edits, self._zeros = Edits(parameters), KeptZeros()
        self._zeros.find(parameters.weights(), range(len(parameters.names)))
        self.edits.remember()
        self.has_started = self.is_finished = False
        self.progress = m.Progress()
        self.decisions: list[Decision] = []
        self._final_buffers: Tensors = {}
        self._last_given: Tensors = {}  # of the last round that this site had a part in
        self._plans: list[m.Plan] = []  # of the open rounds

    @property
    def shared(self) -> tuple[Tensor, ...]:
        return self._global.tensors

    @property
    def plan(self) -> m.Plan:
        """Of the next round to close."""
        return self._plans[0]

    def agrees_with(self, entry: m.Entry) -> bool:
        """Whether the global weights are those that the hub had before it."""
        return entry.checksum is None or entry.checksum == self._global.checksum()

    def apply(self, news: News) -> None:
        message, tensors, plan = news
        if isinstance(message, m.Snapshot):
            self._adopt(message, tensors)
        elif isinstance(message, m.Entry):
            self.progress, self._plans = message.progress, self._plans[bool(plan) :] + message.opens
            self.decisions += [message.decision] if message.decision else []  # type: ignore[list-item]
            if plan:
                self._land(message, plan, tensors)
            else:
                self._global.replace(weights := weights_in(tensors))
                self._take_exactly(weights)
            if message.kind == "final":
                self._finish(tensors)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Around `apply` and `return_to_global`."""
        yield
        self._parameters.copy_masters_to_model()
        self.edits.remember()

    def encode(self, plan: m.Plan, drawn: Tensor) -> Tensor:
        """The residual on these blocks. It only reads, so it may run beside a step."""
        size = wire.record_size(rule_of(self.setup, plan, self.progress).bits)
        records = torch.empty(1, len(drawn), size, dtype=torch.uint8, device=drawn.device)
        blocks = self._global.blocks
        blocks.bind(self.shared, self._zeros.with_hidden(self._parameters.weights()))
        kernels_for(drawn.device).encode(blocks, drawn, records)
        return records

    def pack(self, indices: Iterable[int], with_buffers: bool = False) -> bytes:
        """These of its own tensors, as a message's body."""
        weights, buffers = self._parameters.weights(), saved_buffers(self._model)
        named = name_weights({i: weights[i] for i in indices}, buffers if with_buffers else {})
        return safetensors.torch.save({name: to_host(t).contiguous() for name, t in named.items()})

    def own_share(self) -> float:
        """How much of this site's residual the mean of all residuals is expected to hold."""
        last = self._last_given
        return own_share_in(last["records"][None].cpu(), last["sent"].cpu()) if last else 1.0

    def write_estimate(self, own_share: float, index: int, target: Tensor) -> None:
        """Of the sites' mean: x, and that share of the way to this site's own weights."""
        own = self._parameters.weights()[index]
        estimate = self.shared[index].lerp(own, own_share)
        self._zeros.copy(index, own, estimate)
        target.copy_(estimate)

    def return_to_global(self, indices: Iterable[int]) -> None:
        """These tensors give up their residual, and any edit."""
        with self._zeros.kept(weights := self._parameters.weights()):
            for index in indices:
                weights[index].copy_(self.shared[index])
                self.edits.noted[index] = False

    def restore_final_buffers(self) -> None:
        for name, buffer in saved_buffers(self._model).items() if self.is_finished else ():
            buffer.data.copy_(self._final_buffers[name])

    def _adopt(self, snapshot: m.Snapshot, tensors: Tensors) -> None:
        if not self.has_started:
            self._global = GlobalWeights(snapshot.setup, self._parameters.device)
            # The snapshot leaves out those that are the same here.
            torch._foreach_copy_(list(self.shared), self._parameters.weights())
        self._global.load(tensors)
        self.setup, self.progress, self._plans = snapshot.setup, snapshot.progress, snapshot.open
        self.decisions, self.has_started = list(snapshot.decisions), True  # type: ignore[arg-type]
        self.return_to_global(range(len(self.shared)))
        if snapshot.is_final:
            self._take_exactly(dict(enumerate(self.shared)))
            self._finish(tensors)

    def _land(self, entry: m.Entry, plan: m.Plan, tensors: Tensors) -> None:
        self._last_given = tensors if "sent" in tensors else self._last_given
        with self._zeros.kept(weights := self._parameters.weights()):
            self._global.blocks.bind(self.shared, weights)
            self._global.land(
                entry, plan, tensors["drawn"], tensors["records"], tensors.get("sent")
            )

    def _take_exactly(self, given: Mapping[int, Tensor]) -> None:
        weights = self._parameters.weights()
        for index, tensor in given.items():
            weights[index].copy_(tensor)
            self.edits.noted[index] = False
        self._zeros.find(weights, list(given))

    def _finish(self, tensors: Tensors) -> None:
        self.is_finished, self._final_buffers = True, buffers_in(tensors)
        self.restore_final_buffers()
