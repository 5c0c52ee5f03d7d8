"""A site without a model or a socket, for simulations: it sends made-up residuals, and keeps x."""

import dataclasses

import safetensors.torch
import torch

from gsbp_ray.compression.gsbp.kernels import wire
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.exchange.hub.protocol.messages import Parcel
from gsbp_ray.exchange.hub.state import (
    Draws,
    GlobalWeights,
    name_weights,
    records_in,
    sizes_of,
    weights_in,
)
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.methods import GsbpOptions

CPU = torch.device("cpu")


def setup_of(sizes, ratio, every=1):
    return m.RunSetup(
        facts={"models": [str(sizes)]},
        names=[f"tensor {index}" for index in range(len(sizes))],
        layouts=[{"shape": [size], "order": None} for size in sizes],
        groups=1,
        rule=dataclasses.asdict(UpdateRule(outer_momentum=0.7)),
        options=dataclasses.asdict(GsbpOptions()),
        seed=0,
        decisions=[RoundPlan(ratio, every).from_step(1, "As asked for.")],
        every=every,
        delay=0,
    )


def made_up_records(blocks, generator):
    records = torch.randint(
        256, (blocks, wire.record_size(2)), dtype=torch.uint8, generator=generator
    )
    records[:, 0] = wire.UNIT - 40
    return records.numpy().tobytes()


class ScriptedSite:
    def __init__(self, setup, name, seed):
        self._setup, self._name, self._token = setup, name, str(seed)
        self._generator = torch.Generator().manual_seed(seed)
        self._history, self._seen, self._is_awaited, self._answered = None, 0, False, set()
        self.draws, self.weights = Draws(setup, CPU), GlobalWeights(setup, CPU)
        self.weights.blocks.bind(
            self.weights.tensors, [torch.zeros(size) for size in sizes_of(setup)]
        )

    def join(self):
        self._is_awaited, self._answered = False, set()
        return Parcel(
            m.Join(self._token, self._name, self._setup, None, self._history, self._seen, [])
        )

    def unanswered(self):
        return [
            number
            for number in self.draws.open
            if self._is_awaited and number not in self._answered
        ]

    def answer(self, number):
        self._answered.add(number)
        opened, report = self.draws.open[number], m.Report(number, [0.01])
        answer = m.Answer(number, opened.checksum, True, self._seen, 0, report)
        return Parcel(answer, made_up_records(opened.plan.blocks, self._generator))

    def weights_as_they_are(self):
        weights = name_weights(dict(enumerate(self.weights.tensors)))
        return Parcel(m.Weights([]), safetensors.torch.save(weights))

    def hear(self, parcel):
        """Returns its replies."""
        match message := parcel.message:
            case m.Admitted():
                self.life = message.life
            case m.Awaited():
                self._is_awaited = message.is_awaited
                return [Parcel(m.Seen(self._seen))]
            case m.Call():
                return [self.weights_as_they_are()]
            case m.Snapshot():
                tensors = safetensors.torch.load(parcel.body)
                self.draws.load(message, tensors)
                self.weights.load(tensors)
                self._history, self._seen = message.history, message.number
                return [Parcel(m.Seen(self._seen))]
            case m.Entry():
                self._apply(message, parcel.body)
                return [] if self._is_awaited else [Parcel(m.Seen(self._seen))]
            case m.Refusal():
                raise AssertionError(message.reason)
        return []

    def _apply(self, entry, body):
        assert entry.number == self._seen + 1
        assert entry.checksum in (None, self.weights.checksum())
        if entry.kind == "round":
            records = records_in(body, self.draws.open[self.draws.closed + 1].plan.blocks)
            closed = self.draws.close_oldest(records, entry.progress)
            self.weights.land(entry, closed.plan, closed.drawn, records, None)
        else:
            self.weights.replace(weights_in(safetensors.torch.load(body)))
        self.draws.open_next(entry.opens)
        self._seen = entry.number
