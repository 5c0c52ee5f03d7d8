"""Jobs with sites: their loop over plain processes, and what `gsbp join` lets a hub ask for."""

import json
import signal

import pytest
import torch

from gsbp_ray import SetupError
from gsbp_ray.cli.join import Joiner, _fetch_job
from gsbp_ray.exchange.hub.protocol.join_code import JoinCode
from gsbp_ray.records.causes import Interruption
from gsbp_ray.runs.storage import Storage
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.training.loop import Trainer
from gsbp_ray.transport.lone_transport import LoneTransport
from harness.local_run import create_run, load_model
from harness.service import wait_until
from tests.support.servers import free_port

SITES = {"sites": {"min": 2}}


def work(_, folder, stop=None):
    def interruption():
        return Interruption.STOP if stop and stop.exists() else Interruption.NONE

    arguments = (
        folder.read_run(),
        folder,
        LoneTransport(),
        torch.device("cpu"),
        folder.begin_attempt(),
    )
    return Trainer(*arguments, interruption).train()


@pytest.fixture
def start_job(tmp_path, start_hub):
    def start(stop=None, **spec):
        sites = {"listen": f"127.0.0.1:{free_port()}"}
        host = create_run(tmp_path / "host", cluster={"workers": 1}, sites=sites, **spec)
        code = host.hub().read_code()
        hub = start_hub(host.hub().path, **sites)
        assert hub.code == code
        hosting = hub.site(work, host, stop)
        run = Joiner().run_of(_fetch_job(JoinCode.parse(code)), gpus=0)
        joined = Storage(str(tmp_path / "joined")).create(run)
        joined.hub().write_code(JoinCode.parse(code))
        return hub, (host, joined), [hosting, hub.site(work, joined)]

    return start


def assert_same_model(hub, folders):
    for model in map(load_model, folders):
        for name, tensor in hub.weights().items():
            assert torch.equal(model[name], tensor)


@pytest.mark.full
def test_two_sites_train_the_default_job_as_two_workers_do(start_job):
    hub, folders, processes = start_job()
    assert [process.result() for process in processes] == [Interruption.NONE] * 2
    assert_same_model(hub, folders)
    for folder in folders:
        status = folder.read_status()
        assert status.progress.step == status.progress.total_steps == 308
        assert status.summary.accuracy > 0.95
    assert max(folder.read_status().summary.compression_ratio for folder in folders) > 80
    assert hub.folder.read_status().sites[0].is_host


def test_a_killed_host_goes_on_from_the_runs_step_and_its_stop_ends_all(start_job, tmp_path):
    stop = tmp_path / "stop"
    training = {"epochs": 1000, "eval_every_steps": 10_000, "batch_size": 8}
    hub, folders, (hosting, joining) = start_job(
        stop, training=training, checkpoint={"every_steps": 20}
    )
    wait_until(folders[0].checkpoints.committed)
    hosting.signal(signal.SIGKILL)
    killed_at = hub.await_round_with([1])["step"]
    wait_until(lambda: hub.entries()[-1]["step"] > killed_at + 50)
    hosting = hub.site(work, folders[0], stop)
    hub.await_round_with([0, 1])
    stop.touch()
    assert (hosting.result(), joining.result()) == (Interruption.STOP, Interruption.NONE)
    assert_same_model(hub, folders)
    assert folders[0].read_status().progress.step > killed_at + 50


def job(**sections):
    return json.dumps(SITES | sections)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (
            {"model": {"name": "os.path:join"}},
            "model.name is not allowed here: gsbp join was not started with --allow-module os.path",
        ),
        ({"optimizer": {"name": "os:system"}}, "--allow-module os"),
        ({"training": {"loss": "os:system"}}, "--allow-module os"),
        ({"compression": {"method": "os:system"}}, "cannot with os:system"),
        (
            {
                "model": {"name": "hf:a/b", "trust_remote_code": True},
                "data": {"name": "text", "path": "a"},
            },
            "--allow-remote-code a/b",
        ),
        ({"model": {"weights": "/elsewhere/weights.pt"}}, "pass --model PATH"),
    ],
)
def test_a_hub_cannot_make_a_joiner_import_code_or_read_its_files(tmp_path, sections, message):
    with pytest.raises(SetupError, match=message):
        Joiner(data=tmp_path if "data" in sections else None).run_of(job(**sections), gpus=0)


def test_a_joiner_keeps_its_own_data_machines_and_accounts(tmp_path):
    theirs = job(
        data={"name": "image_folder", "path": "/theirs"},
        training={"wandb": True},
        cluster={"workers": 64},
    )
    with pytest.raises(SetupError, match="pass --data PATH"):
        Joiner().run_of(theirs, gpus=0)
    run = Joiner(data=tmp_path).run_of(theirs, gpus=3)
    assert run.data_roots == [run.spec.data.path] == [str(tmp_path)]
    assert (run.spec.cluster.workers, run.spec.cluster.use_gpu, run.spec.training.wandb) == (
        3,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"sites": {"listen": "7070"}}, "not an address"),
        ({"sites": {"listen": "0.0.0.0:0"}}, "a port of its own"),
        (SITES | {"compression": {"method": "dense"}}, "cannot with dense"),
    ],
)
def test_specs_that_a_hub_cannot_serve_are_refused(spec, message):
    with pytest.raises(ValueError, match=message):
        JobSpec.model_validate(spec)


def test_a_joiner_runs_only_its_own_copy_of_a_script_with_its_own_arguments(tmp_path):
    (own := tmp_path / "train.py").touch()
    theirs = job(script={"path": "/theirs/train.py", "args": ["--plugin", "x"]})
    for joiner in Joiner(), Joiner(script=own):
        with pytest.raises(SetupError, match="--script PATH -- --plugin x"):
            joiner.run_of(theirs, gpus=0)
    script = Joiner(script=own, arguments=["--fast"]).run_of(theirs, gpus=0).spec.script
    assert (script.path, list(script.args)) == (str(own), ["--fast"])
