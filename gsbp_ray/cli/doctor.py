"""Runs the cluster's check-up as a Ray job, and prints its findings as they come."""

import base64
import json
import secrets
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from gsbp_api import ray_jobs
from gsbp_api.ray_jobs import RayJobs, RayUnavailableError
from gsbp_ray import __version__
from gsbp_ray.cli.runtime_env import load_runtime_env
from gsbp_ray.doctor.check_up import CheckUp, Finding, read_findings
from gsbp_ray.doctor.host_check import check_host
from gsbp_ray.runs.storage import Storage
from gsbp_ray.spec.reading import load_spec

TIME_LIMIT_S = 900


def run_doctor(
    spec_path: Path | None,
    ray_address: str | None,
    location: str | None,
    runtime_env: Path | None,
    as_json: bool,
) -> int:
    storage = Storage(location)
    check_up = CheckUp(
        spec=load_spec(spec_path) if spec_path else None,
        storage=storage.location,
        name=secrets.token_hex(4),
        version=__version__,
    )
    environment = load_runtime_env(runtime_env)

    def findings() -> Iterator[Finding]:
        if not (ray_address or (host := check_host()).ok):  # jobs on one machine do not mind
            yield host.model_copy(
                update={"ok": True, "text": f"fine on one machine, but {host.text}"}
            )
        with ray_jobs.connect(ray_address, storage, environment) as ray:
            yield from _examine(ray, storage, check_up)

    with closing(findings()) as coming:  # type: ignore[type-var]
        return report(coming, as_json)


def report(coming: Iterator[Finding], as_json: bool) -> int:
    """Returns the exit code."""
    findings = []
    for finding in coming:
        findings.append(finding)
        if not as_json:
            mark = "ok  " if finding.ok else "FAIL"
            print(f"{mark}  {finding.topic:<9}  {finding.text}", flush=True)
    if as_json:
        print(json.dumps([finding.model_dump() for finding in findings], indent=2))
    return int(not all(finding.ok for finding in findings))


def _examine(ray: RayJobs, storage: Storage, check_up: CheckUp) -> Iterator[Finding]:
    folder, job_id = storage.scratch(check_up.name), f"gsbp-doctor-{check_up.name}"
    encoded = base64.b64encode(check_up.model_dump_json().encode()).decode()
    try:
        folder.files.create()
        folder.files.write("probe", b"")
        yield Finding(topic="ray", ok=True, text=f"{ray.address}, nodes: {len(ray.nodes())}")
        if refusal := ray.start(job_id, "gsbp_ray.doctor.on_cluster", encoded):
            raise RayUnavailableError(refusal)
        yield from _follow(ray, job_id)
    except RayUnavailableError as error:
        yield Finding(topic="ray", ok=False, text=str(error))
    except OSError as error:
        yield Finding(topic="storage", ok=False, text=f"this machine cannot write there: {error}")
    finally:
        with suppress(RayUnavailableError):
            ray.stop(job_id)
        with suppress(OSError):
            folder.remove()


def _follow(ray: RayJobs, job_id: str) -> Iterator[Finding]:
    told, job, deadline = 0, None, time.monotonic() + TIME_LIMIT_S
    while job is None:
        if time.monotonic() > deadline:
            raise RayUnavailableError(f"the check-up did not end within {TIME_LIMIT_S} s")
        time.sleep(1)
        job, log = ray.ended(job_id), ray.log(job_id)
        findings = read_findings(log)
        yield from findings[told:]
        told = max(told, len(findings))
    if job["status"] != "SUCCEEDED":
        last_line = (log or job["message"]).strip().rpartition("\n")[2]
        raise RayUnavailableError(f"the check-up could not run on the cluster: {last_line}")
