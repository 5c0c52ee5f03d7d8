"""Files under one folder, on a disk or an object store. Each appears whole or not at all."""

import errno
import os
import posixpath
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import TypeVar

from pyarrow import fs
from pydantic import BaseModel, ValidationError

from gsbp_ray.records.file_bytes import Content, chunks_of
from gsbp_ray.runs.store.s3_uploads import LEAST_BYTES_IN_PARTS, abort_uploads

DRAFTS = "." + 16 * "[0-9a-f]"  # the names of files that are being written

Record = TypeVar("Record", bound=BaseModel)
Parsed = TypeVar("Parsed")

_READS_OF_A_TORN_FILE = 3


class DamagedFileError(ValueError):
    pass


def poll_interval_s(filesystem: fs.FileSystem) -> float:
    """The least time between two looks at a run. An object store charges for each request."""
    return 0 if filesystem.type_name == "local" else 10


class Files:
    def __init__(self, filesystem: fs.FileSystem, path: str) -> None:
        self.filesystem, self.path = filesystem, path
        self.poll_interval_s = poll_interval_s(filesystem)
        self._is_local = filesystem.type_name == "local"
        self._is_s3, self._unfinished = filesystem.type_name == "s3", set[str]()

    def create(self) -> None:
        """Nothing else makes the folder, so one that was deleted or is not mounted stays away."""
        if self._is_local:
            os.makedirs(self.path, exist_ok=True)

    def exists(self, name: str) -> bool:
        return self.filesystem.get_file_info(f"{self.path}/{name}").type == fs.FileType.File

    def names_in(self, name: str) -> list[str]:
        selector = fs.FileSelector(f"{self.path}/{name}", allow_not_found=True)
        names = (entry.base_name for entry in self.filesystem.get_file_info(selector))
        return sorted(name for name in names if not name.startswith("."))

    def read(self, name: str) -> bytes | None:
        try:
            with self.filesystem.open_input_file(f"{self.path}/{name}") as file:
                return file.read()
        except FileNotFoundError:
            return None

    def read_pieces(self, name: str) -> Iterator[bytes]:
        """An object store answers for each piece anew, so this raises if the file was replaced."""
        before = self._version(name)
        with self.filesystem.open_input_stream(f"{self.path}/{name}") as stream:
            piece = stream.read(2**20)
            while following := stream.read(2**20):
                yield piece
                piece = following
        if not self._is_local and self._version(name) != before:
            raise OSError(f"{self.path}/{name} was replaced while it was read")
        yield piece

    def read_parsed(self, name: str, parse: Callable[[bytes], Parsed]) -> Parsed | None:
        """A file that is replaced between the request for its size and the read comes cut short."""
        for _ in range(_READS_OF_A_TORN_FILE):
            try:
                return None if (content := self.read(name)) is None else parse(content)
            except ValidationError as error:
                problem = error.errors()[0]["msg"]
                time.sleep(0.05)
        raise DamagedFileError(f"{self.path}/{name} is damaged: {problem}")

    def read_record(self, name: str, kind: type[Record]) -> Record | None:
        return self.read_parsed(name, kind.model_validate_json)

    def _version(self, name: str) -> tuple[int | None, int | None]:
        info = self.filesystem.get_file_info(f"{self.path}/{name}")
        return info.size, info.mtime_ns

    def write(self, name: str, *parts: Content, durable: bool = False, mode: int = 0o666) -> None:
        """A `durable` file outlives a power cut too."""
        target, chunks = f"{self.path}/{name}", chain.from_iterable(map(chunks_of, parts))
        if not self._is_local:
            self._upload(target, chunks, sum(map(len, parts)))
            return
        # An object store shows a file once it is complete; on a disk that takes a rename.
        draft = posixpath.join(posixpath.dirname(target), f".{secrets.token_hex(8)}")
        try:
            if not os.path.isdir(self.path):
                raise FileNotFoundError(errno.ENOENT, "The run's folder is gone")
            os.makedirs(posixpath.dirname(target), exist_ok=True)
            with open(draft, "wb", opener=partial(os.open, mode=mode)) as file:
                file.writelines(chunks)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(draft, target)
        except OSError as error:
            with suppress(OSError):
                os.remove(draft)
            raise OSError(error.errno, error.strerror, target) from error

    def _upload(self, target: str, chunks: Iterator[bytes | memoryview], size: int) -> None:
        try:
            with self.filesystem.open_output_stream(target) as stream:
                for chunk in chunks:
                    stream.write(chunk)
        except OSError:
            if self._is_s3 and size >= LEAST_BYTES_IN_PARTS:
                self._unfinished.add(target)
            raise
        finally:  # while S3 is away, a later write does it
            for path in self._unfinished.copy():
                if abort_uploads(self.filesystem, path):
                    self._unfinished.discard(path)

    def write_record(self, name: str, record: BaseModel, durable: bool = False) -> None:
        text = record.model_dump_json(indent=2, round_trip=True)  # without computed fields
        self.write(name, f"{text}\n".encode(), durable=durable)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_file(f"{self.path}/{name}")

    def remove_folder(self, name: str = "") -> None:
        if self._is_s3:  # a process that was killed in mid-upload has left its parts
            abort_uploads(self.filesystem, f"{self.path}/{name}".rstrip("/") + "/")
        with suppress(FileNotFoundError):
            self.filesystem.delete_dir(f"{self.path}/{name}".rstrip("/"))
