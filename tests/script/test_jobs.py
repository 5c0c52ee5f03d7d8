"""Users' scripts on a real cluster: faults, stops, requirements, trainers and comparisons."""

import json
import shutil
import subprocess
import sys
import zipfile
from itertools import pairwise

import psutil
import pytest

from harness.service import BIN, REPOSITORY, clean_environment, serve, wait_until

pytestmark = pytest.mark.full

TELLS = """
import json, os, sys, beside
seen = {"arguments": sys.argv[1:], "folder": os.getcwd(), "name": __name__, **os.environ}
json.dump(seen, open(f"{os.environ['GSBP_CHECKPOINT_DIR']}/{os.environ['RANK']}.json", "w"))
"""
FAILS = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
if dist.get_rank() == 1:
    raise KeyError("the real cause")
dist.all_reduce(torch.ones(1))
"""
LEAVES_EARLY = FAILS.replace('raise KeyError("the real cause")', "exit()")
SAVES = """
import os, pathlib, subprocess, sys
if os.environ["RANK"] == "0":
    folder = pathlib.Path(os.environ["GSBP_CHECKPOINT_DIR"])
    (folder / "out").mkdir()
    (folder / "out/my é.txt").write_text(os.environ["MY_TOKEN"][::-1])
    child = sys.executable, "-c", "import time; time.sleep(99)", "left-behind"
    subprocess.Popen(child, start_new_session=True)
    print(os.environ["MY_TOKEN"])
    for number in range(200_000):
        print("line", number)
    print("the result")
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = shutil.copytree(REPOSITORY / "examples", tmp_path_factory.mktemp("code") / "my code")
    scripts = {"tells": TELLS, "fails": FAILS, "leaves": LEAVES_EARLY, "saves": SAVES, "beside": ""}
    for name, code in scripts.items():
        (root / f"{name}.py").write_text(code)
    return root


@pytest.fixture(scope="module")
def service(tmp_path_factory, root):
    with serve(
        tmp_path_factory.mktemp("home"), "--script-root", root, "--allow-env", "MY_*"
    ) as running:
        yield running


def files_of(service, job_id):
    return service.home / "runs" / job_id / "script"


def test_a_script_is_started_as_torchrun_would_with_its_arguments_as_text(service, root):
    words = ["$HOME", "a b; exit 1", "`id`", "", "é\n", "{}", "--seed={GSBP_SEED}"]
    spec = {"script": {"path": "tells.py", "args": words}, "training": {"seed": 7}}
    job = service.wait(service.submit(spec))
    assert job["state"] == "succeeded", job["reason"]
    for rank in "01":
        seen = json.loads((files_of(service, job["id"]) / f"{rank}.json").read_text())
        assert seen["arguments"] == [*words[:-1], "--seed=7"]
        assert (seen["folder"], seen["name"]) == (str(root), "__main__")
        names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR"
        assert [seen[name] for name in names] == [rank, rank, "2", "2", "0", "127.0.0.1"]


def test_nothing_outside_the_roots_runs(service, root, tmp_path):
    (root / "link.py").symlink_to(tmp_path / "other.py")
    for path in ("link.py", "../other.py", str(tmp_path / "other.py")):
        answer = service.client.post("/v1/jobs", json={"script": {"path": path}})
        assert (answer.status_code, "outside the script roots" in answer.text) == (422, True)
    job = service.wait(service.submit({"script": {"path": "tells.py", "requirements": "../r.txt"}}))
    assert (job["state"], "lies outside" in job["reason"]) == ("failed", True)


def test_a_scripts_own_error_is_the_reason_and_is_not_tried_again(service):
    job = service.wait(service.submit({"script": {"path": "fails.py"}}))
    assert job["reason"] == "the script's rank 1 ended with exit code 1: KeyError: 'the real cause'"
    assert (job["state"], job["notice"]) == ("failed", None)
    assert 'raise KeyError("the real cause")' in (log := service.logs(job["id"]))
    assert "WorkerError" not in log


