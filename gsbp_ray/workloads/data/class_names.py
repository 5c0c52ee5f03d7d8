"""One name for each class, however its splits and its annotators have spelled it."""

from collections import defaultdict
from collections.abc import Iterable

from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.folders import one_spelling


def class_names(spellings: Iterable[str], spec: DataSpec, findings: Findings) -> dict[str, str]:
    """The name that each spelling stands for. Single letters keep their case: A is not a."""
    groups = defaultdict(list)
    for spelling in dict.fromkeys(spellings):
        name = one_spelling(spelling).strip()
        groups[name if spec.match_case or len(name) == 1 else name.casefold()].append(spelling)
    names: dict[str, str] = {}
    for group in groups.values():
        tidy = sorted({one_spelling(spelling).strip() for spelling in group})
        if len(tidy) > 1:
            findings.warn(
                f"{' and '.join(tidy)} are taken for one class, {tidy[-1]}. "
                "Set data.match_case if they differ."
            )
        names |= dict.fromkeys(group, tidy[-1])
    return names
