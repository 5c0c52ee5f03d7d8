"""How long a job takes to its first step on a warm service, and to go on after a worker's death.

    python -m benchmarks.startup

Both are mostly imports, so they are also given as multiples of `python -c "import torch"`.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.machine import save
from gsbp_ray.spec.records import Metric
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
    print(", ".join(f"{name}: {value:.1f} s" for name, value in seconds.items()), flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=3, help="after one that warms the service")
    jobs = parser.parse_args().jobs
    with tempfile.TemporaryDirectory() as home:
        began = time.monotonic()
        with serve(Path(home)) as service:
            serve_s = time.monotonic() - began
            cold, *warm = (measure(service) for _ in range(1 + jobs))
    medians = {name: statistics.median(job[name] for job in warm) for name in cold}
    medians |= {"first step of the first job": cold["first step"], "gsbp serve": serve_s}
    multiples = {name: value / medians["import torch"] for name, value in medians.items()}
    for name, value in medians.items():
        print(f"{name}: {value:.1f} s, {multiples[name]:.1f} times `import torch`")
    results = {"jobs": warm, "seconds": medians, "times import torch": multiples}
    save("startup", results, torch.device("cpu"))


if __name__ == "__main__":
    main()
