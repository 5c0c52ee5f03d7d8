"""The way by which a GPU worker gets its batches, on real processes. Only pinning is left out."""

import os
import sqlite3
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils._pytree import tree_map_only

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.training.batches import Loaders, Sampler, load_batches
from gsbp_ray.training.loader_server import LoaderServer
from gsbp_ray.training.loop import Trainer
from gsbp_ray.transport.torch_transport import TorchTransport
from gsbp_ray.workloads.data.boxes import Boxes
from gsbp_ray.workloads.tasks import open_task
from harness.local_run import create_run, load_model, run_locally
from harness.ranks import forkserver, run_ranks
from harness.service import wait_until
from tests.support.boxes import write_voc
from tests.support.images import colour_data, write_classes
from tests.support.language import text_data
from tests.support.processes import alive

CPU = torch.device("cpu")


class Points:
    """A user's data set that cannot be pickled. Files in its folder tell it how to misbehave."""

    classes = "left", "right"

    def __init__(self, path):
        self._folder, self._database = Path(path), sqlite3.connect(":memory:")
        self._points = torch.randn(200, 2)
        with (self._folder / "opened").open("a") as notes:
            print(repr(os.environ.get("CUDA_VISIBLE_DEVICES")), file=notes)

    def __len__(self):
        return len(self._points)

    def __getitem__(self, index):
        if (self._folder / "hang").exists():
            (self._folder / "hanging").touch()
            time.sleep(600)
        if (self._folder / "fail").exists() and torch.utils.data.get_worker_info():
            raise KeyError("the real cause")
        return self._points[index] + torch.rand(2), int(self._points[index, 0] > 0)


def own_data(folder):
    return {"name": f"{__name__}:Points", "path": str(folder)}


def task_of(data):
    model = {"name": "ssdlite320_mobilenet_v3_large"} if data["name"] == "voc" else {}
    return open_task(JobSpec(model=model, data=data), CPU)


def orders_for(task, steps=12):
    return Sampler(len(task.data.train), 2, 0, 1, seed=0).steps(0, steps)


@pytest.mark.parametrize(
    ("device", "asked", "has_server"), [("cuda", None, True), ("cuda", 0, False), ("cpu", 2, False)]
)
def test_only_a_gpu_worker_with_loaders_starts_a_server(device, asked, has_server):
    spec = JobSpec(training={"loader_processes": asked})
    assert bool(Loaders.of(spec, torch.device(device)).server) == has_server


@pytest.mark.full
@pytest.mark.parametrize("write", [write_voc, text_data, own_data])
def test_a_server_makes_the_same_batches(tmp_path, write):
    task, server = task_of(write(tmp_path)), LoaderServer(CPU)
    first = [(torch.arange(1), 0)]
    for method, orders in (
        (task.training_batch, list(orders_for(task))),
        (task.validation_batch, first),
        (task.validation_batch, []),
    ):
        served, own = (list(load_batches(method, orders, *how)) for how in [(2, server), (0,)])
        # The oldest torch cannot compare dataclasses.
        torch.testing.assert_close(*tree_map_only(Boxes, vars, (served, own)), rtol=0, atol=0)


def train_as_on_a_gpu(rank, folder):
    """Returns how often this worker has forked."""
    forks = []
    os.register_at_fork(before=lambda: forks.append(1))
    Loaders.of = lambda spec, device: Loaders(2, LoaderServer(device))
    Trainer(folder.read_run(), folder, TorchTransport(), CPU, 0).train()
    return len(forks)


def test_a_job_trains_the_same_model_and_its_worker_never_forks(tmp_path):
    spec = {
        "data": {"augment": ["crop", "rand_augment"]},
        "training": {"max_steps": 12, "eval_every_steps": 4, "mixup": 0.2},
        "cluster": {"workers": 1},
    }
    folder = create_run(tmp_path, **spec)
    assert run_ranks(1, train_as_on_a_gpu, folder) == [0]
    plain = run_locally(tmp_path, **spec)
    torch.testing.assert_close(load_model(folder), load_model(plain), rtol=0, atol=0)
    assert [m.scores for m in folder.metrics.read()] == [m.scores for m in plain.metrics.read()]


@pytest.mark.full
def test_validations_open_nothing_anew_and_leave_no_loaders(tmp_path):
    task, server = task_of(own_data(tmp_path)), LoaderServer(CPU)
    training = load_batches(task.training_batch, orders_for(task, 10**9), 2, server)
    for _ in range(3):
        next(training)
        assert (
            len(list(load_batches(task.validation_batch, [(torch.arange(4), 0)], 2, server))) == 1
        )
    assert (tmp_path / "opened").read_text().splitlines()[1:] == ["''"]
    process = psutil.Process(server._process.pid)
    wait_until(lambda: len(alive(process.children())) == 2, 60)
    training.close()
    wait_until(lambda: not alive(process.children()), 60)


@pytest.mark.full
def test_a_loaders_error_and_the_servers_death_reach_the_worker(tmp_path):
    task, server = task_of(own_data(tmp_path)), LoaderServer(CPU)
    (tmp_path / "fail").touch()
    with pytest.raises(KeyError, match="the real cause"):
        next(load_batches(task.training_batch, orders_for(task), 2, server))
    (tmp_path / "fail").unlink()
    next(batches := load_batches(task.training_batch, orders_for(task, 10**9), 2, server))
    server._process.kill()
    for each in batches, load_batches(task.training_batch, orders_for(task), 2, server):
        with pytest.raises(RuntimeError, match=r"the loaders' server, .* has ended"):
            list(each)


@pytest.mark.full
def test_data_that_change_before_the_server_opens_them_are_refused(tmp_path):
    task = task_of(colour_data(tmp_path))
    write_classes(tmp_path / "train/red/more", 1, names=["red"], seed=5)
    with pytest.raises(SetupError, match=r"found 96 training .* then found 97 training"):
        next(load_batches(task.training_batch, orders_for(task), 2, LoaderServer(CPU)))


def load_for_ever(folder):
    task, server = task_of(own_data(folder)), LoaderServer(CPU)
    next(batches := load_batches(task.training_batch, orders_for(task, 10**9), 2, server))
    (folder / "hang").touch()
    list(batches)


@pytest.mark.full
def test_a_server_and_loaders_that_hang_end_with_their_worker(tmp_path):
    (worker := forkserver.Process(target=load_for_ever, args=[tmp_path])).start()
    wait_until((tmp_path / "hanging").exists, 120)
    descendants = psutil.Process(worker.pid).children(recursive=True)
    worker.kill()
    assert len(descendants) == 3
    wait_until(lambda: not alive(descendants), seconds=60)
