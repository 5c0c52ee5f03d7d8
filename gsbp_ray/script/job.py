"""What a job tells the script that it runs, through the environment."""

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any

JOB, CHECKPOINT_DIR, SEED = "GSBP_JOB", "GSBP_CHECKPOINT_DIR", "GSBP_SEED"
BACKEND = "GSBP_BACKEND"
USUAL_METHOD = "gsbp"
_OF_ANY_METHOD = "seed", "workers_per_replica"


@dataclass(frozen=True)
class ScriptJob:
    """Outside a job, the defaults hold."""

    # As keywords of `CompressedOptimizer`, with the method's options among them.
    compression: dict[str, Any] = field(default_factory=lambda: {"method": USUAL_METHOD, "seed": 0})
    overrules: bool = False
    log_every_steps: int = 10
    score: str | None = None
    report_pipe: str | None = None

    @classmethod
    def current(cls) -> "ScriptJob":
        return cls(**json.loads(os.environ.get(JOB, "{}")))

    def as_variable(self) -> dict[str, str]:
        return {JOB: json.dumps(asdict(self))}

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


def _of_any_method(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: settings[name] for name in _OF_ANY_METHOD if name in settings}
