"""How long a job takes to its first step on a warm service, and to go on after a worker's death.

Both are mostly imports, so they are also given as multiples of `python -c "import torch"`.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.saved import Results, Rows
from gsbp_ray.records.run import Metric
from harness.service import ENDED, Service, serve, wait_until

# The default job, but endless, and with a record of every step.
SPEC = {"training": {"epochs": 10_000, "log_every_steps": 1}, "checkpoint": {"every_steps": 20}}


def import_torch_s() -> float:
    began = time.monotonic()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return time.monotonic() - began


def await_first_step(service: Service, job_id: str, attempt: int) -> float:
    """When the attempt's first step ended. Its record is written later, with the next steps'."""
    metrics, pattern = service.home / "runs" / job_id / "metrics", f"{attempt:04d}-*.jsonl"
    wait_until(lambda: any(metrics.glob(pattern)) or service.job(job_id)["state"] in ENDED)
    if not any(metrics.glob(pattern)):
        sys.exit(f"The job ended: {service.job(job_id)['reason']}")
    chunk = min(metrics.glob(pattern))
    steps = [Metric.model_validate_json(line) for line in chunk.read_text().splitlines()]
    return chunk.stat().st_mtime - (steps[-1].elapsed_s - steps[0].elapsed_s)


def measure(service: Service) -> dict[str, float]:
    seconds = {"import torch": import_torch_s()}
    posted_at, job_id = time.time(), service.submit(SPEC)
    seconds["first step"] = await_first_step(service, job_id, 0) - posted_at

    wait_until(lambda: "Saved the checkpoint" in service.logs(job_id))
    service.processes("ray::RayTrainWorker")[-1].kill()
    killed_at = time.time()
    seconds["recovery"] = await_first_step(service, job_id, 1) - killed_at

    service.client.post(f"/v1/jobs/{job_id}/stop").raise_for_status()
    service.wait(job_id)
    return seconds


def time_service(_: Path) -> dict[str, float]:
    """The medians of three jobs, after one that warms the service."""
    with tempfile.TemporaryDirectory() as home:
        began = time.monotonic()
        with serve(Path(home)) as service:
            serve_s = time.monotonic() - began
            cold, *warm = (measure(service) for _ in range(4))
    return {"gsbp serve": serve_s} | {n: statistics.median(job[n] for job in warm) for n in cold}


TRIALS = {"default job": time_service}


def table(results: Results) -> Rows:
    seconds = results["default job"]
    yield ["Time", "Seconds", "Times `import torch`"]
    for name, title in {
        "gsbp serve": "Until the service answers",
        "first step": "From a POST to the end of the first step",
        "recovery": "From a worker's death to the next step",
    }.items():
        yield [title, f"{seconds[name]:.1f}", f"{seconds[name] / seconds['import torch']:.1f}"]
