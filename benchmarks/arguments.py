"""The benchmarks' command lines, so that a mistake is refused before anything is measured."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, RawDescriptionHelpFormatter
from collections.abc import Collection, Sequence
from fnmatch import fnmatch
from pathlib import Path


def parser(usage: str | None) -> ArgumentParser:
    return ArgumentParser(description=usage, formatter_class=RawDescriptionHelpFormatter)


def data_path(usage: str | None) -> str:
    return str(_with_data(usage).parse_args().data)


def data_and_names(usage: str | None, known: Collection[str] = ()) -> list[str]:
    """The data's path, and then the names that follow it, which must be among any known ones."""
    command = _with_data(usage)
    command.add_argument("names", nargs="*", default=[], help="what to measure; all by default")
    given = command.parse_args()
    if known and (unknown := [name for name in given.names if name not in known]):
        command.error(f"{unknown[0]} is not one of: {', '.join(known)}")
    return [str(given.data), *given.names]


def matching(names: Collection[str], patterns: Sequence[str]) -> list[str]:
    """The names that match any of the patterns; all of them without a pattern."""
    for pattern in patterns:
        if not any(fnmatch(name, pattern) for name in names):
            sys.exit(f"No trial matches {pattern}. They are: {'; '.join(names)}")
    return [name for name in names if any(fnmatch(name, p) for p in patterns or "*")]


def _with_data(usage: str | None) -> ArgumentParser:
    command = parser(usage)
    command.add_argument("data", type=_folder, help="the data set's folder")
    return command


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise ArgumentTypeError(f"{text} is not a folder")
    return Path(text).resolve()
