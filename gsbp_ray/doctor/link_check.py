"""`gsbp doctor --join`: why a connection to a hub fails, or how good it is."""

import time
from collections.abc import Iterator

from gsbp_ray.doctor.check_up import Finding
from gsbp_ray.errors import ExchangeError, SetupError
from gsbp_ray.exchange.hub.protocol.join_code import JoinCode
from gsbp_ray.exchange.hub.protocol.link import HubLink, next_parcel, visiting
from gsbp_ray.exchange.hub.protocol.messages import Parcel, Ping
from gsbp_ray.exchange.hub.protocol.wire import own_version

_CONNECT_S, _TRANSFER_S = 6, 60
# A transfer grows until it takes this long. It shares the link with the run's own rounds.
_LONG_ENOUGH_S, _SIZES = 0.5, (2**16, 2**18, 2**20, 2**22, 2**24)


def check_link(text: str) -> Iterator[Finding]:
    topic = "code"
    try:
        code, topic = JoinCode.parse(text), "hub"
        with visiting(code, _CONNECT_S) as (link, _):
            yield Finding(
                topic=topic,
                ok=True,
                text=f"{code.address} accepts the code, and runs {own_version()}",
            )
            topic = "link"
            ping_s = min(_time(link, 0, 0) for _ in range(3))
            up, down = (_mbit_s(link, ping_s, is_up) for is_up in (True, False))
            figures = f"round trip {1000 * ping_s:,.1f} ms; {up:,.1f} Mbit/s up, {down:,.1f} down"
            yield Finding(topic=topic, ok=True, text=figures)
    except (SetupError, ExchangeError) as error:
        yield Finding(topic=topic, ok=False, text=str(error))


def _mbit_s(link: HubLink, ping_s: float, is_up: bool) -> float:
    for size in _SIZES:
        seconds = _time(link, size * is_up, size * (not is_up))
        if seconds > _LONG_ENOUGH_S + 2 * ping_s:
            break
    return 8e-6 * size / max(seconds - ping_s, seconds / 2)


def _time(link: HubLink, up_bytes: int, down_bytes: int) -> float:
    started = time.perf_counter()
    link.send(Parcel(Ping(down_bytes), bytes(up_bytes)))
    next_parcel(link, _TRANSFER_S)
    return time.perf_counter() - started
