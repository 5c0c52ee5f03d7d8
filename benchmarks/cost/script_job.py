"""A script as a job of a warm service, beside the same script under plain torchrun.

Each of the two runs this module again, as that script.
"""

import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import gsbp_ray

ROUNDS, WARM_UP, STEPS = 5, 100, 2000


def train(path: str) -> None:
    """Steps of a few milliseconds, so that the cost of reporting shows."""
    dist.init_process_group("gloo")
    model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512))
    optimizer = gsbp_ray.CompressedOptimizer(torch.optim.SGD(model.parameters(), 0.01, 0.9), model)
    ends = []
    for _ in range(WARM_UP + STEPS):
        optimizer.zero_grad()
        (loss := model(torch.randn(64, 512)).square().mean()).backward()
        optimizer.step()
        gsbp_ray.log(loss=loss)
        ends.append(time.time())
    if dist.get_rank() == 0:
        step_ms = 1000 * (ends[-1] - ends[WARM_UP - 1]) / STEPS
        Path(path).write_text(json.dumps([ends[0], step_ms]))
    dist.destroy_process_group()


def table(trials: dict[str, dict[str, list]]) -> Iterator[list[str]]:
    results = trials["two ranks"]
    yield ["Started by", "First step", "Times `import torch`", "Step", "Range of the step"]
    torch_s = statistics.median(results["import torch"])
    for name in "torchrun", "a job":
        first_s, step_ms = zip(*results[name], strict=True)
        first, step = statistics.median(first_s), statistics.median(step_ms)
        spread = f"{min(step_ms):.2f} to {max(step_ms):.2f} ms"
        yield [name, f"{first:.1f} s", f"{first / torch_s:.1f}", f"{step:.2f} ms", spread]


def compare(_: Path) -> dict[str, list]:
    # Here, since the script itself must import no more than a user's would.
    from benchmarks.cost.startup import import_torch_s
    from harness.service import BIN, clean_environment, serve, wait_until

    with tempfile.TemporaryDirectory() as home:
        result, root = Path(home, "result.json"), Path(__file__).parent

        def by_torchrun() -> None:
            command = BIN / "torchrun", "--nproc-per-node=2", __file__, result
            environment = clean_environment(GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
            subprocess.run(command, env=environment, check=True)

        def as_a_job() -> None:
            result.unlink(missing_ok=True)
            job_id = service.submit({"script": {"path": __file__, "args": [str(result)]}})
            wait_until(result.exists)  # asking the service would take from the script's two cores
            job = service.wait(job_id)
            assert job["state"] == "succeeded", job["reason"]

        results = {"import torch": [], "torchrun": [], "a job": []}
        with serve(Path(home), "--script-root", root) as service:
            as_a_job()  # warms the service
            for _ in range(ROUNDS):
                results["import torch"].append(round(import_torch_s(), 2))
                for name, run in {"torchrun": by_torchrun, "a job": as_a_job}.items():
                    began = time.time()
                    run()
                    first_step_at, step_ms = json.loads(result.read_text())
                    results[name].append([round(first_step_at - began, 2), round(step_ms, 3)])
    return results


TRIALS = {"two ranks": compare}


if __name__ == "__main__":
    train(sys.argv[1])
