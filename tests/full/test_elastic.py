"""Nodes that come and go, on a real Ray cluster in network namespaces that lead nowhere else."""

from itertools import groupby

import pytest

from harness.hosts import INTERFACE
from harness.local_run import run_locally
from harness.service import wait_until
from harness.spot_cluster import spot_cluster
from tests.full.scenarios import among, await_new_checkpoint, steerable_spec

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with spot_cluster(tmp_path_factory.mktemp("home"), 4, "--allow-module", "tests.full") as made:
        yield made


def test_an_empty_cluster_and_a_busy_one_are_asked_for_whole_cpus(cluster):
    service = cluster.service
    spec = {"training": {"epochs": 10_000}, "cluster": {"workers": 1, "scale_up_wait_s": 600}}
    first, second = service.submit(spec), service.submit(spec)
    wait_until(lambda: service.job(first)["cause"] == "no_nodes")
    assert (cluster.demand(), service.job(second)["state"]) == ([{"CPU": 1}], "queued")

    cluster.join(0)
    service.wait_for_steps(first)
    wait_until(lambda: "other jobs leave 0 CPU" in (service.job(second)["reason"] or ""))
    assert cluster.demand() == [{"CPU": 1}]
    for job_id in second, first:
        service.client.post(f"/v1/jobs/{job_id}/stop?force=true").raise_for_status()
        assert service.wait(job_id)["state"] == "stopped"
    wait_until(lambda: not cluster.demand())
    cluster.kill(0)


@pytest.mark.timeout(1200)
def test_a_job_trains_on_while_nodes_are_lost_come_back_and_are_preempted(cluster, tmp_path):
    service = cluster.service
    wait_until(lambda: service.cpus() == 0)
    cluster.join(0, 1, 2, 3)
    (tmp_path / "slow").touch()
    spec = steerable_spec(
        tmp_path, workers=4, min_workers=3, max_failures=0, network_interface=INTERFACE
    )
    spec["training"] |= {"batch_size": 8, "epochs": 10}
    job_id = service.submit(spec)

    def trains_with(workers):
        def has_them():
            service.wait_for_steps(job_id)
            return service.metrics(job_id)[-1]["workers"] == workers

        wait_until(has_them)

    await_new_checkpoint(service, job_id)
    cluster.kill(0)
    trains_with(3)
    cluster.join(0)
    trains_with(4)
    cluster.preempt(1)
    trains_with(3)
    (tmp_path / "slow").unlink()
    job = service.wait(job_id)
    assert (job["state"], job["notice"]) == (
        "succeeded",
        "the workers were restarted, as a node was preempted",
    )
    assert service.logs(job_id).count("failed: ") == 1  # the other two left with a checkpoint

    metrics, calm = service.metrics(job_id), list(run_locally(tmp_path, **spec).metrics.read())
    assert [workers for workers, _ in groupby(m["workers"] for m in metrics)] == [4, 3, 4, 3]
    schedule = [(m["step"], m["epoch"], m["lr"]) for m in among(metrics, calm)]
    assert schedule == [(m.step, m.epoch, m.lr) for m in calm]
    assert job["summary"]["accuracy"] == pytest.approx(calm[-1].accuracy, abs=0.02)
    assert job["summary"]["compression_ratio"] >= 100
