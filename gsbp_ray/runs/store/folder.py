"""One run's files. None is ever appended to."""

import json
import posixpath
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import get_args

from pyarrow import fs
from pydantic import BaseModel, TypeAdapter

from gsbp_ray.errors import SetupError
from gsbp_ray.records.causes import STOPS, Cause, stop_named, strongest_stop
from gsbp_ray.records.data_report import DATA_REPORT_FORMAT, DataReport
from gsbp_ray.records.file_bytes import Content
from gsbp_ray.records.run import (
    RUN_FORMAT,
    DecisionRecord,
    ExportedModel,
    Layer,
    Run,
    Status,
    WhichModel,
)
from gsbp_ray.records.split_record import EarlierData, SplitRecord
from gsbp_ray.runs.store.checkpoints import CheckpointStore
from gsbp_ray.runs.store.files import DamagedFileError, Files
from gsbp_ray.runs.store.hub_folder import HubFolder
from gsbp_ray.runs.store.metric_log import MetricLog
from gsbp_ray.spec.sites import Address
from gsbp_ray.spec.stored import require_types

MODEL_FILES = {"last": "model.safetensors", "best": "best.safetensors"}
ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
SITES_NEED_A_FOLDER = "a hub writes in every round, so its storage must be a folder, not a bucket"
SCRIPTS_NEED_A_FOLDER = (
    "a script saves its checkpoints as files, so its storage must be a folder, not a bucket"
)
_LONGEST_HEADER = 10**8  # of a safetensors file
_LAYERS = TypeAdapter(list[Layer])
_NAMES = TypeAdapter(list[str])
_DECISIONS = TypeAdapter(list[DecisionRecord])


class _Versioned(BaseModel):
    format: int


