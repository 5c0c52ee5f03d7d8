"""What a job or `gsbp run` tells the script that it runs, through the environment."""

import ctypes
import json
import os
import signal
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

JOB, CHECKPOINT_DIR, SEED = "GSBP_JOB", "GSBP_CHECKPOINT_DIR", "GSBP_SEED"
BACKEND = "GSBP_BACKEND"
USUAL_METHOD, DDP_TIMEOUT_S = "gsbp", 1800.0
_OF_ANY_METHOD = "seed", "workers_per_replica"
_STARTUP = Path(__file__).parents[1] / "takeover" / "startup"
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class ScriptJob:
    """Outside a job, the defaults hold."""

    # As keywords of `CompressedOptimizer`, with the method's options among them.
    compression: dict[str, Any] = field(default_factory=lambda: {"method": USUAL_METHOD, "seed": 0})
    overrules: bool = False
    log_every_steps: int = 10
    score: str | None = None
    report_pipe: str | None = None
    takes_over: bool = False  # from the DDP of a script that compresses nothing itself
    timeout_s: float = DDP_TIMEOUT_S  # of what is taken over, whose rank 0 may validate alone
    notes_folder: str | None = None  # for `Notes`
    for_joiners: str | None = None  # the spec, where the script is a site of its job's own hub

    @classmethod
    def current(cls) -> "ScriptJob":
        return cls(**json.loads(os.environ.get(JOB, "{}")))

    @property
    def compresses(self) -> bool:
        """Otherwise a script that is taken over keeps its DDP, and is only watched."""
        return self.compression["method"] != "dense"

    def as_variables(self) -> dict[str, str]:
        """For the environment of a process that this one starts."""
        paths = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
        hooks = {"PYTHONPATH": os.pathsep.join(paths)} if self.takes_over else {}
        return {JOB: json.dumps(asdict(self))} | hooks

    def compression_for(self, options: dict[str, Any], **arguments: Any) -> dict[str, Any]:
        """A script's own `arguments`, of which None is not given, over those of the job."""
        given = {name: value for name, value in arguments.items() if value is not None} | options
        job, method = self.compression, given.get("method", USUAL_METHOD)
        is_same = method == job["method"]
        if self.overrules:
            own_options = options if is_same else {}
            return _of_any_method(given) | own_options | job
        if not is_same:  # the settings of one method mean nothing to another
            if "method" in given:
                return _of_any_method(job) | given
            return job | _of_any_method(given)
        if given.keys() & {"ratio", "every", "delay"}:
            job = {name: value for name, value in job.items() if name != "decisions"}
        return job | given


class Notes:
    """What a script's processes leave for the one that has started it."""

    def __init__(self, folder: str) -> None:
        self._found, self._folder = Path(folder, "found"), Path(folder)

    def note_exchange(self) -> None:
        self._found.touch()

    def has_exchange(self) -> bool:
        return self._found.exists()

    def note_leaving(self, optimizer: int, steps: int) -> None:
        """Of a site that has not finished, which only the script's exit code can make up for."""
        (self._folder / f"left-{optimizer}").write_text(str(steps))

    def steps_at_leaving(self) -> dict[int, int]:
        paths = self._folder.glob("left-*")
        return {int(path.name.removeprefix("left-")): int(path.read_text()) for path in paths}


def die_with_parent() -> None:
    """In a script's process, which would otherwise keep its GPU after its starter is killed."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _of_any_method(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: settings[name] for name in _OF_ANY_METHOD if name in settings}
