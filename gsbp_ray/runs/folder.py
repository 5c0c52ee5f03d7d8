"""One run's files. None is ever appended to."""

import posixpath
import time
from collections.abc import Iterator
from typing import Literal

from pyarrow import fs
from pydantic import BaseModel, TypeAdapter

from gsbp_ray.runs.checkpoint_store import CheckpointStore
from gsbp_ray.runs.files import Files
from gsbp_ray.runs.metric_log import MetricLog
from gsbp_ray.spec.records import (
    ON_REQUEST,
    RUN_FORMAT,
    DecisionRecord,
    Heartbeat,
    Layer,
    Result,
    Run,
    Status,
)

WhichModel = Literal["last", "best"]
MODEL_FILES = {"last": "model.safetensors", "best": "best.safetensors"}
_FILES_OF_A_LAUNCH = "heartbeat.json", "stop", "result.json"
_LAYERS = TypeAdapter(list[Layer])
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
        self.files.write_record("run.json", run, durable=True)

    def read_run(self) -> Run | None:
        content = self.files.read("run.json")
        stored = self.files.parse_record("run.json", content, _Versioned)
        if stored and stored.format != RUN_FORMAT:
            raise ValueError(f"{self.path} is not a run of format {RUN_FORMAT}")
        return self.files.parse_record("run.json", content, Run)

    def require_run(self) -> Run:
        if run := self.read_run():
            return run
        raise ValueError(f"{self.path}/run.json is gone")

    def reopen(self, run: Run) -> None:
        """Make an ended run ready to be launched again."""
        self.write_run(run)
        for name in _FILES_OF_A_LAUNCH:
            self.files.remove(name)

    def is_untouched(self) -> bool:
        """Whether no driver has taken up the latest launch, and nobody has ended it."""
        return not any(map(self.files.exists, _FILES_OF_A_LAUNCH))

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
        return self.files.read_record("status.json", Status)

    def write_heartbeat(self, heartbeat: Heartbeat) -> None:
        self.files.write_record("heartbeat.json", heartbeat)

    def read_heartbeat(self) -> Heartbeat | None:
        return self.files.read_record("heartbeat.json", Heartbeat)

    def write_result(self, result: Result) -> None:
        self.files.write_record("result.json", result, durable=True)

    def read_result(self) -> Result | None:
        return self.files.read_record("result.json", Result)

    def write_layers(self, layers: list[Layer]) -> None:
        self.files.write("layers.json", _LAYERS.dump_json(layers))

    def read_layers(self) -> list[Layer]:
        return _LAYERS.validate_json(self.files.read("layers.json") or b"[]")

    def write_decisions(self, decisions: list[DecisionRecord]) -> None:
        self.files.write("decisions.json", _DECISIONS.dump_json(decisions))

    def read_decisions(self) -> list[DecisionRecord]:
        return _DECISIONS.validate_json(self.files.read("decisions.json") or b"[]")

    def request_stop(self, reason: str = ON_REQUEST) -> None:
        self.files.write("stop", reason.encode())

    def stop_reason(self) -> str | None:
        """None unless a stop was asked for."""
        content = self.files.read("stop")
        return None if content is None else content.decode(errors="replace").strip() or ON_REQUEST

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

    def write_model(self, content: bytes, which: WhichModel = "last") -> None:
        self.files.write(MODEL_FILES[which], content, durable=True)

    def has_model(self, which: WhichModel = "last") -> bool:
        return self.files.exists(MODEL_FILES[which])

    def read_model(self, which: WhichModel = "last") -> Iterator[bytes]:
        return self.files.read_pieces(MODEL_FILES[which])
