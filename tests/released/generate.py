"""Writes what a release stores, and a list of its interface, with that release's own code.

From the root of this repository:

    release=e1f93b6 here=$PWD checkout=$(mktemp -d)
    git archive $release | tar -x -C $checkout
    cp -r tests/released $checkout/tests/ && cd $checkout
    PYTHONPATH=$PWD:$PWD/api $here/.venv/bin/python -m tests.released.generate \
        $here/tests/released/$release

It needs no Ray. Unlike the tests, it may use the release's internals. Never write a release's
fixtures again to make a test pass: users still hold files like the old ones. The commit that added
a release's fixtures has the generator that wrote them.
"""

import dataclasses
import json
import os
import re
import shutil
import signal
import sqlite3
import sys
import tarfile
import tempfile
from contextlib import closing
from copy import deepcopy
from pathlib import Path

import safetensors.torch
import torch
from PIL import Image
from sklearn.datasets import load_digits

import gsbp_api
import gsbp_ray
from gsbp_ray.exchange.hub.server.ledger import Ledger
from gsbp_ray.records.causes import STOPS, Cause
from gsbp_ray.records.run import Heartbeat, Result
from gsbp_ray.runs.launch import Launch
from gsbp_ray.runs.storage import Storage
from gsbp_ray.runs.store.hub_folder import HubFolder
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.methods import METHODS
from gsbp_ray.training.inspection import check_data
from gsbp_ray.workloads.models.resnet_mini import ResNetMini
from harness.local_run import continue_locally, create_run, load_model, run_locally
from harness.ranks import run_ranks
from harness.service import REPOSITORY, gsbp, wait_until
from harness.sites import LiveHub
from tests.released import interface
from tests.released.answers import answer, serve_without_ray
from tests.released.scripts import (
    E02DD01_CASES,
    LAST_STEP,
    PORTABLE_CASE,
    STRIDES,
    Script,
    SplitScript,
    cases_by_workers,
)

PYTHONPATH = f"{REPOSITORY}:{REPOSITORY / 'api'}"
WORKLOAD = "tests.released.workload"
HALFWAY = 20
STOPPED = {
    "gsbp-2": {},
    "gsbp-3-delay-1": {"workers": 3, "delay": 1},
    "gsbp-2-auto": {"ratio": "auto"},
    "dense-2": {"method": "dense"},
}


def main(destination):
    for package in (gsbp_ray, gsbp_api):
        if not Path(package.__file__).is_relative_to(REPOSITORY) or (REPOSITORY / ".git").exists():
            sys.exit(f"{package.__file__} is not from a release's archive.\n{__doc__}")
    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as stored, tempfile.TemporaryDirectory() as scratch:
        stored, scratch = Path(stored), Path(scratch)
        write_states(stored / "states")
        run_ranks(2, _save_split_script, stored / "split")
        write_hubs(stored / "hubs")
        write_export(stored / "export", scratch)
        with serve_without_ray(stored / "home", PYTHONPATH=PYTHONPATH) as service:
            write_jobs(service, stored, scratch)
            write_interface(service, destination)
        for name in ("serve.log", "service.lock"):
            (stored / "home" / name).unlink()
        pack(stored, destination / "stored.tar.xz")


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def write_states(folder):
    """For each case, each rank's state, and its weights at the save and at the last step."""
    expected = {}
    for workers, names in cases_by_workers(E02DD01_CASES).items():
        ranks = run_ranks(workers, _save_and_go_on, names, folder)
        expected |= {name: [results[name] for results in ranks] for name in names}
    write_json(folder / "expected.json", expected)


def _save_and_go_on(rank, names, folder):
    results = {}
    for name in names:
        case = E02DD01_CASES[name]
        script = Script(case, rank).train_to(case.saved_after)
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / f"rank-{rank}.pt").write_bytes(saved := script.save())
        results[name] = {"totals": script.totals()}
        weights = {
            "local": script.local_weights(),
            # Of a copy, since it ends the exchanges in flight.
            "global": Script(case, rank).load(saved).global_weights(),
            "last_global": script.train_to(LAST_STEP).global_weights(),
        }
        safetensors.torch.save_file(weights, folder / name / f"weights-{rank}.safetensors")
        if name == PORTABLE_CASE:
            script = Script(case, rank).train_to(case.saved_after)
            state = {"optimizer": script.optimizer.portable_state_dict()}
            if rank == 0:
                state["model"] = script.model.state_dict()
                torch.save(state, folder / name / "portable.pt")
    return results


