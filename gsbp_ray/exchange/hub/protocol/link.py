"""A site's one connection, outwards to its hub."""

import socket
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from enum import Enum, auto
from itertools import islice
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from gsbp_ray.errors import ExchangeError, NonFiniteError, SetupError
from gsbp_ray.exchange.hub.protocol.join_code import JoinCode
from gsbp_ray.exchange.hub.protocol.messages import FromHub, Hello, Parcel, Refusal, Stored, Welcome
from gsbp_ray.exchange.hub.protocol.wire import (
    BUSY_POLL_S,
    BYTES_AHEAD,
    MAX_MESSAGE_BYTES,
    Assembler,
    Outbox,
    numeric_host,
    open_socket,
    own_version,
)
from gsbp_ray.records.file_bytes import FileBytes

_CONNECT_TIMEOUT_S, _RETRY_S = 5, 0.2
# One may be chance. A hub closes without a word on keys that are not its own.
_HANDSHAKES_TO_GIVE_UP = 5
_ERRORS = {"setup": SetupError, "non-finite": NonFiniteError, "exchange": ExchangeError}


class LinkEvent(Enum):
    DISCONNECTED = auto()
    PIECE = auto()  # of a parcel that is not whole yet


def error_of(refusal: Refusal) -> Exception:
    return _ERRORS[refusal.kind](refusal.reason)


class HubLink:
    """It connects by itself, again after any break, and says `Hello` each time. For one thread."""

    _socket: zmq.Socket[bytes]
    _monitor: zmq.Socket[bytes]
    _is_refused: bool

    def __init__(self, code: JoinCode, most_bytes: int = MAX_MESSAGE_BYTES) -> None:
        self._code, self._most_bytes = code, most_bytes
        self.greeted_at, self.received = 0.0, 0
        self._has_connected, self._failed_handshakes = False, 0
        self._open()

    def send(self, parcel: Parcel) -> int:
        """Returns the bytes. Without a connection it sends nothing."""
        if not self.is_up:
            return 0
        (outbox := Outbox(self._socket)).add(parcel)
        if not isinstance(parcel.body, FileBytes):
            return outbox.send_some()
        sent = self._stored = 0
        # The monitor has news only once the connection has closed.
        while outbox and not (self._monitor.poll(0) or self._is_refused):
            sent += outbox.send_some(self._stored + BYTES_AHEAD - sent)
            self._socket.poll(round(1000 * BUSY_POLL_S))
            self._early += self._read()
        return sent

    def receive(self, timeout_s: float, wake: int | None = None) -> Iterator[Parcel | LinkEvent]:
        """What has come, once something has. Data in the file descriptor `wake` ends the wait."""
        watched: list[Any] = [self._socket, self._monitor, *([] if wake is None else [wake])]
        timeout_ms = 0 if self._early else round(1000 * timeout_s + 0.5)
        ready = zmq.zmq_poll([(each, zmq.POLLIN) for each in watched], timeout_ms)
        has_closed = any(each is self._monitor for each, _ in ready) and self._follow_monitor()
        while self._early or self._socket.poll(0):
            # One at a time, since its reader may send, which may read on.
            yield from [self._early.popleft()] if self._early else islice(self._read(), 1)
        if has_closed:
            self.close()
            yield LinkEvent.DISCONNECTED
            time.sleep(_RETRY_S)
            self._open()  # a new socket, so that nothing that was queued for the old one goes out

    def trouble(self) -> str:
        """Why there is no connection. It tries one of its own, since ZeroMQ does not say."""
        address = self._code.address
        try:
            socket.create_connection(address, _CONNECT_TIMEOUT_S).close()
        except socket.gaierror:
            return f"the name {address.host} is not known here. {_OTHER_ADDRESS}"
        except ConnectionRefusedError:
            return f"nothing listens at {address}. Is the hub running, and at that address?"
        except OSError as error:
            return (
                f"{address} cannot be reached ({error.strerror or error}). A firewall may block "
                f"the port. {_OTHER_ADDRESS}"
            )
        return f"{address} takes connections, but does not answer as a hub does"

    def close(self, linger_s: float = 0) -> None:
        self.is_up = False
        if not self._socket.closed:
            self._socket.disable_monitor()
            self._monitor.close(0)
            self._socket.close(round(1000 * linger_s))

    def _read(self) -> Iterator[Parcel | LinkEvent]:
        while self._socket.poll(0):
            self.received += len(piece := self._socket.recv())
            parcel = self._assembler.add(piece, self._most_bytes)
            if parcel and isinstance(parcel.message, Stored):
                self._stored = parcel.message.bytes
            else:
                self._is_refused |= bool(parcel and isinstance(parcel.message, Refusal))
                yield parcel or LinkEvent.PIECE

    def _open(self) -> None:
        self._early: deque[Parcel | LinkEvent] = deque()  # which came during an upload
        self._stored, self._is_refused = 0, False
        self.is_up, self._assembler, code = False, Assembler(FromHub), self._code
        self._socket = made = open_socket(zmq.DEALER)
        made.curve_serverkey = code.hub_key
        made.curve_secretkey, made.curve_publickey = code.site_secret, code.site_key
        made.connect_timeout = 1000 * _CONNECT_TIMEOUT_S
        with suppress(OSError):  # ZeroMQ goes on trying the name, and `trouble` tells of it
            made.ipv6 = ":" in numeric_host(code.address.host)
        self._monitor = made.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        )
        made.connect(f"tcp://{code.address}")

    def _follow_monitor(self) -> bool:
        """Returns whether the connection has closed."""
        if recv_monitor_message(self._monitor)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.is_up = self._has_connected = True
            self.greeted_at = time.monotonic()
            self.send(Parcel(Hello(own_version())))
            return False
        self._failed_handshakes += not self._has_connected
        if self._failed_handshakes >= _HANDSHAKES_TO_GIVE_UP:
            raise SetupError(
                f"{self._code.address} does not accept this join code. It is mistyped or of "
                "another hub, or that port is a tunnel with no hub behind it."
            )
        return True


_OTHER_ADDRESS = "If the hub has another address from here, put that after the @ of the code."


@contextmanager
def visiting(code: JoinCode, timeout_s: float) -> Iterator[tuple[HubLink, Welcome]]:
    """A connection that joins nothing."""
    with closing(HubLink(code)) as link:
        welcome = next_parcel(link, timeout_s).message
        assert isinstance(welcome, Welcome)
        yield link, welcome


def next_parcel(link: HubLink, timeout_s: float) -> Parcel:
    deadline = time.monotonic() + timeout_s
    while (left := deadline - time.monotonic()) > 0:
        for arrival in link.receive(left):
            if isinstance(arrival, Parcel):
                if isinstance(arrival.message, Refusal):
                    raise error_of(arrival.message)
                return arrival
    raise ExchangeError(link.trouble())
