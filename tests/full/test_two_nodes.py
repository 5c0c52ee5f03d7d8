"""A real Ray cluster of two nodes, in network namespaces that lead nowhere else."""

import json
import re
from contextlib import ExitStack

import psutil
import pytest

from harness.hosts import INTERFACE, two_hosts
from harness.ray_node import ADDRESS, TOKEN, ray_node
from harness.service import gsbp, processes, serve, wait_until
from tests.full.scenarios import assert_as_if_undisturbed, await_new_checkpoint, steerable_spec
from tests.support.processes import has_loaded_torch

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The service, the second host, a way to start and end its node, and a folder that it lacks."""
    home, private = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("private")
    with two_hosts() as (first, second), first.entered(), ray_node(first, "--head"):
        flags = "--ray-address", ADDRESS, "--allow-module", "tests.full"
        with serve(home, *flags, **TOKEN) as service, ExitStack() as node:

            def join():
                node.close()
                wait_until(lambda: service.cpus() == 1)
                node.enter_context(
                    ray_node(second, f"--address={first.address}:6379", hidden=private)
                )
                wait_until(lambda: service.cpus() == 2)

            join()
            yield service, second, join, private


def test_the_doctor_measures_the_link_and_finds_what_a_node_lacks(cluster, tmp_path):
    service, second, _, private = cluster
    (spec := tmp_path / "spec.json").write_text(
        json.dumps({"cluster": {"network_interface": INTERFACE}})
    )
    second.run(f"tc qdisc add dev {INTERFACE} root tbf rate 50mbit burst 32kb latency 50ms")
    done = gsbp(
        "doctor", spec, "--ray-address", ADDRESS, "--storage", service.home / "runs", **TOKEN
    )
    second.run(f"tc qdisc del dev {INTERFACE} root")
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) Mbit/s .* on 2 nodes", done.stdout)[1]) <= 55
    assert "the workers agree" in done.stdout
    assert re.search(r"auto +would choose \d+x.* with (no|a) delay.* for this job", done.stdout)

    spec.write_text(json.dumps({"cluster": {"network_interface": "eth7"}}))
    done = gsbp("doctor", spec, "--ray-address", ADDRESS, "--storage", private, "--json", **TOKEN)
    failed = {(f["topic"], f["text"][:9]) for f in json.loads(done.stdout) if not f["ok"]}
    assert done.returncode == 1
    assert {("storage", second.address), ("interface", second.address)} <= failed


def test_storage_that_a_node_lacks_is_refused(cluster, tmp_path):
    _, second, _, private = cluster
    (spec := tmp_path / "spec.json").write_text("{}")
    done = gsbp("train", spec, "--ray-address", ADDRESS, "--storage", private, **TOKEN)
    assert done.returncode == 1
    assert f"the node {second.address} does not see the same files" in done.stderr


@pytest.mark.timeout(1200)
def test_a_cut_link_fails_the_job_with_its_cause_and_it_resumes(cluster, tmp_path):
    service, second, join, _ = cluster
    (tmp_path / "slow").touch()
    job_id = service.submit(
        steerable_spec(tmp_path, network_interface=INTERFACE, timeout_s=10, cpus_per_worker=1)
    )
    await_new_checkpoint(service, job_id)
    # Nothing is forked on such a cluster, so torch would cost the controller its whole import.
    [controller] = processes(psutil.Process(), "ray::TrainController")
    assert not has_loaded_torch(controller)
    second.run(f"ip link set {INTERFACE} down")
    job = service.wait(job_id)
    assert job["state"] == "failed"
    assert job["reason"].startswith("a node was lost: the job asks for 2 workers of 1 CPU each")

    second.run(f"ip link set {INTERFACE} up")
    join()
    (tmp_path / "slow").unlink()
    service.client.post(f"/v1/jobs/{job_id}/resume").raise_for_status()
    assert_as_if_undisturbed(service, job_id, tmp_path)