def _save_split_script(rank, folder):
    """By then it corrects a drift, and has rounds in flight."""
    script = SplitScript().train(rank, 60)
    state = {"optimizer": deepcopy(script.optimizer.state_dict()), "local": script.weights()}
    script.train(rank, 60).optimizer.finish()
    folder.mkdir(exist_ok=True)
    torch.save(state | {"last_loss": script.loss()}, folder / f"rank-{rank}.pt")


def write_hubs(folder):
    """A run that has ended; one whose hub was killed, with its shared weights; a site's state."""
    for name, steps in {"ended": 40, "killed": 10**6}.items():
        with LiveHub(folder / name) as hub:
            sites = [hub.site(_train_as_site, steps, folder) for _ in range(2)]
            if name == "ended":
                [each.result() for each in (*sites, hub.process)]
                continue
            wait_until(lambda: len(hub.entries()) > 10)
            hub.process.signal(signal.SIGTERM)  # so that the state has an outer momentum
            hub.process.result()
            hub.start()
            for _ in range(10):
                hub.await_round_with([0, 1])
    shutil.copytree(folder / "killed", copy := folder / "copy")
    Ledger.open(HubFolder(copy)).save(waits=True)
    (copy / "model.safetensors").rename(folder / "killed.safetensors")
    shutil.rmtree(copy)


def _train_as_site(code, steps, folder):
    os.environ["GSBP_SITE"] = "a machine"
    script = SplitScript(join=code)
    script.train(script.optimizer.site, 20)
    state = {"model": script.model.state_dict(), "optimizer": script.optimizer.state_dict()}
    if steps < 100 and script.optimizer.site == 0:
        torch.save(state, folder / "site.pt")
    script.train(script.optimizer.site, steps - 20).optimizer.finish()


def write_export(folder, scratch):
    """Only the head is trained, and the rest has three values a tensor, so that it packs small."""
    torch.manual_seed(0)
    model = ResNetMini(10)
    for weight in model.parameters():
        if weight.ndim == 4:
            weight.data = torch.randint(-1, 2, weight.shape) * (3 / weight[0].numel()) ** 0.5
    safetensors.torch.save_file(model.state_dict(), start := scratch / "start.safetensors")
    frozen = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Conv2d)]
    run = run_locally(
        scratch,
        model={"weights": str(start), "freeze": frozen},
        compression={"ratio": 20},
        training={"epochs": 3},
    )
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(b"".join(run.read_model()))
    for index, pixels in enumerate(load_digits().images[:3]):
        # Neither square nor at the model's size, so that the preprocessing counts.
        image = Image.fromarray((pixels * 15).astype("uint8")).resize((28, 24))
        image.save(folder / f"{index}.png")
    arguments = folder / "model.safetensors", *sorted(folder.glob("*.png")), "--top", 3, "--json"
    printed = gsbp("predict", *arguments, PYTHONPATH=PYTHONPATH)
    write_json(folder / "expected.json", [r["predictions"] for r in json.loads(printed.stdout)])


def spec_of(name, method="gsbp", workers=2, **compression):
    """Rates and momentum are powers of two, which fused multiply-adds round as plain ones do."""
    return {
        "name": name,
        "model": {"name": f"{WORKLOAD}:RoundedLinear"},
        "data": {"name": f"{WORKLOAD}:noisy_patterns"},
        "compression": {"method": method, "ratio": 25} | compression,
        "optimizer": {
            "lr": 2**-7 / STRIDES.get(workers, 1),
            "momentum": 0.5,
            "weight_decay": 0,
            "schedule": "constant",
            "warmup_fraction": 0,
        },
        "training": {
            "loss": f"{WORKLOAD}:squared_error",
            "batch_size": 8,
            "max_steps": 2 * HALFWAY,
            "log_every_steps": 5,
            "eval_every_steps": 10,
        },
        "checkpoint": {"every_steps": HALFWAY},
        "cluster": {"workers": workers},
    }


