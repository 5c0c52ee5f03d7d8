"""Accuracy on CIFAR-10 of a job that loses one of four real Ray nodes, and gets it back.

    python -m benchmarks.elastic PATH/TO/cifar10-jpeg

Needs root, for network namespaces. The calm runs beside it are those of `benchmarks.images`.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import arguments, machine
from benchmarks.accuracy import SEEDS
from benchmarks.images import settings
from harness.hosts import INTERFACE
from harness.service import ENDED, wait_until
from harness.spot_cluster import SpotCluster, spot_cluster

LOST_AT_STEP, BACK_AT_STEP = 450, 900
PATIENCE_S = 3600


def disturbed_run(cluster: SpotCluster, spec: dict[str, Any]) -> dict[str, Any]:
    service, job_id = cluster.service, cluster.service.submit(spec)

    def await_record(after_step: int, workers: int) -> None:
        def has_come() -> bool:
            assert (job := service.job(job_id))["state"] not in ENDED, job["reason"]
            return any(
                m["workers"] == workers for m in service.metrics(job_id, after_step=after_step)
            )

        wait_until(has_come, PATIENCE_S)

    await_record(LOST_AT_STEP, workers=4)
    cluster.kill(0)
    lost_at = time.monotonic()
    await_record(0, workers=3)
    recovery_s = time.monotonic() - lost_at
    await_record(BACK_AT_STEP, workers=3)
    cluster.join(0)
    wait_until(lambda: service.job(job_id)["state"] in ENDED, PATIENCE_S)
    metrics, job = service.metrics(job_id), service.job(job_id)
    assert (job["state"], metrics[-1]["workers"]) == ("succeeded", 4), job["reason"]
    steps = [0, *(metric["step"] for metric in metrics)]
    with_three = (
        m["step"] - last for last, m in zip(steps, metrics, strict=False) if m["workers"] == 3
    )
    figures = {name: metrics[-1][name] for name in ("step", "accuracy", "compression_ratio")}
    return figures | {"steps with 3 workers": sum(with_three), "recovery_s": recovery_s}


def main(data: str) -> None:
    recipe = (
        settings(data)["4 workers"]["gsbp"]
        .changed("cluster", min_workers=3, network_interface=INTERFACE)
        .changed("training", log_every_steps=10)
        .changed("checkpoint", every_steps=100)
    )
    machine.share_cores_calmly()
    with tempfile.TemporaryDirectory() as home, spot_cluster(Path(home), 4) as cluster:
        cluster.join(0, 1, 2, 3)
        for seed in SEEDS:
            if machine.lacks("elastic", str(seed)):
                spec = recipe.changed("training", seed=seed).model_dump(mode="json")
                machine.add("elastic", str(seed), disturbed_run(cluster, spec))


if __name__ == "__main__":
    main(arguments.data_path(__doc__))
