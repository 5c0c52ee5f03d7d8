"""A resume loses no model, and says what has become of the data and of the checkpoints."""

import shutil
from pathlib import Path

import pytest
import torch

from gsbp_ray.errors import SetupError
from gsbp_ray.training.loop import Trainer
from gsbp_ray.transport.torch_transport import TorchTransport
from harness.local_run import continue_locally, create_run, load_model
from harness.ranks import run_ranks
from tests.support.images import write_classes

SPEC = {
    "training": {"batch_size": 4, "epochs": 3, "log_every_steps": 1, "eval_every_steps": 2},
    "checkpoint": {"every_steps": 4},
    "optimizer": {"lr": 0.01},
}


@pytest.fixture
def run(tmp_path):
    write_classes(tmp_path / "set", 20)
    data = {"name": "image_folder", "path": str(tmp_path / "set")}
    return create_run(tmp_path / "runs", data=data, **SPEC)


def test_changed_data_are_refused_or_named(run, tmp_path):
    continue_locally(run, last_step=8)
    split, checkpoints = run.files.read("split.npz"), run.checkpoints.committed()
    (tmp_path / "set/red").rename(tmp_path / "set/amber")
    with pytest.raises(SetupError, match="classes that are gone: red; classes that are new: amber"):
        continue_locally(run)
    assert (run.files.read("split.npz"), run.checkpoints.committed()) == (split, checkpoints)

    (tmp_path / "set/amber").rename(tmp_path / "set/red")
    write_classes(tmp_path / "more", 1)
    shutil.move(tmp_path / "more/red/0.png", tmp_path / "set/red/00.png")
    status = continue_locally(run).read_status()
    assert (status.progress.step, status.progress.total_steps) == (18, 18)
    assert status.notice.endswith("new or changed training images: 1")
    assert run.read_data_report().train.samples == 55
    assert (run.earlier_data().split.sides.size, run.metrics.overview()[-1].eval_samples) == (60, 6)


def test_a_run_that_begins_anew_keeps_its_better_model(tmp_path):
    run = create_run(
        tmp_path, training={"max_steps": 20, "eval_every_steps": 4}, checkpoint={"every_steps": 4}
    )
    best, weights = continue_locally(run).models()["best"], load_model(run, "best")
    assert best.step > 4
    shutil.rmtree(Path(run.path, "checkpoints"))
    continue_locally(run, last_step=4)
    assert run.models()["best"] == best
    torch.testing.assert_close(load_model(run, "best"), weights, rtol=0, atol=0)


def notices_while_checkpoints_fail(rank, folder):
    trainer = Trainer(folder.read_run(), folder, TorchTransport(), torch.device("cpu"), 0)
    after_step, blocker, notices = trainer._after_step, Path(folder.path, "checkpoints"), {}

    def observe(step, meter):
        if rank == 0 and step in (1, 6):
            blocker.touch() if step == 1 else blocker.unlink()
        left = after_step(step, meter)
        if rank == 0 and step == 5:
            trainer._recorder.flush()
            notices[step] = folder.read_status().notice
        return left

    trainer._after_step = observe
    trainer.train()
    return notices


def test_a_job_that_cannot_save_checkpoints_says_so(run):
    notices = run_ranks(2, notices_while_checkpoints_fail, run)[0]
    assert notices[5].startswith("no checkpoint can be saved")
    assert run.read_status().notice.startswith("checkpoints could not be saved for a while")