def write_jobs(service, stored, scratch):
    storage = Storage(str(service.home / "runs"))

    def post(path, body, key):
        response = service.client.post(path, json=body, headers={"Idempotency-Key": key})
        created = response.raise_for_status().json()
        requests.append({"path": path, "body": body, "key": key, "id": created["id"]})
        return created

    def launch(job_id):
        """What the dispatcher and the driver do once Ray has taken a job."""
        with closing(sqlite3.connect(service.home / "jobs.db", timeout=30)) as database, database:
            database.execute("UPDATE jobs SET state = 'starting' WHERE id = ?", [job_id])
        folder = storage.folder(job_id)
        Launch.latest(folder).write_heartbeat(Heartbeat())
        folder.add_log("The first chunk of the log.\n")
        return folder

    def end(folder, state, reason=None):
        folder.add_log(f"Größe ≈ 1\nThe job {state}.\n")
        Launch.latest(folder).write_result(Result(state=state, reason=reason))
        service.wait(folder.id)

    requests, stopped = [], {}
    finished = post("/v1/jobs", spec_of("finished"), "a-job")["id"]
    folder = launch(finished)
    folder.write_data_report(check_data(JobSpec.model_validate(spec_of("finished")), None))
    end(continue_locally(folder), "succeeded")
    for name, settings in STOPPED.items():
        spec = spec_of(f"stopped {name}", **settings)
        folder = continue_locally(launch(service.submit(spec)), last_step=HALFWAY)
        service.client.post(f"/v1/jobs/{folder.id}/stop").raise_for_status()
        end(folder, "stopped", STOPS[Cause.REQUESTED])
        going_on = continue_locally(continue_locally(create_run(scratch, **spec), None, HALFWAY))
        safetensors.torch.save_file(load_model(going_on), stored / f"{name}.safetensors")
        stopped[name] = folder.id

    request = {"spec": spec_of("compared"), "seeds": [0, 1], "also": [{"ratio": 25, "delay": 1}]}
    comparison = post("/v1/comparisons", request, "a-comparison")
    for entry in comparison["entries"]:
        for job_id in entry["job_ids"]:
            end(continue_locally(launch(job_id)), "succeeded")

    end(launch(service.submit(spec_of("failed"))), "failed", "training has diverged")
    running = continue_locally(launch(service.submit(spec_of("running"))), last_step=10)
    service.wait(running.id, ["running"])
    launch(service.submit(spec_of("starting")))
    service.client.post(f"/v1/jobs/{service.submit(spec_of('never started'))}/stop")
    post("/v1/jobs", {"name": "queued, with every default"}, "a-queued-job")
    found = run_locally(storage.location, **spec_of("found in the storage", "topk"))
    Launch.latest(found).write_result(Result(state="succeeded"))
    wait_until(lambda: service.named("found in the storage"))
    service.wait(found.id)

    paths = ["/v1/jobs", "/v1/jobs?state=stopped&name=gsbp", "/v1/jobs?limit=3", "/v1/comparisons"]
    paths.append(f"/v1/jobs?limit=3&cursor={answer(service, '/v1/jobs?limit=3')['next']}")
    paths += [f"/v1/comparisons/{comparison['id']}{query}" for query in ("", "?bandwidth_mbit=10")]
    outputs = ["", "/metrics", "/layers", "/decisions", "/data", "/logs"]
    outputs += ["/model", "/model?which=best"]
    paths += [f"/v1/jobs/{job_id}{output}" for job_id in storage.run_ids() for output in outputs]
    views = ["metrics?format=csv", "metrics?after_step=20", "metrics?points=100", "logs?tail=1"]
    paths += [f"/v1/jobs/{finished}/{view}" for view in views]
    answers = {path: answer(service, path) for path in paths}
    jobs = {"finished": finished, "stopped": stopped, "halfway": HALFWAY}
    write_json(stored / "jobs.json", jobs | {"requests": requests, "answers": answers})


def write_interface(service, destination):
    docs = "".join(page.read_text() for page in (REPOSITORY / "docs").glob("*.md"))
    documented = set(re.findall(r"GSBP_[A-Z_]+", docs))
    lines = [
        f"{json.dumps(name)}: {json.dumps(facts)}"
        for name, facts in interface.describe(service).items()
        if not name.startswith("environment") or name.split()[-1] in documented
    ]
    (destination / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    methods = {name: dataclasses.asdict(facts.options()) for name, facts in METHODS.items()}
    write_json(destination / "methods.json", methods)


def pack(folder, archive):
    def without_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    for path in folder.rglob("*"):
        for place in (folder.parent, REPOSITORY, sys.prefix):
            assert path.is_dir() or f"{place}/".encode() not in path.read_bytes(), (path, place)
    with tarfile.open(archive, "w:xz") as tar:
        for path in sorted(folder.iterdir()):
            tar.add(path, path.name, filter=without_owner)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