class RunFolder:
    def __init__(self, filesystem: fs.FileSystem, path: str) -> None:
        self.filesystem, self.path = filesystem, path
        self.id = posixpath.basename(path)
        self.files = Files(filesystem, path)
        self.metrics = MetricLog(self.files)
        self.checkpoints = CheckpointStore(self.files)

    def write_run(self, run: Run) -> None:
        hub = self.hub() if run.spec.sites and not run.has_joined else None
        if run.spec.script and not run.is_reported:
            self.script_folder()  # it refuses a bucket
        self.files.create()
        if hub and (sites := run.spec.sites) and not hub.read_code():
            hub.create()
            hub.publish_code(Address.parse(sites.listen), sites.advertise)
        self.files.write_record("run.json", run, durable=True)

    def hub(self) -> HubFolder:
        if self.filesystem.type_name != "local":
            raise SetupError(SITES_NEED_A_FOLDER)
        return HubFolder(Path(self.path, "hub"))

    def script_folder(self) -> Path:
        """For a script's checkpoints, and whatever else it keeps."""
        if self.filesystem.type_name != "local":
            raise SetupError(SCRIPTS_NEED_A_FOLDER)
        return Path(self.path, "script")

    def read_run(self) -> Run | None:
        return self.files.read_parsed("run.json", self._parse_run)

    def _parse_run(self, content: bytes) -> Run:
        self._require_format("run.json", content, RUN_FORMAT)
        run = Run.model_validate_json(content)
        require_types(run.spec)
        return run

    def _require_format(self, name: str, content: bytes, newest: int) -> None:
        if not 1 <= (stored := _Versioned.model_validate_json(content).format) <= newest:
            raise DamagedFileError(
                f"{self.path}/{name} has format {stored}, "
                f"and this release of gsbp-ray reads formats up to {newest}"
            )

    def require_run(self) -> Run:
        if run := self.read_run():
            return run
        raise ValueError(f"{self.path}/run.json is gone")

    def remove(self) -> None:
        self.files.remove("run.json")  # first: what is left of it must not count as a run
        self.files.remove_folder()

    def begin_attempt(self) -> int:
        """A number that no earlier group of workers had."""
        attempt = max(map(int, self.files.names_in("attempts")), default=-1) + 1
        self.files.write(f"attempts/{attempt:04d}", b"")
        return attempt

    def write_status(self, status: Status) -> None:
        self.files.write_record("status.json", status)

    def read_status(self) -> Status | None:
        status = self.files.read_record("status.json", Status)
        if status and status.summary.bytes_sent is not None and status.summary.other_bytes is None:
            # Early releases kept this count in the records alone.
            counts = {metric.step: metric.other_bytes for metric in self.metrics.overview()}
            status.summary.other_bytes = counts.get(status.progress.step)
        return status

    def write_layers(self, layers: list[Layer]) -> None:
        self.files.write("layers.json", _LAYERS.dump_json(layers))

    def read_layers(self) -> list[Layer]:
        return self.files.read_parsed("layers.json", _LAYERS.validate_json) or []

    def write_decisions(self, decisions: list[DecisionRecord]) -> None:
        self.files.write("decisions.json", _DECISIONS.dump_json(decisions))

    def read_decisions(self) -> list[DecisionRecord]:
        return self.files.read_parsed("decisions.json", _DECISIONS.validate_json) or []

    def write_data_report(self, report: DataReport) -> None:
        self.files.write_record("data.json", report)

    def read_data_report(self) -> DataReport | None:
        return self.files.read_parsed("data.json", self._parse_data_report)

    def _parse_data_report(self, content: bytes) -> DataReport:
        self._require_format("data.json", content, DATA_REPORT_FORMAT)
        return DataReport.model_validate_json(content)

    def write_split(self, record: SplitRecord) -> None:
        self.files.write("split.npz", record.as_bytes(), durable=True)

    def earlier_data(self) -> EarlierData | None:
        """None while the run has kept nothing of its training, and is free to take other data."""
        if not (self.checkpoints.committed() or self.models()):
            return None
        if (content := self.files.read("split.npz")) is None:
            return EarlierData(None, self.read_data_report())
        return EarlierData(SplitRecord.parse(content, f"{self.path}/split.npz"), None)

    def request_stop(self, cause: Cause = Cause.REQUESTED) -> None:
        """A stronger request stays as it is."""
        earlier = self.read_stop()
        if strongest_stop(cause, earlier) is not earlier:
            self.files.write("stop", STOPS[cause].encode())

    def read_stop(self) -> Cause | None:
        if (content := self.files.read("stop")) is None:
            return None
        return stop_named(content.decode(errors="replace").strip()) or Cause.REQUESTED

    def withdraw_stop(self) -> None:
        self.files.remove("stop")

    def add_log(self, text: str) -> None:
        self.files.write(f"logs/{time.time_ns():020d}.log", text.encode(errors="backslashreplace"))

    def log_chunks(self) -> list[str]:
        return self.files.names_in("logs")

    def read_log(self, chunks: list[str]) -> Iterator[bytes]:
        for name in chunks:
            yield self.files.read(f"logs/{name}") or b""

    def read_log_tail(self, chunks: list[str], lines: int) -> bytes:
        tail: list[bytes] = []
        for name in reversed(chunks):
            tail[:0] = (self.files.read(f"logs/{name}") or b"").splitlines(keepends=True)
            if len(tail) > lines:
                break
        return b"".join(b"".join(tail).splitlines(keepends=True)[-lines:])

    def model_name(self, which: WhichModel = "last") -> str:
        """The last is named so that `from_pretrained` takes the run's folder."""
        is_adapter = which == "last" and self.files.exists(ADAPTER_CONFIG)
        return ADAPTER_FILE if is_adapter else MODEL_FILES[which]

    def write_model(self, content: Content, which: WhichModel = "last") -> None:
        self.files.write(self.model_name(which), content, durable=True)

    def has_model(self, which: WhichModel = "last") -> bool:
        return self.files.exists(self.model_name(which))

    def models(self) -> dict[WhichModel, ExportedModel]:
        """Those that exist, each by its own header."""
        found = {which: self._describe_model(which) for which in get_args(WhichModel)}
        return {which: model for which, model in found.items() if model}

    def _describe_model(self, which: WhichModel) -> ExportedModel | None:
        """None also for a damaged file, which is no model to offer or to keep."""
        try:
            with self.filesystem.open_input_file(f"{self.path}/{self.model_name(which)}") as file:
                length = min(int.from_bytes(file.read(8), "little"), file.size(), _LONGEST_HEADER)
                about = json.loads(file.read(length))["__metadata__"]
            return ExportedModel(which=which, step=about["step"], score=about.get("score"))
        except (FileNotFoundError, ValueError, KeyError):
            return None

    def read_model(self, which: WhichModel = "last") -> Iterator[bytes]:
        return self.files.read_pieces(self.model_name(which))

    def write_model_files(self, files: Mapping[str, bytes]) -> None:
        """What `from_pretrained` needs beside the weights, such as a tokenizer."""
        for name, content in files.items():
            self.files.write(name, content)
        if files:
            self.files.write("model_files.json", _NAMES.dump_json(sorted(files)))

    def model_file_names(self) -> list[str]:
        return self.files.read_parsed("model_files.json", _NAMES.validate_json) or []
