"""The built-in compression methods: their options, and all that others need to know of them.

Plain dataclasses: the service checks them without torch, and the library without pydantic.
"""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from gsbp_ray.errors import SetupError

DEFAULT_RATIO = 100.0
MAX_RATIO = 100_000.0
IMPORT_PATH = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*:[A-Za-z_]\w*", re.ASCII)


def require_number(
    name: str, value: Any, low: float, high: float, *, whole: bool = False, otherwise: str = ""
) -> None:
    kind = int if whole else (int, float)
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:
        noun = "a whole number" if whole else "a number"
        allowed = f"{noun} from {low:g} to {high:g}{otherwise and f' or {otherwise}'}"
        raise SetupError(f"{name} must be {allowed}, not {value!r}")


def _require_one_of(name: str, value: Any, *choices: Any) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise SetupError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


@dataclass(frozen=True)
class NoOptions:
    pass


@dataclass(frozen=True)
class GsbpOptions:
    temperature: float = 0.3
    likelihood: bool = True
    prior: bool = True
    restraint: bool = True
    shared_momentum: bool = True

    def __post_init__(self) -> None:
        require_number("temperature", self.temperature, 0, 10)
        for name in ("likelihood", "prior", "restraint", "shared_momentum"):
            _require_one_of(name, getattr(self, name), True, False)


@dataclass(frozen=True)
class GsbpPlainOptions:
    refresh_every: int | None = None
    prior_decay: float = 0.9

    def __post_init__(self) -> None:
        if self.refresh_every is not None:
            require_number("refresh_every", self.refresh_every, 2, 1e9, whole=True)
        require_number("prior_decay", self.prior_decay, 0.01, 1)


@dataclass(frozen=True)
class DgcOptions:
    momentum: float | None = None
    warmup_steps: int = 0
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        if self.momentum is not None:
            require_number("momentum", self.momentum, 0, 0.999)
        require_number("warmup_steps", self.warmup_steps, 0, 1e9, whole=True)
        if self.clip_norm is not None:
            require_number("clip_norm", self.clip_norm, 1e-9, 1e9)


@dataclass(frozen=True)
class PrecisionOptions:
    precision: Literal["fp32", "bf16"] = "fp32"

    def __post_init__(self) -> None:
        _require_one_of("precision", self.precision, "fp32", "bf16")


@dataclass(frozen=True)
class DilocoOptions:
    outer_lr: float = 0.7
    outer_momentum: float = 0.9
    precision: Literal["fp32", "bf16", "int4"] = "fp32"
    fragments: int = 1
    overlap: int = 0
    keep_local: float = 0.0

    def __post_init__(self) -> None:
        require_number("outer_lr", self.outer_lr, 1e-6, 10)
        require_number("outer_momentum", self.outer_momentum, 0, 0.999)
        _require_one_of("precision", self.precision, "fp32", "bf16", "int4")
        require_number("fragments", self.fragments, 1, 10_000, whole=True)
        require_number("overlap", self.overlap, 0, 1e6, whole=True)
        require_number("keep_local", self.keep_local, 0, 0.99)


@dataclass(frozen=True)
class SparselocoOptions:
    period: int = 15
    outer_lr: float = 1.0
    error_decay: float = 0.95

    def __post_init__(self) -> None:
        require_number("period", self.period, 1, 1e6, whole=True)
        require_number("outer_lr", self.outer_lr, 1e-6, 10)
        require_number("error_decay", self.error_decay, 0, 1)


@dataclass(frozen=True)
class MethodFacts:
    implementation: str  # module:Class in gsbp_ray.compression
    options: Any = NoOptions
    takes_ratio: bool = True
    overlaps_backward: bool = False  # it runs in DDP, bucket by bucket
    takes_plan: bool = False  # `every`, `delay` and ratio="auto"
    # A method on weights exchanges in rounds. In one phase, every payload goes to all replicas.
    # In two, each replica reduces a share and sends the result back, unless there are only two.
    round_phases: int = 0
    # What a method on gradients waits for, one after the other. An all-reduce passes round the
    # ring twice, and an all-gather once; the ranks' status takes an all-reduce of its own.
    ring_passes: int = 4
    all_to_alls: int = 0


METHODS = {
    "gsbp": MethodFacts(
        "gsbp.method:Gsbp",
        GsbpOptions,
        takes_plan=True,
        round_phases=2,
    ),
    "gsbp-plain": MethodFacts("baselines.gsbp_plain:GsbpPlain", GsbpPlainOptions),
    "dense": MethodFacts(
        "baselines.cast:Dense", takes_ratio=False, overlaps_backward=True, ring_passes=2
    ),
    "fp16": MethodFacts(
        "baselines.cast:Fp16", takes_ratio=False, overlaps_backward=True, ring_passes=2
    ),
    "bf16": MethodFacts(
        "baselines.cast:Bf16", takes_ratio=False, overlaps_backward=True, ring_passes=2
    ),
    "topk": MethodFacts("baselines.topk:TopK", ring_passes=3),
    "dgc": MethodFacts("baselines.dgc:Dgc", DgcOptions, ring_passes=3),
    "randomk": MethodFacts("baselines.randomk:RandomK"),
    "qsgd": MethodFacts("baselines.qsgd:Qsgd", ring_passes=3),
    "signsgd": MethodFacts(
        "baselines.signsgd:SignSgd", takes_ratio=False, ring_passes=3, all_to_alls=1
    ),
    "powersgd": MethodFacts("baselines.powersgd:PowerSgd", PrecisionOptions),
    "local-sgd": MethodFacts("baselines.local_sgd:LocalSgd", PrecisionOptions, round_phases=2),
    "diloco": MethodFacts("baselines.diloco:Diloco", DilocoOptions, round_phases=2),
    "sparseloco": MethodFacts("baselines.sparseloco:Sparseloco", SparselocoOptions, round_phases=1),
}


def facts_of(method: object) -> MethodFacts:
    """Of a built-in method's name. Anything else is a user's own method."""
    own = MethodFacts(implementation="")
    return METHODS.get(method, own) if isinstance(method, str) else own


def require_method_name(method: str) -> None:
    if method not in METHODS and not IMPORT_PATH.fullmatch(method):
        raise SetupError(
            f"unknown method {method!r}: use one of {', '.join(METHODS)}, or package.module:Class"
        )


def parse_options(method: str, options: Mapping[str, Any]) -> Any:
    """The checked options of a built-in method."""
    known = [field.name for field in dataclasses.fields(METHODS[method].options)]
    for name in options:
        if name not in known:
            offered = f"it takes {', '.join(known)}" if known else "it takes none"
            raise SetupError(f"{method} has no option {name!r}: {offered}")
    return METHODS[method].options(**options)
