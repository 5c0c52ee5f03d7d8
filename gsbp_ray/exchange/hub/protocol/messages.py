"""What sites and a hub say to each other. docs/algorithm.md tells how it fits together.

A message is MessagePack, checked against these types. Its body is a round's records, or weights
as safetensors.
"""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0)]
Rate = Annotated[float, Meta(ge=0, le=1e30)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]


class _Compact(Struct, array_like=True):
    pass


class Message(Struct, tag=True, array_like=True):
    pass


class Parcel(NamedTuple):
    message: Message
    body: bytes = b""


class Plan(_Compact):
    """A round's. The hub tells each one's, and all sites draw its blocks for themselves."""

    ratio: float
    every: Annotated[int, Meta(ge=1)]
    delay: Count
    blocks: int


class RunSetup(Struct):
    """All that a hub knows of a run's model and optimizer."""

    facts: dict[str, list[str]]  # every site must have the same lines under each topic
    names: list[str]
    layouts: list[dict[str, Any]]
    groups: int  # of the optimizer's parameters
    rule: dict[str, Any]
    options: dict[str, Any]
    seed: int
    decisions: list[dict[str, Any]] | None  # None where the hub is to make them
    every: int | None
    delay: int | None


class Progress(_Compact):
    """Of the run, which is as far as its leading site."""

    step: int = 0
    rates: list[Rate] = []
    peak_rate: float = 0
    edited_at: int = -1  # the step of the last edit of the weights; 0 for a load before any step
    amplifies: bool = True
    sites: int = 0
    pace_s: float = 0  # a step of the fastest site, once that is known
    trip_s: float = 0  # a payload's way up and down, on the worst link


class Report(_Compact):
    """Of a site, with each of its answers."""

    steps: Count = 0
    rates: list[Rate] = []
    weight: Annotated[int, Meta(ge=1)] = 1  # its samples in a step, or else its workers
    has_full_batch: bool = True
    step_s: Seconds = 0
    codec_s: Seconds = 0  # for one round
    ping_s: Seconds = 0


# From a site.


class Hello(Message):
    """The first on each connection. Its form and `Refusal`'s stay the same in all releases."""

    version: str


class Ping(Message):
    """The hub sends it back, with a body of that size."""

    reply_bytes: Annotated[int, Meta(ge=0, le=2**24)] = 0


class Join(Message):
    token: Annotated[str, Meta(max_length=64)]  # the same for as long as the process lives
    name: Annotated[str, Meta(max_length=200)]
    setup: RunSetup
    job: str | None  # the spec for those who join with `gsbp join`
    history: str | None  # which run `seen` counts in; None asks for a snapshot
    seen: Count
    checksums: list[int]  # of tensors that a snapshot may leave out if they are the same


class Seen(Message):
    """The site has come to this entry. It also shows that a long download is under way."""

    number: Count


class Answer(Message):
    """The body is the site's residual on the round's blocks; an empty one stands for zeros."""

    round: Count
    draw: int  # a checksum of the blocks
    is_due: bool  # it has taken all the round's steps, and is not merely making way for others
    seen: Count
    since_seen_s: Seconds
    report: Report


class Due(Message):
    """For a round that the site had answered before it was due."""

    round: Count


class Edit(Message):
    """The body has the tensors that the script changed before this step."""

    step: Count


class Finish(Message):
    """The run ends if this site leads it, if all others have finished too, or if it `insists`."""

    steps: Count
    insists: bool


class Weights(Message):
    """The answer to a `Call`."""

    edited: list[int]


class Leave(Message):
    pass


# From the hub.


class Welcome(Message):
    sites: int  # that the run starts with
    has_sites: bool
    job: str | None


class Refusal(Message):
    kind: Literal["setup", "non-finite", "exchange"]
    reason: str


class Admitted(Message):
    life: int  # a number that no other process has had
    site: int  # a number that no other site has now
    sites: int  # that the run starts with


class Awaited(Message):
    """Whether rounds wait for this site from now on."""

    is_awaited: bool


class Call(Message):
    """For all of the site's weights: from the first site at the start, and from all at the end."""

    is_final: bool


class Probe(Message):
    """Needs no answer. Sending it shows whether the connection has closed."""


class Entry(Message):
    """One change of the global weights. Whoever applies them all in order holds the same."""

    number: int
    kind: Literal["round", "edit", "final"]
    progress: Progress
    parts: list[int]  # the lives whose residuals or weights are in it
    opens: list[Plan]
    checksum: int | None = None  # of the global weights before it
    decision: dict[str, Any] | None = None


class Snapshot(Message):
    """The state after an entry. The body has its tensors."""

    history: str
    number: int
    setup: RunSetup
    progress: Progress
    closed: int  # the rounds so far
    open: list[Plan]
    decisions: list[dict[str, Any]]
    is_final: bool


FromSite = Hello | Ping | Join | Seen | Answer | Due | Edit | Finish | Weights | Leave
FromHub = Welcome | Ping | Refusal | Admitted | Awaited | Call | Probe | Entry | Snapshot
