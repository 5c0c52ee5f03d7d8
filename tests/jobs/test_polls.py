"""Records, and the question whether to leave, travel while the workers train on."""

import pytest
import torch.distributed as dist

from gsbp_ray.records.causes import Interruption
from gsbp_ray.runs.store.checkpoints import step_of
from gsbp_ray.training.meter import Meter
from harness.local_run import create_run
from harness.ranks import outcomes, run_ranks
from tests.jobs.test_interruptions import steps_of, trainer_of
from tests.support.images import colour_data

QUICK_MS, SLOW_MS = 1, 60_000


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return colour_data(tmp_path_factory.mktemp("colours"))


def run_of(storage, data, log_every_steps, **sections):
    training = {"batch_size": 2, "max_steps": 45, "epochs": 9, "eval_every_steps": 1000}
    training["log_every_steps"] = log_every_steps
    return create_run(storage, data=data, training=training, optimizer={"lr": 0.001}, **sections)


def train(rank, folder, step_ms, around=None, stop_from=None):
    """Each rank claims its `step_ms`. Only rank 1 hears of the stop."""

    def heard():
        is_due = rank == 1 and stop_from and steps_of(trainer) >= stop_from
        return Interruption.PREEMPTION if is_due else Interruption.NONE

    Meter.step_ms = lambda _: step_ms[rank]
    trainer = trainer_of(folder, heard)
    after_step = trainer._after_step
    if around:
        trainer._after_step = lambda step, meter: around(
            rank, step, lambda: after_step(step, meter)
        )
    return trainer.train()


def recorded(folder):
    return [metric.step for metric in folder.metrics.read()]


def hold_back_rank_1(rank, step, after_step):
    """It does not end step 20 before rank 0 has."""
    store = dist.distributed_c10d._get_default_store()
    if (rank, step) == (1, 20):
        store.wait(["passed"])
    left = after_step()
    if (rank, step) == (0, 20):
        store.set("passed", "")
    return left


@pytest.mark.parametrize(("every", "steps"), [(10, [10, 20, 30, 40, 45]), (1000, [45])])
def test_a_worker_passes_a_poll_that_its_peer_has_not_reached(tmp_path, data, every, steps):
    folder = run_of(tmp_path, data, every, cluster={"timeout_s": 30})
    run_ranks(2, train, folder, [QUICK_MS] * 2, hold_back_rank_1)
    assert recorded(folder) == steps


def test_late_records_are_those_of_a_job_that_waits_for_each(tmp_path, data):
    def records(step_ms):
        folder = run_of(tmp_path, data, 3, checkpoint={"every_steps": 16})
        run_ranks(2, train, folder, [step_ms] * 2)
        names = {"step", "epoch", "lr", "loss", "residual_norm", "bytes_sent", "sampling"}
        return [metric.model_dump(include=names) for metric in folder.metrics.read()]

    late = records(QUICK_MS)
    assert [record["step"] for record in late] == sorted([*range(3, 46, 3), 16, 32])
    assert late == records(SLOW_MS)


@pytest.mark.parametrize(
    ("step_ms", "every", "steps"),
    [
        ([QUICK_MS, QUICK_MS], 10, [10, 20, 30]),
        ([QUICK_MS, QUICK_MS], 7, [7, 14, 21, 24]),
        ([600, QUICK_MS], 10, [10, 20, 23]),
        ([QUICK_MS, SLOW_MS], 10, [10, 20]),
        ([QUICK_MS, SLOW_MS], 1000, [20]),
    ],
)
def test_the_slower_the_steps_the_fewer_pass_before_a_stop(tmp_path, data, step_ms, every, steps):
    folder = run_of(tmp_path, data, every)
    assert run_ranks(2, train, folder, step_ms, stop_from=12) == [Interruption.PREEMPTION] * 2
    assert recorded(folder) == steps
    assert list(map(step_of, folder.checkpoints.committed())) == steps[-1:]


def test_a_save_by_the_clock_comes_with_the_next_record(tmp_path, data):
    folder = run_of(tmp_path, data, 10, checkpoint={"keep": 9})
    run_ranks(2, overdue_from_step_15_to_30, folder)
    assert recorded(folder) == [10, 20, 30, 40, 45]
    assert list(map(step_of, folder.checkpoints.committed())) == [30]


def overdue_from_step_15_to_30(rank, folder):
    Meter.step_ms = lambda _: 600  # answers come three steps late
    trainer = trainer_of(folder)
    trainer._checkpoints.is_overdue = lambda: rank == 1 and 15 <= steps_of(trainer) <= 30
    trainer.train()


def fail_at_step_22(rank, step, after_step):
    if step == 22:
        raise ArithmeticError
    return after_step()


def test_a_failure_keeps_the_record_that_was_on_its_way(tmp_path, data):
    folder = run_of(tmp_path, data, 10)
    errors = outcomes(2, train, folder, [QUICK_MS] * 2, fail_at_step_22)
    assert any(isinstance(error, ArithmeticError) for error in errors)
    assert recorded(folder) == [10, 20]
