"""What a comparison is asked to run."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, model_validator

from gsbp_ray.spec.decisions import AUTO, MAX_DELAY, MAX_EVERY, RoundPlan
from gsbp_ray.spec.fields import Line, Number, Options, Ratio, Section, Whole
from gsbp_ray.spec.job import CompressionSpec, JobSpec
from gsbp_ray.spec.methods import DEFAULT_RATIO, facts_of, require_method_name
from gsbp_ray.spec.reading import field_errors

BASELINE = "dense"
MAX_RUNS = 100


def _known(method: str) -> str:
    require_method_name(method)
    return method


Method = Annotated[Line, Field(max_length=200), AfterValidator(_known)]
Seed = Annotated[Whole, Field(ge=0, lt=2**32)]


class Variant(Section):
    """One way to compress, which is one row of the result."""

    method: Method = "gsbp"
    ratio: Ratio = DEFAULT_RATIO
    every: Whole | None = Field(None, ge=1, le=MAX_EVERY)
    delay: Whole | None = Field(None, ge=0, le=MAX_DELAY)
    options: Options = Field({})

    @classmethod
    def of(cls, compression: "CompressionSpec | Variant") -> "Variant":
        """In the one spelling that equal settings have. Unchecked, as they may be stored ones."""
        method = compression.method
        ratio = compression.ratio if facts_of(method).takes_ratio else 1
        timing = _timing(compression, with_defaults=ratio == AUTO)
        return cls.model_construct(
            method=method, ratio=ratio, options=compression.options, **timing
        )

    @property
    def shown_ratio(self) -> float | Literal["auto"] | None:
        return self.ratio if facts_of(self.method).takes_ratio else None

    @property
    def label(self) -> str:
        ratio = self.shown_ratio
        at = "" if ratio is None else f" at {ratio}" if ratio == AUTO else f" at {ratio:g}x"
        settings = _timing(self, with_defaults=True) | dict(sorted(self.options.items()))
        listed = [f"{name} {_spell(value)}" for name, value in settings.items()]
        return self.method + at + f" ({', '.join(listed)})" * bool(listed)


def _timing(compression: CompressionSpec | Variant, with_defaults: bool) -> dict[str, Any]:
    """`every` and `delay`, where they are set. A fixed ratio's defaults would bind `auto`."""
    return {
        name: steps
        for name, default in RoundPlan._field_defaults.items()
        if (steps := getattr(compression, name)) is not None and (with_defaults or steps != default)
    }


def _spell(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool | None) else str(value)


class ComparisonRequest(Section):
    """A list that is left out is the spec's own value; the seeds are its own and the next two."""

    spec: JobSpec = JobSpec()
    methods: list[Method] | None = Field(None, min_length=1, max_length=MAX_RUNS)
    ratios: list[Ratio] | None = Field(None, min_length=1, max_length=MAX_RUNS)
    seeds: list[Seed] | None = Field(None, min_length=1, max_length=MAX_RUNS)
    target: Number | None = Field(None, ge=-1e12, le=1e12)
    also: list[Variant] = Field([], max_length=MAX_RUNS)

    @model_validator(mode="after")
    def _can_be_run(self) -> Self:
        if self.spec.sites:
            raise ValueError(
                "a comparison's runs must be alike, and sites come and go: leave out sites"
            )
        variants = self.variants()
        if len(variants) == 1:
            raise ValueError(f"name a method to compare with {BASELINE}")
        if self.spec.script and not self.spec.script.score:
            raise ValueError("name the figure to judge by, as script.score with script.goal")
        kind = self.spec.task_facts.scores[0]
        highest = 1 if kind.is_share else 1000
        if not (kind.has_any_scale or self.target is None or 0 < self.target <= highest):
            raise ValueError(f"a target of {kind.title} is from 0 to {highest}")
        if self.spec.cluster.workers == 1:
            raise ValueError("one worker exchanges nothing: set cluster.workers to 2 or more")
        if (runs := len(variants) * len(self.all_seeds())) > MAX_RUNS:
            raise ValueError(f"this makes {runs} runs, and a comparison has at most {MAX_RUNS}")
        for variant in self.also:
            try:
                self.spec_of(variant, 0)
            except ValidationError as error:
                raise ValueError(f"{variant.label}: {field_errors(error)[0][2]}") from error
        return self

    def variants(self) -> list[Variant]:
        own = self.spec.compression
        methods, ratios = [BASELINE, *(self.methods or [own.method])], self.ratios or [own.ratio]
        pairs = ((m, ratio) for m in dict.fromkeys(methods) for ratio in dict.fromkeys(ratios))
        found = [*(self._variant(*pair) for pair in pairs), *map(Variant.of, self.also)]
        return list({variant.label: variant for variant in found}.values())

    def all_seeds(self) -> list[int]:
        usual = [(self.spec.training.seed + more) % 2**32 for more in range(3)]
        return list(dict.fromkeys(self.seeds or usual))

    def with_seeds(self, more: list[int]) -> "ComparisonRequest":
        return ComparisonRequest(**dict(self) | {"seeds": [*self.all_seeds(), *more]})

    def specs(self) -> list[JobSpec]:
        """Seed by seed, so that a slow hour of the cluster hits all methods alike."""
        variants = self.variants()
        return [self.spec_of(variant, seed) for seed in self.all_seeds() for variant in variants]

    def spec_of(self, variant: Variant, seed: int) -> JobSpec:
        own = self.spec.compression
        decisions = own.model_dump()["decisions"] if variant == Variant.of(own) else None
        spec = self.spec.changed("compression", **dict(variant), decisions=decisions)
        if spec.script:  # or a script that names its ratio would have it in every run
            spec = spec.changed("script", overrule_compression=True)
        suffix = f": {variant.label[:80]}, seed {seed}"
        name = self.spec.name[: 200 - len(suffix)] + suffix
        return spec.changed("training", seed=seed).model_copy(update={"name": name})

    def _variant(self, method: str, ratio: float | Literal["auto"]) -> Variant:
        """The spec's options and timing are for its own method. Others cannot choose a ratio."""
        own = self.spec.compression
        if ratio == AUTO and not facts_of(method).takes_plan:
            ratio = DEFAULT_RATIO
        if method != own.method:
            return Variant.of(Variant.model_construct(method=method, ratio=ratio))
        timing = _timing(own, with_defaults=ratio == own.ratio)
        return Variant.of(
            Variant.model_construct(method=method, ratio=ratio, options=own.options, **timing)
        )
