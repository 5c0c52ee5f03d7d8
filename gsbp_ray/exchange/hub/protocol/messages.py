"""What sites and a hub say to each other. docs/algorithm.md tells how it fits together.

A message is MessagePack, checked against these types. Its body is a round's records, or weights
as safetensors.
"""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from gsbp_ray.records.file_bytes import Content

Count = Annotated[int, Meta(ge=0)]
Rate = Annotated[float, Meta(ge=0, le=1e30)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]

# Two topics of a run's facts, whose lines begin with a tensor's name.
FROZEN, UNTRAINED = "frozen weights", "weights that no optimizer trains"
SKETCH, SKETCHED_STEPS = 61, 3  # a prime, so that no column of a matrix keeps to one place


class _Compact(Struct, array_like=True):
    pass


class Message(Struct, tag=True, array_like=True):
    """What is checked on arrival. Its class's name travels with it."""


class Parcel(NamedTuple):
    """A message with its body."""

    message: Message
    body: Content = b""


class Plan(_Compact):
    """The plan of one round, which the hub tells. All sites draw its blocks for themselves."""

    ratio: float
    every: Annotated[int, Meta(ge=1)]
    delay: Count
    blocks: int


class RunDescription(Struct):
    """All that a hub knows of a run's model and optimizer."""

    facts: dict[str, list[str]]  # every site must have the same lines under each topic
    names: list[str]
    layouts: list[dict[str, Any]]
    rule: dict[str, Any]
    options: dict[str, Any]
    seed: int
    decisions: list[dict[str, Any]] | None  # None where the hub is to make them
    every: int | None
    delay: int | None
    groups: Count = 1  # of the optimizer's parameters
    most_values: Count = 0  # if all of the model's parameters came to be trained
    later_facts: list[dict[str, list[str]]] = []  # of the sites that added tensors to the run
    aliases: dict[str, str] = {}  # the further names of tied tensors, each with the first


def lines_by_name(run: "RunDescription", topic: str) -> dict[str, str]:
    return {line.partition(" with the checksum ")[0]: line for line in run.facts.get(topic, [])}


class Progress(_Compact):
    """How far the run has come, which is as far as its leading site."""

    step: int = 0
    rates: list[Rate] = []
    peak_rate: float = 0
    edited_at: int = -1  # the step of the last edit of the weights; 0 for a load before any step
    uses_gain: bool = True
    sites: int = 0
    pace_s: float = 0  # a step of the fastest site, once that is known
    trip_s: float = 0  # a payload's way up and down, on the worst link
    survey: tuple[int, bool, bool] = (16, False, False)  # a `Survey`, which starts so
    drift_resets: int = 0  # when it changes, all sites forget their drifts


class Report(_Compact):
    """How a site is doing, which it says with each of its answers."""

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
    """A site asks to take part, on each new connection."""

    token: Annotated[str, Meta(max_length=64)]  # the same for as long as the process lives
    name: Annotated[str, Meta(max_length=200)]
    run: RunDescription
    job: str | None  # the spec for those who join with `gsbp join`
    history: str | None  # which run `seen` counts in; None asks for a snapshot
    seen: Count
    checksums: dict[str, int]  # of tensors that a snapshot may leave out if they are the same
    optimizer: Annotated[int, Meta(ge=0, lt=16)] = 0  # each of a site's has a run of its own
    site: Annotated[int, Meta(ge=0, lt=2**20)] | None = None  # its number, if it has had one
    process: Count = 0  # its id, which tells apart sites on one machine


class Holds(Message):
    """A site asks for its share of the data with this fingerprint. It need not have joined."""

    token: Annotated[str, Meta(max_length=64)]
    data: Annotated[str, Meta(max_length=64)]


class End(Message):
    """A `Finish` for a site that has left, from the process that has seen its script succeed."""

    steps: Count
    is_for_all: bool
    optimizer: Annotated[int, Meta(ge=0, lt=16)]


