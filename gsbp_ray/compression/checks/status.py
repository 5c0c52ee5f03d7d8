"""How ranks learn that one of them has stopped or diverged, whatever the method.

The first message of every exchange carries each rank's `Status`. A rank that leaves the training
loop sends that same message with `STOPPED`, so that one still training gets an error and not a
hang. A round carries the status in its header, and methods on gradients in an all-reduce of flags.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from functools import partial

import torch
from torch import Tensor

from gsbp_ray.compression.checks.agreement import name_ranks, uneven_steps
from gsbp_ray.compression.checks.deferred_check import DeferredCheck
from gsbp_ray.errors import NonFiniteError, RankMismatchError
from gsbp_ray.transport.channel import Channel, ring_bytes


class Status(IntEnum):
    STEPPING = 0
    STOPPED = 1
    NON_FINITE = 2


# The header's int16 fields. A rank that has stopped sends its step count in the first two.
CHECKSUM, RATE, STATUS = range(3)
HEADER_BYTES = 6
# In the status, as its second byte: the script has edited the weights, or tensors beside them.
EDITED, UNTRAINED_CHANGED = 0x100, 0x200
_FIELD = 2**15
# The all-reduce has a byte for each status, then one for each parameter.
_FLAGS = 3


def flag_bytes(parameters: int, world_size: int) -> float:
    """What `FlagExchange.exchange` sends."""
    return ring_bytes(_FLAGS + parameters, world_size)


def fields_of(header: Iterable[int]) -> tuple[int, ...]:
    """Of one header's bytes."""
    return struct.unpack("<3h", bytes(header))


def write_header(rows: Tensor, *fields: Tensor | int) -> None:
    header = torch.empty(len(fields), dtype=torch.int16, device=rows.device)
    for place, value in zip(header, fields, strict=True):
        place.fill_(value)  # an assignment would make a GPU's host wait
    rows[:, :HEADER_BYTES] = header.view(torch.uint8)


def write_stop(rows: Tensor, steps: int) -> None:
    write_header(rows, *divmod(steps, _FIELD), Status.STOPPED)


def withhold_if_edited(rows: Tensor, is_edited: Tensor | None) -> None:
    """Say so in the headers, and send zeros in place of the edit."""
    if is_edited is not None:
        rows[:, HEADER_BYTES - 1] = is_edited
        rows[:, HEADER_BYTES:].masked_fill_(is_edited, 0)


def raise_flag(rows: Tensor, flag: int) -> None:
    rows[:, HEADER_BYTES - 1] |= flag >> 8


def any_has(flag: int, headers: list[tuple[int, ...]]) -> bool:
    return any(header[STATUS] & flag for header in headers)


class FlagExchange:
    """On a GPU, a call's verdict comes with the next call, or with `flush`."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._verdict = DeferredCheck()

    def flush(self) -> None:
        self._verdict.flush()

    def exchange(
        self, overflowed: Tensor, used: Sequence[bool], scaled: bool, steps: int
    ) -> tuple[bool, Sequence[bool]]:
        """Whether any rank overflowed under a loss scale, and which parameters any rank used."""
        flags = self._flags(Status.STEPPING, len(used), usual=1)
        flags[Status.NON_FINITE] = overflowed
        if not all(used):
            flags[_FLAGS:] = torch.tensor(used)
        self.channel.all_reduce(flags, "max")
        self._verdict.submit(flags, partial(self._check_flags, steps, overflowed, scaled))
        if all(used) and not scaled:
            return False, used  # no answer could change that, so a GPU's host need not wait
        self.flush()
        merged = flags.bool().tolist()
        return merged[Status.NON_FINITE], merged[_FLAGS:]

    def announce_stop(self, parameters: int, steps: int) -> None:
        """Answer `exchange` as a rank that has stopped."""
        self.flush()
        flags = self.channel.all_reduce(self._flags(Status.STOPPED, parameters, usual=0), "max")
        others = {Status.STEPPING: "another rank"} if flags[Status.STEPPING] else {}
        _check({Status.STOPPED: f"rank {self.channel.rank}", **others}, steps, "gradient")

    def _flags(self, status: Status, parameters: int, usual: int) -> Tensor:
        size = (_FLAGS + parameters,)
        flags = torch.full(size, usual, dtype=torch.uint8, device=self.channel.device)
        flags[:_FLAGS].zero_()
        flags[status].fill_(1)
        return flags

    def _check_flags(self, steps: int, overflowed: Tensor, scaled: bool, flags: list[int]) -> None:
        who = {Status(index): "another rank" for index in range(_FLAGS) if flags[index]}
        if scaled:
            who.pop(Status.NON_FINITE, None)
        elif Status.NON_FINITE in who and overflowed:
            who[Status.NON_FINITE] = f"rank {self.channel.rank}"
        _check(who, steps, "gradient")


def check_headers(steps: int, headers: list[tuple[int, ...]]) -> None:
    """Of a round that started in the step after so many."""
    ranks: dict[Status, list[int]] = {}
    for rank, header in enumerate(headers):
        ranks.setdefault(Status(header[STATUS] & 0xFF), []).append(rank)
    counts = {r: headers[r][0] * _FIELD + headers[r][1] for r in ranks.get(Status.STOPPED, [])}
    if counts:
        steps = min(counts.values())
        ranks[Status.STOPPED] = [rank for rank, count in counts.items() if count == steps]
        if len(ranks[Status.STOPPED]) < len(counts):  # the others went on, and then stopped too
            ranks[Status.STEPPING] = [rank for rank, count in counts.items() if count > steps]
    _check({status: name_ranks(named) for status, named in ranks.items()}, steps, "weights")

    others = [r for r, header in enumerate(headers) if header[CHECKSUM] != headers[0][CHECKSUM]]
    if others:
        raise RankMismatchError(
            f"at step {steps + 1}, the draw of {name_ranks(others)} differs from that of rank 0. "
            "Did the ranks load states from different steps or runs?"
        )


def _check(who: Mapping[Status, str], steps: int, exchanged: str) -> None:
    """`who` names the ranks that gave each status."""
    if Status.STOPPED in who and len(who) > 1:
        raise uneven_steps(who[Status.STOPPED], steps)
    if Status.NON_FINITE in who:
        holds = "hold" if exchanged == "weights" else "holds"
        raise NonFiniteError(
            f"the {exchanged} of {who[Status.NON_FINITE]} {holds} inf or NaN at step {steps + 1}: "
            "training has diverged. A lower learning rate usually helps."
        )
