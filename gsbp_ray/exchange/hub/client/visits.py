"""What a process says to a hub outside a site's own connection: before it joins, or after."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from gsbp_ray.errors import ExchangeError
from gsbp_ray.exchange.hub.client.access import HubAccess
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.exchange.hub.protocol.join_code import JoinCode
from gsbp_ray.exchange.hub.protocol.link import HubLink, next_parcel, visiting

logger = logging.getLogger(__name__)

Answer = TypeVar("Answer")
_TRY_S, _WARN_EVERY_S, _PATIENCE_TO_END_S = 5, 60, 1


def ask_for_step(access: HubAccess) -> int:
    return _visit(access, lambda _, welcome: welcome.step)


def ask_for_share(access: HubAccess, holds: m.Holds) -> m.Share:
    """It waits for the other sites that the run starts with."""

    def ask(link: HubLink, _: m.Welcome) -> m.Share:
        link.send(m.Parcel(holds))
        while not isinstance(answer := next_parcel(link, _TRY_S).message, m.Share):
            pass  # a probe, which shows that the hub is still there
        return answer

    return _visit(access, ask)


def end_run(code: str, steps: Mapping[int, int], is_for_all: bool = False) -> None:
    """For a script that has succeeded without finishing. `steps` are by optimizer."""
    ends = [m.End(count, is_for_all, optimizer) for optimizer, count in steps.items()]

    def tell(link: HubLink, _: m.Welcome) -> None:
        for message in *ends, m.Ping():
            link.send(m.Parcel(message))
        next_parcel(link, _TRY_S)

    try:
        _visit(HubAccess(code, _PATIENCE_TO_END_S), tell)
    except ExchangeError:
        logger.warning("The hub is gone, as it is once another site has ended the run.")


def _visit(access: HubAccess, talk: Callable[[HubLink, m.Welcome], Answer]) -> Answer:
    answered_at, warn_at = time.monotonic(), 0.0
    while True:
        try:
            with visiting(JoinCode.parse(access.code), _TRY_S) as (link, welcome):
                try:
                    return talk(link, welcome)
                finally:
                    answered_at = time.monotonic()
        except ExchangeError as error:
            if (now := time.monotonic()) - answered_at > access.timeout_s:
                raise ExchangeError(
                    f"there was no hub for {access.timeout_s:g} s: {error}"
                ) from None
            if now > warn_at and access.timeout_s > _TRY_S:
                logger.warning(f"Waiting for the hub: {error}")
                warn_at = now + _WARN_EVERY_S
