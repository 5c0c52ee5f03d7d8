"""The training loop when it is told to leave, loses its storage, or has fewer workers."""

import time
from pathlib import Path

import pytest
import torch
from torch import nn

from gsbp_ray import ExchangeError
from gsbp_ray.records.causes import Cause, Interruption
from gsbp_ray.records.run import Result
from gsbp_ray.runs.launch import Launch, ReplacedError
from gsbp_ray.runs.store.checkpoints import step_of
from gsbp_ray.runs.store.files import Files
from gsbp_ray.runs.store.outage import StorageTimeoutError
from gsbp_ray.training import checkpoints
from gsbp_ray.training.loop import Trainer
from gsbp_ray.transport.torch_transport import TorchTransport
from harness.local_run import continue_locally, create_run, load_model, run_locally
from harness.ranks import outcomes, run_ranks
from tests.jobs.test_checkpoints import assert_same_run
from tests.support.images import colour_data

TRAINING = {"batch_size": 8, "epochs": 3, "log_every_steps": 2}  # 18 steps


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    data = colour_data(tmp_path_factory.mktemp("colours"))
    return {"data": data, "training": TRAINING, "optimizer": {"lr": 0.01}}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, spec):
    return run_locally(tmp_path_factory.mktemp("runs"), **spec)


def trainer_of(folder, *interruption):
    return Trainer(
        folder.read_run(), folder, TorchTransport(), torch.device("cpu"), 0, *interruption
    )


def steps_of(trainer):
    return trainer.parallel.exchange.stats().steps


def interrupted(rank, folder, interruption, step, in_validation=False):
    """Only rank 1 hears of it."""

    def heard():
        is_due = steps_of(trainer) >= step and not (in_validation and trainer.model.training)
        return interruption if rank == 1 and is_due else Interruption.NONE

    trainer = trainer_of(folder, heard)
    return trainer.train()


def interrupt(folder, interruption, *when):
    folder.begin_attempt()
    assert run_ranks(2, interrupted, folder, interruption, *when) == [interruption] * 2
    return list(folder.metrics.read())[-1], step_of(folder.checkpoints.committed()[0])


@pytest.mark.parametrize("step", [6, 18])
def test_an_urgent_stop_cuts_a_validation_short_and_the_next_attempt_makes_up_for_it(
    tmp_path, spec, undisturbed, step
):
    folder = create_run(tmp_path, **spec)
    last, saved = interrupt(folder, Interruption.STOP_NOW, step, True)
    assert (last.step, last.accuracy, saved, folder.has_model()) == (step, None, step, True)
    assert_same_run(continue_locally(folder), undisturbed)
    assert folder.read_status().summary.accuracy == undisturbed.read_status().summary.accuracy


def test_a_job_that_seldom_records_still_stops_within_ten_steps(tmp_path, spec):
    seldom = TRAINING | {"log_every_steps": 1000, "eval_every_steps": 1000}
    folder = create_run(tmp_path, **spec | {"training": seldom})
    last, saved = interrupt(folder, Interruption.STOP, 3)
    assert (last.step, saved, folder.has_model()) == (10, 10, True)
    assert last.accuracy is not None


def with_a_failing_disk(rank, folder, failing_ranks, steps, seconds):
    """Writes fail from the first of `steps` to the last, and then for `seconds` more."""
    trainer, write, ends = trainer_of(folder), Files.write, []

    def write_or_fail(*arguments, **keywords):
        if steps_of(trainer) >= steps[-1] and not ends:
            ends.append(time.monotonic() + seconds)
        is_over = ends and time.monotonic() >= ends[0]
        if rank in failing_ranks and steps_of(trainer) >= steps[0] and not is_over:
            raise OSError("the disk is away")
        write(*arguments, **keywords)

    Files.write, checkpoints.RETRY_S = write_or_fail, 0
    trainer.train()


@pytest.mark.parametrize("failing_ranks", [[0, 1], [1]])
def test_a_checkpoint_that_cannot_be_written_comes_later(
    tmp_path, spec, undisturbed, failing_ranks
):
    folder = create_run(tmp_path, **spec, checkpoint={"every_steps": 8, "keep": 9})
    run_ranks(2, with_a_failing_disk, folder, failing_ranks, [5, 12], 0)
    assert list(map(step_of, folder.checkpoints.committed())) == [16, 12]
    assert len(list(Path(folder.path).glob("checkpoints/*/*"))) == 6
    assert_same_run(folder, undisturbed)


