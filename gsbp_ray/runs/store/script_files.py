"""The files that a script has saved in its folder. No name or link leads outside that."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel


class ScriptFile(BaseModel):
    path: str
    size: int


class ScriptFiles:
    def __init__(self, folder: Path) -> None:
        self._root = folder.parent.resolve() / folder.name  # the script may have made it a link

    def listed(self) -> list[ScriptFile]:
        """A link counts if it leads to a file inside. A name that is not UTF-8 is left out."""
        found = []
        for parent, _, names in () if self._root.is_symlink() else os.walk(self._root):
            for path in (os.path.relpath(Path(parent, name), self._root) for name in names):
                with suppress(FileNotFoundError, UnicodeError):
                    path.encode()
                    found.append(ScriptFile(path=path, size=self.locate(path).stat().st_size))
        return sorted(found, key=lambda file: file.path)

    def locate(self, path: str) -> Path:
        """Raises `FileNotFoundError` unless it is a plain file inside."""
        with suppress(OSError, ValueError, RuntimeError):
            found = (self._root / path).resolve(strict=True)
            if found.is_relative_to(self._root) and found.is_file():
                return found
        raise FileNotFoundError(f"the script's folder has no file {path[:200]!r}")

    def read_pieces(self, path: str) -> Iterator[bytes]:
        with self.locate(path).open("rb") as file:
            # A script that is running may have put a link in its place just now.
            if not Path(os.readlink(f"/proc/self/fd/{file.fileno()}")).is_relative_to(self._root):
                raise FileNotFoundError(path)
            yield from iter(lambda: file.read(2**20), b"")
