"""Whether a script joins a hub, and which."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from gsbp_ray.script.job import ScriptJob

LEAST_HUB_TIMEOUT_S = 3600.0


@dataclass(frozen=True)
class HubAccess:
    code: str = field(repr=False)
    timeout_s: float = LEAST_HUB_TIMEOUT_S  # without a connection
    # Only a job has these: its spec for `gsbp join`, and what else its sites must have alike.
    job: str | None = None
    facts: Mapping[str, list[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, join: "str | HubAccess | None", timeout_s: float = 0) -> "HubAccess | None":
        if isinstance(join, HubAccess):
            return join
        text = os.environ.get("GSBP_JOIN") if join is None else join
        job = ScriptJob.current().for_joiners
        return cls(text, max(timeout_s, LEAST_HUB_TIMEOUT_S), job) if text else None
