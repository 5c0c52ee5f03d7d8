"""A run's model and the files that go with it, as one zip that is never whole in memory."""

import io
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gsbp_ray.errors import SetupError
from gsbp_ray.records.run import WhichModel
from gsbp_ray.runs.store.folder import ADAPTER_CONFIG, RunFolder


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


def save_file(pieces: Iterable[bytes], path: str | Path) -> None:
    """The file changes only once all of it has come."""
    draft = Path(f"{path}.part")
    try:
        with draft.open("wb") as file:
            file.writelines(pieces)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def save_folder(zipped: Iterable[bytes], path: str | Path) -> None:
    """The folder changes only once all of it has come."""
    with tempfile.TemporaryFile(dir=Path(path).absolute().parent) as draft:
        draft.writelines(zipped)
        archive = zipfile.ZipFile(draft)
        other = "config.json" if ADAPTER_CONFIG in archive.namelist() else ADAPTER_CONFIG
        if Path(path, other).exists():
            raise SetupError(
                f"{path} has another model's {other}, and from_pretrained would mix the two: "
                "take another folder"
            )
        archive.extractall(path)
