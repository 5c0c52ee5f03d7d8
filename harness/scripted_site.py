"""A site without a model or a socket, for simulations: it sends made-up residuals, and keeps x."""

import dataclasses
import struct
import zlib

import torch

from gsbp_ray.compression.checks.status import HEADER_BYTES
from gsbp_ray.compression.gsbp.kernels import wire
from gsbp_ray.compression.gsbp.kernels.arguments import Landing
from gsbp_ray.compression.gsbp.shared_state import SharedState
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.exchange.hub.protocol.messages import Parcel
from gsbp_ray.exchange.hub.state import (
    OpenRounds,
    blocks_of,
    checksum_of,
    load_snapshot,
    mean_in,
    name_weights,
    weights_in,
)
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.methods import GsbpOptions
from gsbp_ray.transport.tensor_files import pack, unpack

CPU = torch.device("cpu")


def setup_of(sizes, ratio, every=1):
    return m.RunDescription(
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


def made_up_payload(opened, generator):
    shape = opened.plan.blocks, wire.record_size(2)
    records = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
    records[:, 0] = wire.UNIT - 40
    return struct.pack("<3h", opened.header_checksum, 0, 0) + records.numpy().tobytes()


class ScriptedSite:
    def __init__(self, setup, name, seed):
        self._setup, self._name, self._token = setup, name, str(seed)
        self._generator = torch.Generator().manual_seed(seed)
        self._history, self._seen, self._is_awaited, self._answered = None, 0, False, set()
        rule, self._sent = UpdateRule(**setup.rule), {}
        self.shared = SharedState(blocks_of(setup), rule, GsbpOptions(), setup.seed)
        self.rounds = OpenRounds(self.shared.sampler, setup)

    def join(self):
        self._is_awaited, self._answered = False, set()
        return Parcel(
            m.Join(self._token, self._name, self._setup, None, self._history, self._seen, {})
        )

    def unanswered(self):
        return [
            number for number in self.rounds if self._is_awaited and number not in self._answered
        ]

    def answer(self, number):
        self._answered.add(number)
        opened, report = self.rounds[number], m.Report(number, [0.01])
        answer = m.Answer(number, True, self._seen, 0, report)
        self._sent[number] = made_up_payload(opened, self._generator)
        return Parcel(answer, self._sent[number])

    def note_sent(self, number, payload):
        """In place of the one that `answer` has made."""
        self._sent[number] = payload

    def weights_as_they_are(self):
        weights = name_weights(dict(enumerate(self.shared.weights)))
        return Parcel(m.Weights([]), pack(weights))

    def hear(self, parcel):
        """Returns its replies."""
        match message := parcel.message:
            case m.Admitted():
                self.incarnation = message.incarnation
            case m.Awaited():
                self._is_awaited = message.is_awaited
                return [Parcel(m.Seen(self._seen))]
            case m.Call():
                return [self.weights_as_they_are()]
            case m.Snapshot():
                tensors = unpack(parcel.body)
                self.rounds.load(message, tensors)
                load_snapshot(self.shared, tensors)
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
        assert entry.checksum in (None, checksum_of(self.shared))
        if entry.kind == "round":
            own = self._sent.pop(self.rounds.closed + 1, b"")[HEADER_BYTES:]
            if entry.omitted_checksum is not None:
                assert zlib.crc32(own) == entry.omitted_checksum
                body = b"".join((own, body) if entry.parts[0] == self.incarnation else (body, own))
            mean = mean_in(entry, body, self.rounds.oldest.plan, self.shared.rule)
            closed = self.rounds.close_oldest(mean.terms, entry.progress)
            self.shared.land(self.shared.rule, Landing(closed.draw.blocks, mean))
        else:
            self.shared.restart(weights_in(unpack(body)))
        self.rounds.open_next(entry.opens)
        self._seen = entry.number
