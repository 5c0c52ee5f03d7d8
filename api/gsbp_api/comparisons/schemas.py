"""What the comparison routes take and answer."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from gsbp_ray.spec.decisions import AUTO
from gsbp_ray.spec.fields import Line, Number, Ratio, Section, Whole
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.methods import DEFAULT_RATIO, facts_of, require_method_name

BASELINE = "dense"
MAX_RUNS = 100


def _known(method: str) -> str:
    require_method_name(method)
    return method


Method = Annotated[Line, Field(max_length=200), AfterValidator(_known)]
Seed = Annotated[Whole, Field(ge=0, lt=2**32)]
Variant = tuple[str, float | Literal["auto"] | None]  # a method, and its ratio if it takes one


def variant_of(method: str, ratio: float | Literal["auto"]) -> Variant:
    """Beside `gsbp` at `auto`, a method that cannot choose has the default ratio."""
    facts = facts_of(method)
    if ratio == AUTO and not facts.takes_delay:
        ratio = DEFAULT_RATIO
    return method, ratio if facts.takes_ratio else None


def label_of(variant: Variant) -> str:
    method, ratio = variant
    if ratio == AUTO:
        return f"{method} at auto"
    return f"{method} at {ratio:g}x" if ratio else method


class ComparisonRequest(Section):
    """A list that is left out is the spec's own value; the seeds are its own and the next two."""

    spec: JobSpec = JobSpec()
    methods: list[Method] | None = Field(None, min_length=1, max_length=MAX_RUNS)
    ratios: list[Ratio] | None = Field(None, min_length=1, max_length=MAX_RUNS)
    seeds: list[Seed] | None = Field(None, min_length=1, max_length=MAX_RUNS)
    target: Number | None = Field(None, gt=0, le=1000)

    @model_validator(mode="after")
    def _can_be_run(self) -> Self:
        if len(self.variants()) == 1:
            raise ValueError(f"name a method to compare with {BASELINE}")
        if (kind := self.spec.task_facts.scores[0]).is_share and (self.target or 0) > 1:
            raise ValueError(f"a target of {kind.title} is from 0 to 1")
        if self.spec.cluster.workers == 1:
            raise ValueError("one worker exchanges nothing: set cluster.workers to 2 or more")
        if (runs := len(self.variants()) * len(self._seeds())) > MAX_RUNS:
            raise ValueError(f"this makes {runs} runs, and a comparison has at most {MAX_RUNS}")
        return self

    def variants(self) -> list[Variant]:
        own = self.spec.compression
        methods, ratios = [BASELINE, *(self.methods or [own.method])], self.ratios or [own.ratio]
        return list(dict.fromkeys(variant_of(m, ratio) for m in methods for ratio in ratios))

    def specs(self) -> list[JobSpec]:
        """Seed by seed, so that a slow hour of the cluster hits all methods alike."""
        return [self._spec(variant, seed) for seed in self._seeds() for variant in self.variants()]

    def _seeds(self) -> list[int]:
        usual = [(self.spec.training.seed + more) % 2**32 for more in range(3)]
        return list(dict.fromkeys(self.seeds or usual))

    def _spec(self, variant: Variant, seed: int) -> JobSpec:
        (method, ratio), own = variant, self.spec.compression
        changes: dict[str, Any] = {"method": method, "ratio": ratio or 1}
        if method != own.method:
            changes |= {"options": {}, "delay": None, "decisions": None}
        elif ratio != own.ratio:  # a delay of 0 is only the default of a fixed ratio
            changes |= {"delay": own.delay or None, "decisions": None}
        spec = self.spec.changed("compression", **changes)
        suffix = f": {label_of(variant)[-60:]}, seed {seed}"
        name = self.spec.name[: 200 - len(suffix)] + suffix
        return spec.changed("training", seed=seed).model_copy(update={"name": name})


class Estimate(BaseModel):
    mean: float
    margin: float | None  # half of the 95% interval; null with one seed


class Entry(BaseModel):
    """A method at one ratio. Figures are means over its runs that succeeded."""

    label: str
    method: str
    ratio: float | Literal["auto"] | None
    job_ids: list[str]
    succeeded: int
    problem: str | None = None  # why its first failed run failed
    score: Estimate | None = None
    difference: Estimate | None = None  # its score less dense's, seed by seed
    compression_ratio: float | None = None
    bytes_sent: float | None = None
    step_ms: float | None = None
    speedup: float | None = None  # dense's step time over its own
    time_to_target_s: float | None = None  # null unless every run reached it


class ComparisonHead(BaseModel):
    id: str
    name: str
    created_at: datetime
    state: Literal["running", "ended"]
    runs: int
    runs_ended: int


class Comparison(ComparisonHead):
    request: ComparisonRequest
    score_name: str  # accuracy, mAP or eval_loss
    target: float | None
    # If not null, all times and the verdict are projected for this link, and not measured.
    projected_for_mbit: float | None
    entries: list[Entry]
    verdict: str


class ComparisonPage(BaseModel):
    items: list[ComparisonHead]
    next: str | None
