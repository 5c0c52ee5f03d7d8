"""The service with 10,000 jobs, a run of a million records, and 200 submissions at once.

python -m benchmarks.scale
"""

import socket
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import torch

from benchmarks import arguments, machine
from gsbp_ray.runs.folder import RunFolder
from gsbp_ray.runs.launch import Launch
from gsbp_ray.runs.storage import Storage
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.records import Result, Run, Sampling
from harness.records import metric
from harness.service import Service, serve, wait_until

JOBS, RECORDS, CHUNK, AT_ONCE = 10_000, 1_000_000, 5000, 200
SPIKE_AT = 654_321


def fill(storage: Storage) -> RunFolder:
    for number in range(JOBS):
        folder = storage.create(Run(spec=JobSpec(name=f"job {number}")))
        Launch.latest(folder).write_result(Result(state="succeeded" if number else "failed"))
    sampling = Sampling(draw_rates=[0.1234] * 40, median_wait=3, p90_wait=9, longest_wait=20)
    usual = metric(0, worker_ms=[12.34] * 8, sampling=sampling)
    for first in range(1, RECORDS, CHUNK):
        steps = torch.arange(first, first + CHUNK)
        noisy = (torch.rand(CHUNK, 3) + 99 * (steps == SPIKE_AT)[:, None]).tolist()
        changes = (
            {"step": step, "loss": loss, "step_ms": step_ms, "residual_norm": norm}
            for step, (loss, step_ms, norm) in zip(steps.tolist(), noisy, strict=True)
        )
        folder.metrics.add(0, [usual.model_copy(update=change) for change in changes])
    return folder


def time_route(service: Service, path: str) -> dict[str, float]:
    times = [service.client.get(path).raise_for_status().elapsed for _ in range(30)]
    ms = [1000 * taken.total_seconds() for taken in times]
    return {"median_ms": round(statistics.median(ms), 1), "slowest_ms": round(max(ms), 1)}


def submit_at_once(service: Service) -> dict[str, float]:
    limits = httpx.Limits(max_connections=AT_ONCE)
    client = httpx.Client(
        base_url=service.client.base_url, limits=limits, timeout=120, trust_env=False
    )
    names, began = [f"at once {number}" for number in range(AT_ONCE)], time.perf_counter()
    with client, ThreadPoolExecutor(AT_ONCE) as pool:
        answers = list(pool.map(lambda name: client.post("/v1/jobs", json={"name": name}), names))
    seconds = time.perf_counter() - began
    stored = service.client.get("/v1/jobs", params={"name": "at once", "limit": 500}).json()[
        "items"
    ]
    return {
        "accepted": sum(answer.status_code == 201 for answer in answers),
        "stored": len(stored),
        "distinct": len({job["name"] for job in stored}),
        "seconds": round(seconds, 1),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as home, socket.socket() as no_ray:
        no_ray.bind(("127.0.0.1", 0))
        long_run = fill(Storage(f"{home}/runs"))
        address = f"http://127.0.0.1:{no_ray.getsockname()[1]}"
        with serve(Path(home), "--ray-address", address) as service:
            indexed = f'gsbp_jobs{{state="succeeded"}} {JOBS - 1}'
            wait_until(
                lambda: time.sleep(2) or indexed in service.client.get("/metrics").text, 3600
            )
            routes = {
                "the first page": "/v1/jobs",
                "a page of 500": "/v1/jobs?limit=500&cursor=5000",
                "a search that finds one": "/v1/jobs?name=job 9999",
                "a filter that finds one": "/v1/jobs?state=failed",
                "a chart of 1,000 points": f"/v1/jobs/{long_run.id}/metrics?points=1000",
            }
            results = {
                "routes": {name: time_route(service, path) for name, path in routes.items()},
                "spike_kept": SPIKE_AT
                in [m["step"] for m in service.metrics(long_run.id, points=100)],
                "submissions": submit_at_once(service),
            }
    machine.save("scale", results, torch.device("cpu"))


if __name__ == "__main__":
    arguments.parser(__doc__).parse_args()
    main()