class Seen(Message):
    """The site has come to this entry. It also shows that a long download is under way."""

    number: Count
    received: Count = 0  # its bytes so far


class Answer(Message):
    """The body is a header and the site's residual on the round's blocks, or empty for zeros."""

    round: Count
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


class Sample(Message):
    """The body has the site's part in the survey that is due at this step."""

    due: Count


class FirstGradients(Message):
    """A sketch of each of a site's first three, which shows whether two have the same batches."""

    sketches: Annotated[
        list[Annotated[list[float], Meta(min_length=SKETCH, max_length=SKETCH)]],
        Meta(min_length=SKETCHED_STEPS, max_length=SKETCHED_STEPS),
    ]


class Loss(Message):
    """The training loss that the site has last logged."""

    value: float


class Buffers(Message):
    """The body has the leading site's, for the hub's model."""


class Grow(Message):
    """The script now trains this. The body has the tensors that the run lacks, by their places."""

    run: RunDescription


class Finish(Message):
    """The run ends if this site leads it, if all others have finished, or if it `is_for_all`."""

    steps: Count
    is_for_all: bool


class Weights(Message):
    """The answer to a `Call`."""

    edited: list[int]


class Leave(Message):
    """The run is to go on without this site."""


# From the hub.


class Welcome(Message):
    """The answer to a `Hello`."""

    sites: int  # that the run starts with
    has_sites: bool
    job: str | None
    step: Count = 0  # that the run has come to


class Share(Message):
    """The answer to `Holds`: so many sites divide those data, and this one has that place."""

    place: Count
    parts: Annotated[int, Meta(ge=1)]


class Refusal(Message):
    """Why a site cannot take part, or can no longer."""

    kind: Literal["setup", "non-finite", "exchange"]
    reason: str


class Admitted(Message):
    """The answer to a `Join`."""

    incarnation: int  # a number that no other process has had
    site: int  # a number that no other site has now
    sites: int  # that the run starts with


class Awaited(Message):
    """Whether rounds wait for this site from now on."""

    is_awaited: bool


class Call(Message):
    """For all of the site's weights: from the first site at the start, and from all at the end."""

    is_final: bool
    with_untrained: bool = False  # of one site, for the hub's model
    known: list[int] = []  # the tensors that the hub has already


class Probe(Message):
    """Needs no answer. Sending it shows whether the connection has closed."""


class Stored(Message):
    """The hub has written so many bytes of the large body that the site is sending."""

    bytes: Count


class Entry(Message):
    """One change of the shared state. Whoever applies them all in order holds the same."""

    number: int
    kind: Literal["round", "edit", "survey", "growth", "final"]
    progress: Progress
    parts: list[int]  # the incarnations whose residuals or weights are in it
    opens: list[Plan]
    checksum: int | None = None  # of the shared weights before it
    decision: dict[str, Any] | None = None
    # A round's body is the parts' mean. With these shares, it is their own records instead, and a
    # part is spared its own, whose CRC-32 it gets.
    shares: list[float] = []
    omitted_checksum: int | None = None
    weights: list[float] = []  # each part's in its `DriftUpdate`, where the data differ
    run: RunDescription | None = None  # with the tensors that it has gained


class Snapshot(Message):
    """The state after an entry. The body has its tensors."""

    history: str
    number: int
    run: RunDescription
    progress: Progress
    closed: int  # the rounds so far
    open: list[Plan]
    decisions: list[dict[str, Any]]
    is_final: bool


_OF_A_MEMBER = Seen | Answer | Due | Edit | Sample | Grow | Finish | Weights | Leave
FromSite = Hello | Ping | Join | Holds | End | FirstGradients | Loss | Buffers | _OF_A_MEMBER
FromHub = (
    Welcome | Share | Ping | Refusal | Admitted | Awaited | Call | Probe | Stored | Entry | Snapshot
)
