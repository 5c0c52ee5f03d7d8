"""`gsbp join`: this machine as a site of a job that runs elsewhere."""

import shlex
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gsbp_api.access import Access
from gsbp_ray.cli.train import follow_run
from gsbp_ray.errors import ExchangeError, SetupError
from gsbp_ray.exchange.hub.protocol.join_code import JoinCode
from gsbp_ray.exchange.hub.protocol.link import visiting
from gsbp_ray.records.run import Run
from gsbp_ray.runs.storage import Storage
from gsbp_ray.spec.data_roots import as_root
from gsbp_ray.spec.job import ClusterSpec, JobSpec, ScriptSpec
from gsbp_ray.spec.reading import field_errors, parse_document

# The job may be queued, or still be starting its hub.
PATIENCE_S = 600
_TRY_S = 3
_USUAL_START_S = 30  # until then, a hub that is not ready is no sign of a mistake


@dataclass(frozen=True)
class Joiner:
    """What the person at this machine has named. A hub's spec gets nothing else."""

    data: Path | None = None
    model: Path | None = None
    data_roots: Sequence[Path] = ()
    modules: Sequence[str] = ()
    models_with_code: Sequence[str] = ()
    workers: int | None = None
    gpus_per_worker: float | None = None
    script: Path | None = None
    arguments: Sequence[str] = ()
    shard: bool = False

    def run_of(self, job: str, gpus: int) -> Run:
        document = parse_document(job.encode(), is_json=True)
        try:
            cluster = ClusterSpec(
                use_gpu=bool(gpus or self.gpus_per_worker), gpus_per_worker=self.gpus_per_worker
            )
            workers = self.workers or gpus * cluster.workers_per_gpu or 1
            own = cluster.model_dump() | {"workers": workers, "shard": self.shard}
            if self.shard and isinstance(document.get("compression"), dict):
                document["compression"]["share_state"] = False
            theirs = JobSpec.model_validate(document | {"cluster": own})
            spec = JobSpec.model_validate(self._localized(theirs))
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, at))}: {text}" for at, _, text in field_errors(error))
            raise SetupError(f"the hub's job cannot run here: {'; '.join(problems)}") from error
        named = self.data, self.model, self.script, *self.data_roots
        roots = [as_root(path) for path in named if path]
        access = Access(None, roots, self.modules, self.models_with_code, script_roots=roots)
        for at, why in access.refusals(spec, "gsbp join").items():
            raise SetupError(f"the job's {'.'.join(at)} is not allowed here: {why}")
        if not spec.sites:
            raise SetupError("the hub's job has no sites")
        return Run(spec=spec, data_roots=roots, has_joined=True)

    def _localized(self, spec: JobSpec) -> dict[str, Any]:
        document = spec.model_dump()
        if spec.script:
            return document | {"script": self._own_script(spec.script)}
        if self.script or self.arguments:
            raise SetupError("the job runs no script: leave out --script and its arguments")
        # Trackers would use this machine's accounts.
        document["training"] |= {"mlflow": False, "wandb": False, "loader_processes": None}
        for (section, name), theirs in spec.paths().items():
            own, flag = (self.data, "--data") if section == "data" else (self.model, "--model")
            if not own:
                raise SetupError(
                    f"the job reads {theirs!r} on its own machine: pass {flag} PATH here"
                )
            prefix = document[section][name].removesuffix(theirs)
            document[section][name] = f"{prefix}{own.absolute()}"
        if self.data and spec.data.address:
            document["data"]["path"] = as_root(self.data)
        if self.data and not spec.data.path:
            raise SetupError(f"the job's data, {spec.data.name}, has no path: leave out --data")
        return document

    def _own_script(self, theirs: ScriptSpec) -> dict[str, Any]:
        """Arguments, variables and requirements can run anything, so they are not the hub's."""
        if not self.script or (theirs.args and not self.arguments):
            arguments = f" -- {shlex.join(theirs.args)}" if theirs.args else ""
            raise SetupError(
                f"the job runs {theirs.path!r} on its own machine. Name your copy and its "
                f"arguments, as in: {f'--script PATH{arguments}'!r}"
            )
        if self.data or self.model:
            raise SetupError("a script reads its own data: leave out --data and --model")
        own = {"path": str(self.script.absolute()), "args": self.arguments}
        return theirs.model_dump(exclude={"env", "requirements"}) | own


def run_join(text: str, joiner: Joiner, ray_address: str | None, location: str | None) -> int:
    code = JoinCode.parse(text)
    job = _fetch_job(code)
    joiner.run_of(job, gpus=0)  # refuse before Ray starts
    return follow_run(
        lambda gpus: joiner.run_of(job, gpus), Storage(location), ray_address, None, code
    )


def _fetch_job(code: JoinCode) -> str:
    began, said = time.monotonic(), None
    while True:
        try:
            with visiting(code, _TRY_S) as (_, welcome):
                if welcome.job:
                    return welcome.job
            if welcome.has_sites:
                raise SetupError(
                    "this hub's run is a script's: start that script with gsbp run --join CODE"
                )
            trouble = "the hub has no job. To join a script's hub, use gsbp run --join CODE."
            time.sleep(1)
        except ExchangeError as error:
            trouble = f"{error}\nA job has no hub while it is queued, or after its end."
        if (waited := time.monotonic() - began) > PATIENCE_S:
            raise SetupError(trouble)
        note = "Waiting for the job to start." + f" So far, {trouble}" * (waited > _USUAL_START_S)
        if note != said:
            print(said := note, file=sys.stderr)
