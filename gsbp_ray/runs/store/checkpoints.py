"""Checkpoints as files: one for each rank, and a manifest that commits them."""

import json
import re
import zlib

from gsbp_ray.errors import SetupError
from gsbp_ray.records.file_bytes import Content, crc32_of
from gsbp_ray.records.run import CHECKPOINT_FORMAT, Manifest
from gsbp_ray.runs.store.files import Files


class DamagedCheckpointError(Exception):
    pass


def checkpoint_name(step: int, attempt: int) -> str:
    """With the attempt, so that repeating a step never writes into a committed checkpoint."""
    return f"{attempt:04d}-{step:010d}"


def attempt_of(name: str) -> int:
    return int(name.partition("-")[0])


def step_of(name: str) -> int:
    return int(name.partition("-")[2])


class CheckpointStore:
    def __init__(self, files: Files) -> None:
        self._files = files

    def committed(self) -> list[str]:
        """The latest written first."""
        return [name for name in self._names() if self._files.exists(_manifest(name))]

    def write_part(self, name: str, rank: int, content: Content) -> int:
        """Returns the checksum."""
        self._files.write(_part(name, rank), content, durable=True)
        return crc32_of(content)

    def remove_part(self, name: str, rank: int) -> None:
        self._files.remove(_part(name, rank))

    def read_part(self, name: str, rank: int, manifest: Manifest) -> bytes:
        content = self._files.read(_part(name, rank))
        if content is None or zlib.crc32(content) != manifest.checksums[rank]:
            problem = "is missing" if content is None else "does not match its checksum"
            raise DamagedCheckpointError(f"{_part(name, rank)} {problem}")
        return content

    def commit(self, name: str, manifest: Manifest, keep: int, keep_best: bool = False) -> None:
        self._files.write_record(_manifest(name), manifest, durable=True)
        committed = self.committed()
        kept = committed[:keep]
        if keep_best:
            kept += [n for n in committed if self._has_score(n, manifest.best_score)][:1]
        for other in self._names():
            if other not in kept and _order(other) < _order(name):
                self._files.remove(_manifest(other))  # first: half a checkpoint must not count
                self._files.remove_folder(f"checkpoints/{other}")

    def set_aside(self, name: str) -> None:
        """A damaged checkpoint must not take the place of a sound one in the retention."""
        self._files.remove(_manifest(name))

    def read_manifest(self, name: str) -> Manifest:
        try:
            document = json.loads(self._files.read(_manifest(name)) or b"")
            if document["format"] == CHECKPOINT_FORMAT:
                return Manifest.model_validate(document)
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpointError(f"{_manifest(name)} is not readable") from error
        raise SetupError(
            f"the checkpoint of step {step_of(name)} has format {document['format']}, "
            f"and this release of gsbp-ray reads format {CHECKPOINT_FORMAT}"
        )

    def _has_score(self, name: str, score: float | None) -> bool:
        try:
            return score is not None and self.read_manifest(name).last.score == score
        except DamagedCheckpointError:
            return False

    def _names(self) -> list[str]:
        names = (n for n in self._files.names_in("checkpoints") if re.fullmatch(r"\d+-\d+", n))
        return sorted(names, key=_order, reverse=True)


def _order(name: str) -> list[int]:
    return [int(part) for part in name.split("-")]


def _manifest(name: str) -> str:
    return f"checkpoints/{name}/manifest.json"


def _part(name: str, rank: int) -> str:
    return f"checkpoints/{name}/rank-{rank}.pt"