def test_a_rank_that_exits_early_is_named_and_not_tried_again(service):
    job = service.wait(service.submit({"script": {"path": "leaves.py"}}))
    assert (job["state"], job["notice"]) == ("failed", None)
    assert job["reason"].startswith("the script's rank 1 ended with exit code 0 while rank 0")


def test_a_script_gives_back_its_files_and_its_whole_log_and_leaves_no_process(service, tmp_path):
    job = service.wait(
        service.submit({"script": {"path": "saves.py", "env": {"MY_TOKEN": "hush-hush"}}})
    )
    assert job["state"] == "succeeded", job["reason"]
    log = service.logs(job["id"])
    assert "".join(f"line {number}\n" for number in range(200_000)) + "the result\n" in log
    assert "hush-hush" not in log + json.dumps(job)
    assert not service.processes("left-behind")
    assert service.run("export", job["id"], "-o", tmp_path / "saved").returncode == 0
    assert (tmp_path / "saved/out/my é.txt").read_text() == "hsuh-hsuh"


@pytest.mark.parametrize(
    ("path", "cause"), [("tells.py", "did not log lsos"), ("no.py", "script.path")]
)
def test_a_misspelt_score_or_path_ends_a_comparison_after_its_first_run(service, path, cause):
    request = {"spec": {"script": {"path": path, "score": "lsos", "goal": "minimize"}}}
    route = service.client.post("/v1/comparisons", json=request).headers["Location"]
    wait_until(lambda: service.client.get(route).json()["state"] != "running")
    found = service.client.get(route).json()
    assert (found["runs_stopped"], cause in found["mistake"]) == (5, True)
    assert ("Clone" in found["verdict"], "Resume" in found["verdict"]) == (True, False)


def test_a_script_goes_on_after_a_kill_a_lost_worker_and_a_stop(service):
    job_id = service.submit({"script": {"path": "as_a_job.py", "args": ["--steps", "10000000"]}})

    def await_training(after=()):
        def ranks():
            assert service.job(job_id)["state"] != "failed", service.job(job_id)["reason"]
            found = set(service.processes("as_a_job.py"))
            return len(found) == 2 and found.isdisjoint(after) and list(found)

        found = wait_until(ranks)
        reached = service.job(job_id)["progress"]["step"]
        wait_until(lambda: service.job(job_id)["progress"]["step"] > reached + 200)
        return found

    ranks = await_training()
    for connection in (
        c for p in ranks for c in (*p.net_connections(), *p.parent().net_connections())
    ):
        assert connection.laddr.ip in ("127.0.0.1", "::ffff:127.0.0.1")
    ranks[0].kill()
    ranks = await_training(ranks)
    assert "killed by signal 9" in service.job(job_id)["notice"]
    ranks[1].parent().kill()
    later = await_training(ranks)
    assert all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in ranks)

    service.client.post(f"/v1/jobs/{job_id}/stop").raise_for_status()
    stopped = service.wait(job_id)
    assert (stopped["state"], stopped["cause"]) == ("stopped", "requested")
    assert not any(process.is_running() for process in later)
    service.client.post(f"/v1/jobs/{job_id}/resume").raise_for_status()
    await_training(later)
    service.client.post(f"/v1/jobs/{job_id}/stop?force=true").raise_for_status()
    service.wait(job_id)
    wait_until(lambda: not service.processes("as_a_job.py"))
    metrics = service.metrics(job_id)
    steps = [metric["step"] for metric in metrics]
    assert steps == sorted(set(steps))
    starts = [step for step in steps if step % 50 == 1]  # each start's first
    assert len(starts) == 4
    # A process that is killed just after a checkpoint takes its last records with it.
    assert all(after - before <= 10 or after in starts for before, after in pairwise(steps))
    assert service.logs(job_id).count("step 50: ") == 1


