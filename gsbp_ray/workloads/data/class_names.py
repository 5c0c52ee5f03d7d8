"""One name for each class, however its splits and its annotators have spelled it."""

import re
from collections import defaultdict
from collections.abc import Iterable

from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.folders import one_spelling

_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u2060\ufeff\u00ad\u200e\u200f"))
# pandas writes whole numbers so as soon as one cell of their column is empty.
_WHOLE = re.compile(r"(-?\d+)[.,]0+")


def tidy(text: str) -> str:
    """As it looks: with plain, single spaces, and without what cannot be seen."""
    return " ".join(one_spelling(text).translate(_INVISIBLE).split())


def class_key(spelling: str, spec: DataSpec) -> str:
    """Equal for the spellings of one class. Single letters keep their case: A is not a."""
    name = tidy(spelling)
    if whole := _WHOLE.fullmatch(name):
        return whole[1]
    return name if spec.match_case or len(name) == 1 else name.casefold()


def class_names(spellings: Iterable[str], spec: DataSpec, findings: Findings) -> dict[str, str]:
    """The name that each spelling stands for."""
    groups = defaultdict(list)
    for spelling in dict.fromkeys(spellings):
        groups[class_key(spelling, spec)].append(spelling)
    names: dict[str, str] = {}
    for key, group in groups.items():
        *others, name = sorted(set(map(tidy, group)))
        if others and _WHOLE.fullmatch(name):
            name = key
        elif others:
            findings.warn(
                f"{' and '.join([*others, name])} are taken for one class, {name}. "
                "Set data.match_case if they differ."
            )
        names |= dict.fromkeys(group, name)
    return names


def numbers_first(name: str) -> tuple[bool, float, str]:
    """A key to sort by, so that the class 10 is the model's output 10."""
    is_number = re.fullmatch(r"-?\d{1,100}([.,]\d+)?", name)
    return not is_number, float(name.replace(",", ".")) if is_number else 0, name
