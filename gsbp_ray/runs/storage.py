"""The place that holds one folder for each run."""

import os
import re
import secrets
import socket
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from gsbp_ray.errors import SetupError
from gsbp_ray.records.run import Run, now
from gsbp_ray.runs.store.files import poll_interval_s
from gsbp_ray.runs.store.folder import RunFolder

RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}", re.ASCII)


def default_home() -> Path:
    return Path(os.environ.get("GSBP_HOME") or Path.home() / ".gsbp")


def new_run_id() -> str:
    return f"{now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def unshared_storage(storage: str, who: str | None = None) -> str:
    return (
        f"{who or socket.gethostname()} does not see the same files in {storage}. All nodes "
        "must share the storage: use a folder that is mounted on each, or an s3:// address."
    )


def _for_small_files(s3: fs.S3FileSystem) -> fs.S3FileSystem:
    """As an address gives it, S3 takes three requests for a tiny file, and ten tries to fail."""
    _, (options,) = s3.__reduce__()
    few_tries = fs.AwsStandardS3RetryStrategy(max_attempts=3)
    return fs.S3FileSystem(**options | {"allow_delayed_open": True}, retry_strategy=few_tries)


class Storage:
    def __init__(self, location: str | None = None, home: Path | None = None) -> None:
        """`location` is a folder, or a URI such as s3://bucket/prefix."""
        location = location or os.environ.get("GSBP_STORAGE")
        location = location or str((home or default_home()) / "runs")
        if "://" in location:
            try:
                self.filesystem, root = fs.FileSystem.from_uri(location)
            except (pa.ArrowException, OSError) as error:
                raise SetupError(f"cannot open the storage: {error}") from error
            if self.filesystem.type_name == "s3":
                self.filesystem = _for_small_files(self.filesystem)
            self.location, self._root = location, root.rstrip("/")
        else:
            self.filesystem = fs.LocalFileSystem()
            self.location = self._root = str(Path(location).expanduser().absolute())
        self.poll_interval_s = poll_interval_s(self.filesystem)

    def folder(self, run_id: str) -> RunFolder:
        if not RUN_ID.fullmatch(run_id):
            raise SetupError(f"{run_id!r} is not the id of a run")
        return RunFolder(self.filesystem, f"{self._root}/{run_id}")

    def as_one_run(self) -> RunFolder:
        """Where the location is a run's own folder, under any name."""
        return RunFolder(self.filesystem, self._root)

    def scratch(self, name: str) -> RunFolder:
        """A folder that is not taken for a run."""
        return RunFolder(self.filesystem, f"{self._root}/scratch-{name}")

    def create(self, run: Run) -> RunFolder:
        folder = self.folder(new_run_id())
        folder.write_run(run)
        return folder

    def run_ids(self) -> list[str]:
        """Oldest first."""
        entries = self.filesystem.get_file_info(fs.FileSelector(self._root, allow_not_found=True))
        return sorted(entry.base_name for entry in entries if RUN_ID.fullmatch(entry.base_name))
