"""A run's model and the files that go with it, as one zip that is never whole in memory."""

import io
import zipfile
from collections.abc import Iterator
from typing import Any

from gsbp_ray.runs.folder import RunFolder
from gsbp_ray.spec.records import WhichModel


class _Pipe(io.RawIOBase):
    def __init__(self) -> None:
        self.written = bytearray()

    def write(self, content: Any) -> int:
        self.written += content
        return len(content)

    def take(self) -> bytes:
        taken, self.written = bytes(self.written), bytearray()
        return taken


def as_zip(folder: RunFolder, which: WhichModel) -> Iterator[bytes]:
    sources = {name: name for name in folder.model_file_names() if "/" not in name}
    sources[folder.model_name()] = folder.model_name(which)
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for name, source in sources.items():
            with archive.open(name, "w", force_zip64=True) as entry:
                for piece in folder.files.read_pieces(source):
                    entry.write(piece)
                    yield pipe.take()
    yield pipe.take()
