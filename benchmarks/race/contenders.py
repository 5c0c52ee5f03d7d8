"""Who races, with which fixed settings, and which settings its search may change."""

from typing import NamedTuple

from benchmarks.timing import LINKS, Turns
from benchmarks.training import DENSE_START, Options
from benchmarks.workloads.base import ScoredWorkload
from benchmarks.workloads.images import Images
from benchmarks.workloads.text import LargeText, Text


class Contender(NamedTuple):
    options: Options  # where its search starts
    knobs: dict[str, tuple[float, ...]]  # the values that each may take, in the order of the search
    rate_factor: float = 1  # times the workload's rate
    trials: int = 10


_MOMENTUM = {"momentum": (0.4, 0.6, 0.8, 0.9, 0.95)}

AUTO = "gsbp, auto"

RACING = {
    "dense": Contender({"method": "ddp"}, _MOMENTUM),
    # torch's own two are not held to 100x, since so few bytes would gain them no time here.
    "PowerSGD hook": Contender({"method": "ddp powersgd", "rank": 4}, _MOMENTUM),
    "post-local SGD": Contender({"method": "ddp post-local", "period": 16}, _MOMENTUM),
    "DiLoCo": Contender(
        {"method": "diloco", "precision": "int4", "outer_lr": 1.0, "outer_momentum": 0.5},
        {"outer_momentum": (0.1, 0.3, 0.5, 0.7, 0.9), "outer_lr": (0.4, 0.7, 1.0, 1.3)} | _MOMENTUM,
    ),
    "SparseLoCo": Contender(
        {"method": "sparseloco", "period": 8, "outer_lr": 1.0, "error_decay": 0.95},
        {"period": (2, 4, 8, 15), "outer_lr": (0.7, 1.0, 1.4), "error_decay": (0.9, 0.95, 0.99)}
        | _MOMENTUM,
    ),
    # Under a momentum of 0.8 it has none to share.
    "gsbp": Contender({"method": "gsbp", "momentum": 0.9}, _MOMENTUM),
}
# These take over the tuned settings of another, and change only what is given.
VARIANTS = {
    "fp16 hook": ("dense", {"method": "ddp fp16"}),
    "streaming DiLoCo": ("DiLoCo", {"fragments": 2, "overlap": 5, "keep_local": 0.5}),
    # The search looks at quality alone, while a long round trip favours the authors' period.
    "SparseLoCo, H=15": ("SparseLoCo", {"period": 15}),
    AUTO: ("gsbp", {"ratio": "auto"}),
}


class Race(NamedTuple):
    title: str
    workload: type[ScoredWorkload]
    entrants: tuple[str, ...] = (*RACING, *VARIANTS)
    links: tuple[str, ...] = tuple(LINKS)
    seeds: tuple[int, ...] = (1, 2)
    # The opening holds the dense start of torch's methods, and the first two reviews of `auto`.
    turns: Turns = Turns(30, stretches=6, stretch_s=0.5, rehearsal_steps=DENSE_START + 2)
    settings_from: str | None = None  # another race: then only the rate is searched


RACES = {
    "transformer": Race("Small transformer", Text),
    "resnet": Race("ResNet", Images),
    "large": Race(
        "5 M transformer",
        LargeText,
        entrants=(
            "dense",
            "PowerSGD hook",
            "DiLoCo",
            "streaming DiLoCo",
            "SparseLoCo",
            "gsbp",
            AUTO,
        ),
        links=("1 Gbit/s", "100 Mbit/s"),
        seeds=(1,),
        turns=Turns(18, stretches=4, stretch_s=1, rehearsal_steps=2),
        settings_from="transformer",
    ),
}
