"""Keeps what a job reads and imports to the folders and modules that the operator named."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from gsbp_ray.errors import SetupError

DataRoots = Sequence[str] | None  # None allows any path


def is_address(path: str) -> bool:
    return path.lower().startswith("s3://")


def as_root(given: Path) -> str:
    """From a flag. As a path, an address has lost one of its slashes."""
    is_of_objects = given.parts[:1] == ("s3:",)
    return str(given).replace("/", "//", 1) if is_of_objects else str(given.expanduser().absolute())


def allows_address(address: str, roots: DataRoots) -> bool:
    """It must lie under a root, and have that root's options, which may name another server."""
    own = urlsplit(address)
    parts = PurePosixPath(unquote(own.path) or "/")
    under = (urlsplit(root) for root in roots or () if is_address(root))
    return roots is None or any(
        (root.netloc, root.query) == (own.netloc, own.query)
        and parts.is_relative_to(unquote(root.path) or "/")
        and ".." not in parts.parts
        for root in under
    )


def is_allowed(path: Path, roots: DataRoots) -> bool:
    if roots is None:
        return True
    real = Path(os.path.realpath(path))
    return any(real.is_relative_to(os.path.realpath(root)) for root in _folders(roots))


def refusal(path: str | Path, roots: DataRoots, field: str = "data") -> SetupError:
    kind = "script" if field.startswith("script") else "data"
    allowed = ", ".join(roots) if roots else f"the service was started with no --{kind}-root"
    return SetupError(f"{path} lies outside the {kind} roots ({allowed})")


def candidates(path: str, roots: DataRoots, field: str = "data") -> list[Path]:
    """Where a path may point: from the working directory, or from a data root."""
    if is_address(path):
        raise SetupError(
            f"{field}: only text is read from s3://; copy or mount {path} on each node"
        )
    given = Path(path)
    if given.parts[:1] == ("~",):
        given = given.expanduser()
    places = dict.fromkeys([given.absolute(), *(Path(root, given) for root in _folders(roots))])
    if allowed := [place for place in places if is_allowed(place, roots)]:
        return allowed
    raise refusal(path, roots, field)


def locate(field: str, path: str, roots: DataRoots) -> Path:
    """The first of the candidates that exists."""
    places = candidates(path, roots, field)
    for place in places:
        if place.exists():
            return place
    looked = " or ".join(map(str, places))
    raise SetupError(f"{field}: there is no {looked} on {socket.gethostname()}")


def require_allowed(path: Path, roots: DataRoots) -> Path:
    if not is_allowed(path, roots):
        raise refusal(path, roots)
    return path


def allows_module(name: str, modules: Sequence[str]) -> bool:
    """Whether package.module:name lies in one of these modules or packages."""
    return any(f"{name.partition(':')[0]}.".startswith(f"{module}.") for module in modules)


def _folders(roots: DataRoots) -> list[str]:
    return [root for root in roots or () if not is_address(root)]