def test_the_last_writes_wait_for_the_storage_but_not_for_ever(tmp_path, spec, undisturbed):
    folder = create_run(tmp_path, **spec)
    run_ranks(2, with_a_failing_disk, folder, [0], [1, 18], 1.5)
    assert_same_run(folder, undisturbed)

    folder = create_run(tmp_path, **spec, cluster={"storage_timeout_s": 1})
    error = outcomes(2, with_a_failing_disk, folder, [0], [18], 1000)[0]
    assert isinstance(error, StorageTimeoutError)
    assert str(error) == "the storage has failed for 1 s: the disk is away"


def replaced_at_step_6(rank, folder):
    def replace():
        if rank == 0 and steps_of(trainer) == 6 and folder.read_run().launch == 0:
            Launch.latest(folder).next()
        return Interruption.NONE

    trainer = trainer_of(folder, replace)
    trainer.train()


def test_workers_whose_launch_was_replaced_write_nothing_more(tmp_path, spec):
    folder = create_run(tmp_path, **spec, checkpoint={"every_steps": 4})
    assert isinstance(outcomes(2, replaced_at_step_6, folder)[0], ReplacedError)
    assert list(map(step_of, folder.checkpoints.committed())) == [4]
    assert (folder.read_status().progress.step, folder.has_model("best")) == (4, False)


def forced_to_stop_at_step_6(rank, folder):
    def force():
        if rank == 0 and steps_of(trainer) == 6:
            Launch.latest(folder).write_result(Result(state="stopped", cause=Cause.FORCED))
        return Interruption.NONE

    trainer = trainer_of(folder, force)
    trainer.train()


def test_no_checkpoint_covers_records_that_a_forced_stop_has_dropped(tmp_path, spec, undisturbed):
    folder = create_run(tmp_path, **spec, checkpoint={"every_steps": 4})
    folder.begin_attempt()
    assert isinstance(outcomes(2, forced_to_stop_at_step_6, folder)[0], ReplacedError)
    assert list(map(step_of, folder.checkpoints.committed())) == [4]
    Launch.latest(folder).next()
    assert_same_run(continue_locally(folder), undisturbed)


def set_up_late(rank, limit_s):
    time.sleep(2 * rank)
    TorchTransport(timeout_s=0.1).await_setup(limit_s)


def test_the_set_up_has_a_time_limit_of_its_own():
    assert outcomes(2, set_up_late, 60) == [None, None]
    error = outcomes(2, set_up_late, 0.1)[0]
    assert isinstance(error, ExchangeError)
    assert "waited 0.1 s for its peers to open the data" in str(error)


def without_batch_norm(num_classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Linear(192, num_classes))


def test_dense_training_does_not_depend_on_how_many_of_its_workers_are_there(tmp_path, spec):
    spec = spec | {
        "model": {"name": f"{__name__}:without_batch_norm"},
        "data": spec["data"] | {"augment": []},
        "compression": {"method": "dense"},
        "training": TRAINING | {"batch_size": 4},
        "checkpoint": {"every_steps": 2},
        "cluster": {"workers": 4, "min_workers": 1},
    }
    calm, folder = run_locally(tmp_path, **spec), create_run(tmp_path, **spec)
    for workers, last_step in (3, 4), (1, 10), (4, None):
        continue_locally(folder, workers, last_step)
    torch.testing.assert_close(load_model(folder), load_model(calm))
    for metric, expected in zip(folder.metrics.read(), calm.metrics.read(), strict=True):
        assert (metric.step, metric.epoch, metric.lr) == (
            expected.step,
            expected.epoch,
            expected.lr,
        )
        assert metric.loss == pytest.approx(expected.loss, rel=1e-4)
    assert [metric.workers for metric in folder.metrics.read()] == [3, 3, 1, 1, 1, 4, 4, 4, 4]


@pytest.mark.parametrize("compression", [{"delay": 1}, {"ratio": "auto"}])
def test_gsbp_goes_on_through_fewer_workers_and_a_single_one(tmp_path, spec, compression):
    changes = {"checkpoint": {"every_steps": 2}, "cluster": {"workers": 3, "min_workers": 1}}
    folder = create_run(tmp_path, **spec | changes, compression=compression)
    for workers, last_step in (2, 4), (1, 8), (3, None):
        continue_locally(folder, workers, last_step)
    last = list(folder.metrics.read())[-1]
    assert (last.step, last.epoch, last.accuracy) == (12, 3, 1)
