"""The hub's one port."""

import os
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
import zmq
from zmq.auth.thread import ThreadAuthenticator

from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.protocol.join_code import JoinCode
from gsbp_ray.exchange.hub.protocol.messages import End, FromSite, Join, Message, Parcel, Stored
from gsbp_ray.exchange.hub.protocol.wire import (
    BUSY_POLL_S,
    PIECE_BYTES,
    PIECES_TO_CONFIRM,
    Assembler,
    Outbox,
    bytes_on_the_wire,
    numeric_host,
    open_socket,
)
from gsbp_ray.exchange.hub.server.hub import PROBE_EVERY_S, Hub, Send
from gsbp_ray.exchange.hub.server.pretrained import Pretrained
from gsbp_ray.exchange.hub.server.resources import cores
from gsbp_ray.runs.store.hub_folder import HubFolder, HubStatus
from gsbp_ray.spec.job import SitesSpec
from gsbp_ray.spec.sites import Address

_STATUS_EVERY_S = 1
_LAST_WORDS_MS = 2000


class _OnlyKey:
    """CURVE by itself admits any client that knows the hub's public key."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def callback(self, _domain: str, key: bytes) -> bool:
        return key == self._key


def serve(
    home: Path,
    spec: SitesSpec,
    stop: threading.Event,
    announce: Callable[[JoinCode], None] = lambda _: None,
    is_of_job: bool = False,
    reopens: bool = False,
    show: Callable[[HubStatus], None] = lambda _: None,
    weights: Path | None = None,
) -> None:
    """Until `stop` is set, or the run has ended and its sites have the final weights.

    A job's hub outlasts the run's end, for workers that are restarted during the last evaluation.
    """
    torch.set_num_threads(1)  # its threads would spin, and a site may share the machine
    folder, pretrained = HubFolder(home), Pretrained(weights)
    folder.create()
    folder.hold()
    tempfile.tempdir = str(folder.path)  # for what is too large for the memory
    zmq.Context.instance(io_threads=cores())  # which encrypt
    with ExitStack() as stack:
        port = _Port(folder, stack, Address.parse(spec.listen), spec.advertise)
        hubs = _Hubs(folder, spec, port.send, is_of_job or reopens, pretrained)
        hub = hubs[0]
        announce(port.code)
        stack.callback(lambda: show(port.write_status(hub)))
        reported_at = 0.0

        def is_over() -> bool:
            if all(each.is_done() for each in hubs.values()):
                return stop.is_set() or not is_of_job
            return stop.is_set() and not (is_of_job and hub.has_ended)

        while not is_over():
            port.pass_to(hubs)
            now = time.monotonic()
            for each in hubs.values():
                each.advance(now)
            if now - reported_at > _STATUS_EVERY_S:
                reported_at = now
                for site in folder.take_removals():
                    hub.remove(site)
                show(port.write_status(hub))
        for each in hubs.values():
            if not each.has_ended:
                each.save()


class _Hubs(dict[int, Hub]):
    """A hub for each optimizer that the sites have, by its place among them."""

    def __init__(
        self, folder: HubFolder, spec: SitesSpec, send: Send, reopens: bool, pretrained: Pretrained
    ) -> None:
        self._folder, self._spec, self._for_each = folder, spec, (send, reopens, pretrained)
        for place in 0, *folder.further_optimizers():
            self.__missing__(place)

    def __missing__(self, place: int) -> Hub:
        # The sites have met in the first run, and a script may make a further one at any step.
        folder = self._folder.of_optimizer(place) if place else self._folder
        least_sites = 1 if place else self._spec.min
        self[place] = Hub(folder, least_sites, self._spec.grace_s, *self._for_each)
        return self[place]

    def serving(self, peer: bytes, message: Message | None = None) -> Hub:
        if isinstance(message, Join) or (isinstance(message, End) and message.optimizer in self):
            return self[message.optimizer]
        return next((hub for hub in self.values() if hub.knows(peer)), self[0])


class _Port:
    """The socket, with its keys and its counts of bytes."""

    def __init__(
        self, folder: HubFolder, stack: ExitStack, listen: Address, advertise: str | None
    ) -> None:
        self._folder, keys = folder, folder.read_keys()
        assert keys
        authenticator = ThreadAuthenticator()
        authenticator.start()
        stack.callback(authenticator.stop)
        authenticator.configure_curve_callback(
            "*", _OnlyKey(zmq.curve_public(keys.site_secret.encode()))
        )
        self._socket = socket = open_socket(zmq.ROUTER)
        stack.callback(socket.close, _LAST_WORDS_MS)
        socket.curve_server, socket.curve_secretkey = True, keys.hub_secret.encode()
        socket.router_mandatory = True
        try:
            # ZeroMQ would take a name for that of an interface.
            socket.ipv6 = ":" in (host := numeric_host(listen.host))
            socket.bind(f"tcp://{Address(host, listen.port)}")
        except (zmq.ZMQError, OSError) as error:
            cause = os.strerror(error.errno or 0) if isinstance(error, zmq.ZMQError) else error
            raise SetupError(f"the hub cannot listen at {listen}: {cause}") from error
        bound = Address.parse(socket.getsockopt_string(zmq.LAST_ENDPOINT).removeprefix("tcp://"))
        self.code = folder.publish_code(listen._replace(port=bound.port), advertise)
        self._unfinished: dict[bytes, Assembler] = {}
        self._outboxes: dict[bytes, Outbox] = {}
        self._received = self._sent = 0

    def send(self, peer: bytes, parcel: Parcel) -> bool:
        self._outboxes.setdefault(peer, Outbox(self._socket, peer)).add(parcel)
        return self._send_some(peer)

    def _send_some(self, peer: bytes) -> bool:
        try:
            self._sent += self._outboxes[peer].send_some()
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            self._unfinished.pop(peer, None)
            del self._outboxes[peer]
            return False
        return True

    def pass_to(self, hubs: _Hubs) -> None:
        """All that has come, so that no site is judged late while its answer waits here."""
        busy = [peer for peer, outbox in self._outboxes.items() if outbox]
        for peer in busy:
            sent = self._sent
            if self._send_some(peer) and self._sent > sent:  # so the site is still reading
                hubs.serving(peer).note_progress(peer, time.monotonic())
        self._socket.poll(round(1000 * (BUSY_POLL_S if busy else PROBE_EVERY_S)))
        with suppress(zmq.Again):
            while True:
                sender, frame, *_ = self._socket.recv_multipart(zmq.NOBLOCK, copy=False)
                self._pass_piece(hubs, sender.bytes, frame, time.monotonic())

    def write_status(self, hub: Hub) -> HubStatus:
        status = hub.status()
        status.bytes_received, status.bytes_sent = self._received, self._sent
        self._folder.write_status(status)
        return status

    def _pass_piece(self, hubs: _Hubs, peer: bytes, frame: zmq.Frame, now: float) -> None:
        self._received += bytes_on_the_wire(piece := frame.buffer)
        hub = hubs.serving(peer)
        hub.note_progress(peer, now)
        assembler = self._unfinished.pop(peer, None) or Assembler(FromSite)
        try:
            if parcel := assembler.add(piece, hub.most_bytes(peer)):
                hub = hubs.serving(peer, parcel.message)
                address = frame.get("Peer-Address") if isinstance(parcel.message, Join) else None
                hub.hear(peer, parcel, now, str(address) if address else None)
            else:
                self._unfinished[peer], stored = assembler, assembler.stored
                if stored and not stored % (PIECES_TO_CONFIRM * PIECE_BYTES):
                    self.send(peer, Parcel(Stored(stored)))
        except (ValueError, LookupError, TypeError) as error:
            hub.turn_away(peer, str(error))
