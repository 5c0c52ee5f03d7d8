"""How parcels cross a ZeroMQ socket. Large ones go in pieces, so that their progress shows."""

import math
from collections import deque
from collections.abc import Iterator
from functools import cache
from socket import AF_INET, SOCK_STREAM, getaddrinfo
from typing import Any

import msgspec
import zmq

from gsbp_ray import __version__
from gsbp_ray.exchange.hub.protocol.messages import Answer, Entry, Message, Parcel
from gsbp_ray.records import file_bytes
from gsbp_ray.records.file_bytes import FileBytes, chunks_of

PROTOCOL = 2
PIECE_BYTES, _PIECES_ON_THEIR_WAY = 2**18, 8
# Of a large upload, a site sends only so much ahead of what the hub has stored.
BYTES_AHEAD, PIECES_TO_CONFIRM = 2**23, 4
# How soon to look again whether an outbox can send.
BUSY_POLL_S = 0.001
# ZeroMQ drops a connection that sends a longer one. It leaves room to describe a large model.
MAX_MESSAGE_BYTES = 2**24
_HEARTBEAT_MS, _SILENCE_MS = 2_000, 15_000


@cache
def own_version() -> str:
    return f"gsbp-ray {__version__} (protocol {PROTOCOL})"


def open_socket(kind: int) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.maxmsgsize, socket.linger = MAX_MESSAGE_BYTES, 0
    # No limit: the hub sends only a little ahead of what a site has confirmed, and a socket whose
    # queue is full stops answering the heartbeats.
    socket.sndhwm = socket.rcvhwm = 0
    # These find a link that has gone dark, and keep a NAT's mapping alive.
    socket.heartbeat_ivl, socket.heartbeat_timeout = _HEARTBEAT_MS, _SILENCE_MS
    return socket


def numeric_host(host: str) -> str:
    """Its IPv4 address, or else its IPv6 one. ZeroMQ looks for one kind only."""
    found = sorted(getaddrinfo(host, None, type=SOCK_STREAM), key=lambda each: each[0] != AF_INET)
    return str(found[0][4][0])


def pieces_of(parcel: Parcel) -> Iterator[bytes | memoryview]:
    """The first has the message and the body's size. The others are the body's bare bytes."""
    size, chunks = len(parcel.body), chunks_of(parcel.body, PIECE_BYTES)
    yield msgspec.msgpack.encode((parcel.message, size, next(chunks, b"")))
    yield from chunks


class Outbox:
    """The pieces for one connection. ZeroMQ would hold a whole file, so it gets a few at once."""

    def __init__(self, socket: zmq.Socket[bytes], *address: bytes) -> None:
        self._socket, self._address = socket, address
        self._waiting: deque[Iterator[bytes | memoryview]] = deque()
        self._on_their_way: deque[zmq.MessageTracker] = deque()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, parcel: Parcel) -> None:
        self._waiting.append(pieces_of(parcel))

    def send_some(self, most_bytes: float = math.inf) -> int:
        """Returns the bytes."""
        sent, trackers = 0, self._on_their_way
        while self._waiting and sent < most_bytes:
            while trackers and trackers[0].done:
                trackers.popleft()
            if len(trackers) >= _PIECES_ON_THEIR_WAY:
                break
            if (piece := next(self._waiting[0], None)) is None:
                self._waiting.popleft()
                continue
            # A view of a body that is in memory anyway takes no room.
            is_copy, frames = isinstance(piece, bytes), [*self._address, piece]
            if len(piece) < PIECE_BYTES:
                self._socket.send_multipart(frames)
            elif tracker := self._socket.send_multipart(frames, copy=False, track=is_copy):
                trackers.extend([tracker] * is_copy)
            sent += bytes_on_the_wire(piece)
        return sent


def bytes_on_the_wire(piece: bytes | memoryview) -> int:
    """With what CURVE and ZeroMQ add."""
    return len(piece) + 33 + (2 if len(piece) + 33 < 256 else 9)


@cache
def _decoder_of(messages: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(tuple[messages, int, memoryview])


class Assembler:
    """Joins the pieces that come over one connection."""

    def __init__(self, messages: Any) -> None:
        """`messages` is the union of those that may come."""
        self._decoder = _decoder_of(messages)
        self._message: Message | None = None
        self._body: bytearray | FileBytes = bytearray()
        self._size = self._filled = 0

    def add(self, piece: bytes | memoryview, most_bytes: int) -> Parcel | None:
        """The parcel, once it is whole. Raises `ValueError` for anything that is not one."""
        part = piece if self._message else self._begin(piece, most_bytes)
        assert self._message
        if (filled := self._filled + len(part)) > self._size:
            raise ValueError("a message's body is longer than it has said")
        self._filled = filled
        if isinstance(self._body, FileBytes):
            self._body.file.write(part)
        else:
            self._body += part
        if filled < self._size:
            return None
        whole, self._message, self._body = Parcel(self._message, self._body), None, bytearray()
        return whole

    @property
    def stored(self) -> int:
        """The bytes so far of a body that goes to a file."""
        return self._filled if isinstance(self._body, FileBytes) else 0

    def _begin(self, piece: bytes | memoryview, most_bytes: int) -> memoryview:
        try:
            message, size, part = self._decoder.decode(piece)
        except (msgspec.DecodeError, RecursionError) as error:  # no ValueError in msgspec 0.19
            raise ValueError(f"a message is not valid: {error}") from error
        if size > most_bytes:
            raise ValueError(f"a message of {size:,} bytes is over the limit of {most_bytes:,}")
        is_held = size <= file_bytes.MOST_HELD or _has_records(message)
        self._message, self._size, self._filled = message, size, 0
        self._body = bytearray() if is_held else FileBytes()
        return part


def _has_records(message: Message) -> bool:
    return isinstance(message, Answer) or (isinstance(message, Entry) and message.kind == "round")
