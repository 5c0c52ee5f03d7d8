"""A model with its other files, or a script's files, as a zip that is never whole in memory."""

import io
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gsbp_ray.errors import SetupError
from gsbp_ray.records.run import WhichModel
from gsbp_ray.runs.store.folder import ADAPTER_CONFIG, RunFolder
from gsbp_ray.runs.store.script_files import ScriptFiles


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
    return _zipped({name: folder.files.read_pieces(source) for name, source in sources.items()})


def script_files_as_zip(files: ScriptFiles) -> Iterator[bytes]:
    return _zipped({file.path: files.read_pieces(file.path) for file in files.listed()})


def _zipped(contents: Mapping[str, Iterable[bytes]]) -> Iterator[bytes]:
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for name, pieces in contents.items():
            with archive.open(name, "w", force_zip64=True) as entry:
                for piece in pieces:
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
        if other not in archive.namelist() and Path(path, other).exists():
            raise SetupError(
                f"{path} has another model's {other}, and from_pretrained would mix the two: "
                "take another folder"
            )
        archive.extractall(path)
