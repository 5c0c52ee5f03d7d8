"""Who races, with which fixed settings, and which settings its search may change."""

from typing import Any, NamedTuple

Options = dict[str, Any]


class Contender(NamedTuple):
    options: Options  # where its search starts
    knobs: dict[str, tuple[float, ...]]  # the values that each may take, in the order of the search
    rate_factor: float = 1  # times the workload's rate


_MOMENTUM = {"momentum": (0.4, 0.6, 0.8, 0.9, 0.95)}
_BF16 = {"precision": "bf16"}  # twice the rank, or twice the averages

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
    "gsbp, auto": ("gsbp", {"ratio": "auto"}),
}
# The product's other methods, beside dense and gsbp. Some of them do best without momentum.
_ANY_MOMENTUM = {"momentum": (0, 0.6, 0.8, 0.9, 0.95)}
OTHERS = {
    "dense": Contender({"method": "ddp"}, _ANY_MOMENTUM),
    "gsbp": Contender({"method": "gsbp"}, _ANY_MOMENTUM),
    "dgc": Contender({"method": "dgc"}, _ANY_MOMENTUM),
    "topk": Contender({"method": "topk"}, _ANY_MOMENTUM),
    # Rank 2 falls just short of 100x on the ResNet, and rank 1 would waste a third of the bytes.
    "powersgd": Contender({"method": "powersgd", "ratio": 95} | _BF16, _ANY_MOMENTUM),
    "local-sgd": Contender({"method": "local-sgd"} | _BF16, _ANY_MOMENTUM),
    "qsgd": Contender({"method": "qsgd"}, _ANY_MOMENTUM),
    "signsgd": Contender({"method": "signsgd"}, _ANY_MOMENTUM, 0.02),
    "randomk": Contender({"method": "randomk"}, _ANY_MOMENTUM, 0.05),
    "gsbp-plain": Contender({"method": "gsbp-plain"}, _ANY_MOMENTUM, 0.05),
}
# These are made for long runs, so there they get a second try with their authors' settings.
SECOND_TRIES: dict[str, Options] = {
    "DiLoCo": {"outer_lr": 0.7, "outer_momentum": 0.9},
    "SparseLoCo": {"period": 15, "outer_lr": 1.0, "error_decay": 0.95},
}
