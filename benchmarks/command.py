"""The command line that the four questions share."""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Callable, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from benchmarks import saved

# Each takes the data's folder, and returns what is to be saved.
Trials = Mapping[str, Callable[[Path], Any]]

_ARGUMENTS = """
FOLDER holds the data that docs/benchmarks.md lists. A PATTERN picks trials by name, and may have
wildcards. Trials that benchmarks/results/ has already are skipped.
"""


def choose(usage: str | None, trials: Trials) -> tuple[Path, list[str]]:
    """The data's folder and the chosen trials. A mistake is refused before anything runs."""
    parser = ArgumentParser(
        description=f"{usage}\n{_ARGUMENTS}",
        epilog="trials:\n  " + "\n  ".join(trials),
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    given = parser.parse_args()
    if not given.folder.is_dir():
        parser.error(f"{given.folder} is not a folder")
    chosen = []
    for pattern in given.patterns:
        if not (matches := [name for name in trials if fnmatch(name, pattern)]):
            parser.error(f"no trial matches {pattern}; --help lists them")
        chosen += matches
    return given.folder.resolve(), chosen


def run_missing(usage: str | None, suites: Mapping[str, Trials]) -> None:
    """A trial's full name is its suite's, a slash, and its own."""
    trials = {f"{suite}/{name}": run for suite, own in suites.items() for name, run in own.items()}
    folder, chosen = choose(usage, trials)
    for full_name in chosen:
        suite, name = full_name.split("/", 1)
        if name not in saved.load(suite):
            saved.add(suite, name, trials[full_name](folder))