def test_requirements_are_installed_for_the_job_alone(service, root):
    with zipfile.ZipFile(root / "needed-1.0-py3-none-any.whl", "w") as wheel:
        about = {"METADATA": "Metadata-Version: 2.1\nName: needed\nVersion: 1.0\n", "RECORD": ""}
        about["WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        for name, text in about.items():
            wheel.writestr(f"needed-1.0.dist-info/{name}", text)
        wheel.writestr("needed.py", "print('it is installed')")
    (root / "needs.py").write_text("import needed, gsbp_ray\ngsbp_ray.log(answer=42)")
    lines = "--no-index\n--find-links .\nneeded==1.0  # ours\n"
    (root / "requirements.txt").write_text(lines, "utf-8-sig", newline="\r\n")
    script = {"path": "needs.py", "requirements": "requirements.txt"}
    job = service.wait(service.submit({"script": script}))
    assert (job["reason"], job["summary"]["logged"]) == (None, {"answer": 42})
    assert subprocess.run([sys.executable, "-c", "import needed"], capture_output=True).returncode


@pytest.mark.parametrize(
    ("name", "figure"),
    [("lightning", "train_loss"), ("transformers", "train_loss"), ("hook", None)],
)
def test_a_trainers_script_reports_without_a_change(service, name, figure):
    script = {"path": f"with_{name}.py", "overrule_compression": True}
    job = service.wait(
        service.submit({"script": script, "compression": {"method": "topk", "ratio": 20}})
    )
    assert job["state"] == "succeeded", service.logs(job["id"])
    assert job["summary"]["compression_ratio"] == pytest.approx(20, rel=0.2)
    assert 1 < job["summary"]["overall_ratio"] < job["summary"]["compression_ratio"]
    assert figure is None or figure in job["summary"]["logged"]


def test_a_comparison_judges_a_script_by_its_own_score(service):
    script = {"path": "as_a_job.py", "score": "loss", "goal": "minimize"}
    request = {"spec": {"script": script}, "seeds": [0, 1]}
    route = service.client.post("/v1/comparisons", json=request).headers["Location"]
    wait_until(lambda: service.client.get(route).json()["state"] != "running")
    found = service.client.get(route, params={"bandwidth_mbit": 10}).json()
    dense, ours = found["entries"]
    assert (round(dense["compression_ratio"], 2), ours["compression_ratio"] > 95) == (1, True)
    scores = [run["score"] for run in dense["runs"]]
    assert found["target"] == pytest.approx(max(scores) + 0.01 * sum(scores) / 2)
    assert (found["score_name"], ours["speedup"] > 5) == ("loss", True)
    assert found["recommendation"], found["verdict"]


def test_ray_job_submit_takes_a_script_from_its_working_folder(service, root):
    shutil.copy(REPOSITORY / "jobs/train.py", root)
    (root / "job.yaml").write_text("{name: submitted, script: {path: tells.py}}")
    command = (
        BIN / "ray",
        "job",
        "submit",
        "--working-dir",
        root,
        "--",
        "python",
        "train.py",
        "job.yaml",
    )
    environment = clean_environment(**service.ray_environment, RAY_AUTH_MODE="token")
    subprocess.run(command, env=environment, check=True)
    [job] = wait_until(lambda: service.named("submitted"))
    assert service.wait(job["id"])["state"] == "succeeded"


def test_the_doctor_finds_a_host_name_that_is_loopback(tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n127.0.1.1 node\n")
    lines = [
        f"hostname node; mount --bind {tmp_path}/hosts /etc/hosts",
        "ip link add ours type veth peer other; ip address add 10.77.0.5/24 dev ours",
        f"line=$({BIN}/gsbp doctor --torchrun); echo $? $line",
        f'eval "${{line##*run: }}"; {BIN}/gsbp doctor --torchrun',
    ]
    command = "unshare", "--net", "--uts", "--mount", "sh", "-c", "; ".join(lines)
    before, after = subprocess.check_output(
        command, env=clean_environment(), text=True
    ).splitlines()
    assert before.startswith("1 FAIL host node resolves to 127.0.1.1")
    assert after.split() == ["ok", "host", "gloo", "uses", "ours"]
