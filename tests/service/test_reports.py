"""Scripts that someone starts by hand, and the roots of those that a service may start."""

import csv
import socket
import subprocess
import sys

import pytest

from gsbp_ray.runs.storage import Storage, new_run_id
from harness.service import REPOSITORY, clean_environment, wait_until

LOGS = """
import gsbp_ray, sys
for step in range(25):
    gsbp_ray.log({"=1+1,x": step}, loss=1 / (step + 1), text="not a number")
print("trained", "pydantic" in sys.modules)
"""


def run(*arguments, folder, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        env=clean_environment(**environment, GLOO_SOCKET_IFNAME=socket.if_indextoname(1)),
        cwd=folder,
        capture_output=True,
        text=True,
        check=False,
    )


def ended(service, name):
    [job] = wait_until(lambda: service.named(name))
    return service.wait(job["id"])


@pytest.mark.full
def test_a_torchrun_script_shows_on_the_service(service, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        where = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", *where
    script = REPOSITORY / "examples/with_optimizer.py"
    done = run(*launcher, script, folder=tmp_path, GSBP_URL=str(service.client.base_url))
    assert done.returncode == 0, done.stderr
    job = ended(service, "with_optimizer.py")
    assert (job["state"], job["progress"]["step"]) == ("succeeded", 200)
    assert f"ratio {job['summary']['compression_ratio']:.1f}" in done.stdout
    # The mean that it scores after its last step takes a fifteenth of one dense step.
    summary = job["summary"]
    assert summary["other_bytes"] >= summary["dense_bytes"] / 200 / 16
    all_bytes = summary["bytes_sent"] + summary["other_bytes"]
    assert summary["overall_ratio"] == summary["dense_bytes"] / all_bytes
    assert (job["spec"]["compression"]["method"], job["spec"]["cluster"]["workers"]) == ("gsbp", 2)
    assert len(service.client.get(f"/v1/jobs/{job['id']}/decisions").json()["items"]) == 1


def test_a_failing_script_shows_through_the_storage(service, tmp_path):
    (tmp_path / "fails.py").write_text(f"{LOGS}1 / 0")
    done = run("fails.py", folder=tmp_path, GSBP_STORAGE=str(service.home / "runs"))
    assert done.stdout == "trained False\n"
    assert done.stderr.count("leaves out 'text'") == 1
    job = ended(service, "fails.py")
    assert (job["state"], job["reason"]) == ("failed", "ZeroDivisionError: division by zero")
    table = service.client.get(f"/v1/jobs/{job['id']}/metrics?format=csv").text.splitlines()
    assert [row["logged.=1+1,x"] for row in csv.DictReader(table)] == ["1.0", "6.0", "15.5", "22.5"]
    assert service.client.post(f"/v1/jobs/{job['id']}/resume").status_code == 409


def test_reporting_never_ends_a_script(tmp_path, no_ray):
    (tmp_path / "a.py").write_text(LOGS)
    for variables, said in [
        ({}, ""),
        ({"GSBP_URL": no_ray[1]}, "cannot reach the service"),
        ({"GSBP_STORAGE": str(tmp_path / "a.py/runs")}, "Not a directory"),
    ]:
        done = run("-W", "error", "a.py", folder=tmp_path, **variables)
        assert (done.returncode, done.stdout) == (0, "trained False\n")
        assert said in done.stderr if said else not done.stderr


def test_a_report_may_come_twice_and_cannot_touch_a_job(service):
    record = {"step": 10, "steps": 10, "elapsed_s": 1, "step_seconds": 1, "figures": {"loss": 2}}
    report, run_id = {"script": {"path": "twice.py"}, "records": [record]}, new_run_id()
    for _ in range(2):
        service.client.post(f"/v1/reports/{run_id}", json=report).raise_for_status()
    assert [m.loss for m in Storage(home=service.home).folder(run_id).metrics.read()] == [2]
    wait_until(lambda: service.named("twice.py"))
    assert "where it runs" in service.client.post(f"/v1/jobs/{run_id}/stop").json()["detail"]
    service.client.post(f"/v1/reports/{run_id}", json={"ending": {}}).raise_for_status()
    job_id = service.submit({})
    for other in (run_id, job_id):
        assert service.client.post(f"/v1/reports/{other}", json=report).status_code == 409
    service.client.post(f"/v1/jobs/{job_id}/stop").raise_for_status()


@pytest.mark.parametrize("route", ["jobs", "comparisons"])
def test_a_service_runs_no_script_by_default(service, route):
    spec = {"script": {"path": str(service.home / "data/a.py"), "score": "a", "goal": "minimize"}}
    answer = service.client.post(f"/v1/{route}", json=spec if route == "jobs" else {"spec": spec})
    assert answer.status_code == 422
    assert "started with no --script-root" in answer.text
