"""How parcels cross a ZeroMQ socket. Large ones go in pieces, so that their progress shows."""

from collections.abc import Iterator
from functools import cache
from socket import AF_INET, SOCK_STREAM, getaddrinfo
from typing import Any

import msgspec
import zmq

from gsbp_ray import __version__
from gsbp_ray.exchange.hub.protocol.messages import Message, Parcel

PROTOCOL = 2
PIECE_BYTES = 2**18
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


def pieces_of(parcel: Parcel) -> Iterator[bytes]:
    body, message = memoryview(parcel.body), parcel.message
    for start in range(0, max(len(body), 1), PIECE_BYTES):
        piece = None if start else message, len(body), body[start : start + PIECE_BYTES]
        yield msgspec.msgpack.encode(piece)


def bytes_on_the_wire(piece: bytes) -> int:
    """With what CURVE and ZeroMQ add."""
    return len(piece) + 33 + (2 if len(piece) + 33 < 256 else 9)


@cache
def _decoder_of(messages: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(tuple[messages | None, int, bytes])


class Assembler:
    """Joins the pieces that come over one connection."""

    def __init__(self, messages: Any) -> None:
        """`messages` is the union of those that may come."""
        self._decoder = _decoder_of(messages)
        self._message: Message | None = None
        self._parts: list[bytes] = []
        self._filled = 0

    def add(self, piece: bytes, most_bytes: int) -> Parcel | None:
        """The parcel, once it is whole. Raises `ValueError` for anything that is not one."""
        try:
            message, size, part = self._decoder.decode(piece)
        except (msgspec.DecodeError, RecursionError) as error:  # no ValueError in msgspec 0.19
            raise ValueError(f"a message is not valid: {error}") from error
        if message is not None:
            self._message, self._parts, self._filled = message, [], 0
        self._filled += len(part)
        if max(size, self._filled) > most_bytes:
            raise ValueError(f"a message of {size:,} bytes is over the limit of {most_bytes:,}")
        if self._message is None:
            raise ValueError("a piece came without its message")
        self._parts.append(part)
        if self._filled < size:
            return None
        whole, self._message, self._parts = Parcel(self._message, b"".join(self._parts)), None, []
        return whole
