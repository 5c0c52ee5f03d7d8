"""A run's metrics: all of them in chunks, and an overview of bounded size for charts."""

from collections.abc import Iterable, Iterator, Sequence

from gsbp_ray.records.run import Metric
from gsbp_ray.runs.store.files import DamagedFileError, Files
from gsbp_ray.runs.store.thinning import thin

OVERVIEW_POINTS = 1000


class MetricLog:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._overview: list[Metric] = []
        self._last_step = 0

    def rewind(self, step: int) -> None:
        """Go on after this step. What earlier attempts recorded beyond it will be replaced."""
        self._overview = [metric for metric in self.overview() if metric.step <= step]
        self._last_step = step

    def add(self, attempt: int, metrics: Sequence[Metric]) -> None:
        """An attempt's first record may replace that of the step that it was rewound to."""
        first = min(self._last_step + 1, metrics[0].step)
        name = f"metrics/{attempt:04d}-{first:010d}-{metrics[-1].step:010d}.jsonl"
        overview = [*(metric for metric in self._overview if metric.step < first), *metrics]
        if len(overview) > 2 * OVERVIEW_POINTS:
            overview = thin(overview, OVERVIEW_POINTS)
        self._files.write("overview.jsonl", _as_lines(overview))
        self._files.write(name, _as_lines(metrics))
        self._overview, self._last_step = overview, metrics[-1].step

    def overview(self) -> list[Metric]:
        return self._read("overview.jsonl")

    def read(self, after_step: int = 0) -> Iterator[Metric]:
        """In order of steps. Where a later attempt repeated steps, its records replace the old."""
        chunks = sorted((_parse_chunk_name(name), name) for name in self._files.names_in("metrics"))
        starts: dict[int, int] = {}
        for (attempt, first, _), _ in chunks:
            starts.setdefault(attempt, first)
        for (attempt, first, last), name in chunks:
            end = min((at for later, at in starts.items() if later > attempt), default=last + 1)
            if last > after_step and first < end:
                yield from (
                    m
                    for m in self._read_chunk(f"metrics/{name}", last)
                    if after_step < m.step < end
                )
                # A write that seemed to fail may have worked, and then its steps are there twice.
                after_step = max(after_step, min(last, end - 1))

    def _read_chunk(self, name: str, last_step: int) -> list[Metric]:
        advice = "Delete it, and the other records can be read"
        try:
            metrics = self._files.read_parsed(name, _from_lines)
        except DamagedFileError as error:
            raise DamagedFileError(f"{error}. {advice}") from error
        if metrics is not None and (not metrics or metrics[-1].step < last_step):
            raise DamagedFileError(f"{self._files.path}/{name} is cut short. {advice}")
        return metrics or []

    def _read(self, name: str) -> list[Metric]:
        return self._files.read_parsed(name, _from_lines) or []


def _from_lines(content: bytes) -> list[Metric]:
    return [Metric.model_validate_json(line) for line in content.splitlines()]


def _as_lines(metrics: Iterable[Metric]) -> bytes:
    return "".join(
        f"{metric.model_dump_json(exclude_defaults=True, round_trip=True)}\n" for metric in metrics
    ).encode()


def _parse_chunk_name(name: str) -> list[int]:
    """The attempt, the first step that it covers, and the last."""
    return [int(part) for part in name.removesuffix(".jsonl").split("-")]
