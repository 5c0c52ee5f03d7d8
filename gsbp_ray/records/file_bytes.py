"""Bytes that may be too many for the memory."""

import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import IO

# Up to so many are simply held.
MOST_HELD = 2**25
_CHUNK = 2**22


class FileBytes:
    """The rest of an open file, from `start` on. By default that is a new, temporary one."""

    def __init__(self, file: IO[bytes] | None = None, start: int = 0) -> None:
        self.file, self._start = file or tempfile.TemporaryFile(), start  # noqa: SIM115

    @classmethod
    def of(cls, chunks: Iterable[bytes | memoryview]) -> "FileBytes":
        made = cls()
        made.file.writelines(chunks)
        return made

    @property
    def path(self) -> str:
        """Of the whole file, for as long as this object lives."""
        self.file.flush()
        return f"/dev/fd/{self.file.fileno()}"

    def __len__(self) -> int:
        self.file.flush()
        return os.fstat(self.file.fileno()).st_size - self._start

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(len(self))
        return os.pread(self.file.fileno(), stop - start, self._start + start)

    def __del__(self) -> None:
        self.file.close()


Content = bytes | bytearray | memoryview | FileBytes


def chunks_of(content: Content, size: int = _CHUNK) -> Iterator[bytes | memoryview]:
    whole = content if isinstance(content, FileBytes) else memoryview(content)
    return (whole[start : start + size] for start in range(0, len(whole), size))


def crc32_of(content: Content) -> int:
    return reduce(lambda earlier, chunk: zlib.crc32(chunk, earlier), chunks_of(content), 0)
