"""What `gsbp doctor` asks of a cluster, and what it hears back through the job's log."""

import re

from pydantic import BaseModel

from gsbp_ray.spec.job import JobSpec

_MARK = "gsbp-finding "


class CheckUp(BaseModel):
    spec: JobSpec | None
    storage: str
    name: str  # of a scratch folder there, which holds a file named probe
    version: str


class Finding(BaseModel):
    topic: str
    ok: bool
    text: str

    def as_log_line(self) -> str:
        return _MARK + self.model_dump_json()


def read_findings(log: str) -> list[Finding]:
    return list(map(Finding.model_validate_json, re.findall(rf"{_MARK}(.*}})\n", log)))
