import dataclasses
import json
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gsbp_ray.compression.gsbp import update_rule
from gsbp_ray.errors import SetupError
from gsbp_ray.runs.store.checkpoints import step_of
from gsbp_ray.training.loop import Trainer
from gsbp_ray.transport.torch_transport import TorchTransport
from harness.local_run import continue_locally, create_run, load_model, run_locally
from harness.ranks import run_ranks
from tests.full.scenarios import steerable_spec
from tests.support.images import colour_data

TRAINING = {"batch_size": 8, "epochs": 3, "log_every_steps": 2}  # 18 steps


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    data = colour_data(tmp_path_factory.mktemp("colours")) | {"augment": ["flip", "crop"]}
    checkpoint = {"every_steps": 4, "keep": 2}
    return {"data": data, "training": TRAINING, "checkpoint": checkpoint, "optimizer": {"lr": 0.01}}


@pytest.fixture
def interrupted(tmp_path, spec):
    return continue_locally(create_run(tmp_path, **spec), last_step=14)


def record(folder):
    return [(m.step, m.loss, m.accuracy, m.bytes_sent) for m in folder.metrics.read()]


def assert_same_run(folder, other):
    torch.testing.assert_close(load_model(folder), load_model(other), rtol=0, atol=0)
    assert record(folder) == record(other)
    assert [m.step for m in folder.metrics.overview()] == [step for step, *_ in record(other)]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"compression": {"delay": 1}},
        {"compression": {"method": "dense"}},
        {"compression": {"method": "powersgd", "ratio": 10}, "optimizer": {"name": "adamw"}},
        {"model": {"name": "squeezenet1_1"}},  # which has dropout
    ],
    ids=["gsbp", "delay", "dense", "powersgd", "dropout"],
)
def test_a_continued_run_equals_an_undisturbed_one(tmp_path, spec, changes):
    folder = continue_locally(create_run(tmp_path, **spec | changes), last_step=10)
    assert_same_run(continue_locally(folder), run_locally(tmp_path, **spec | changes))


@pytest.mark.parametrize("saved", [5, 7], ids=["in flight", "between rounds"])
def test_a_run_continues_exactly_from_the_middle_of_a_round(tmp_path, spec, saved):
    spec = spec | {"compression": {"every": 4, "delay": 2}, "checkpoint": {"every_steps": saved}}
    folder = continue_locally(create_run(tmp_path, **spec), last_step=saved + 1)
    assert list(map(step_of, folder.checkpoints.committed())) == [saved]
    assert_same_run(continue_locally(folder), run_locally(tmp_path, **spec))
    last = list(folder.metrics.read())[-1]
    assert (last.step, last.every, last.delay, last.accuracy) == (18, 4, 2, 1)
    assert [(d.every, d.delay) for d in folder.read_decisions()] == [(4, 2)]


def test_only_the_latest_are_kept(interrupted):
    assert list(map(step_of, interrupted.checkpoints.committed())) == [12, 8]
    assert len(list(Path(interrupted.path, "checkpoints").iterdir())) == 2


def test_checkpoints_by_time(tmp_path):
    (tmp_path / "slow").touch()  # so that the steps take nine seconds on any machine
    spec = {
        "training": {"max_steps": 30, "log_every_steps": 1},
        "checkpoint": {"every_s": 4, "keep": 99},
    }
    folder = run_locally(tmp_path, **steerable_spec(tmp_path) | spec)
    elapsed_s = folder.metrics.overview()[-1].elapsed_s
    assert 1 <= len(folder.checkpoints.committed()) <= elapsed_s / 4


def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_says_so(tmp_path, spec, interrupted):
    part = Path(interrupted.path, "checkpoints/0000-0000000012/rank-1.pt")
    part.write_bytes(part.read_bytes()[:-1] + b"!")
    assert_same_run(continue_locally(interrupted), run_locally(tmp_path, **spec))
    notice = interrupted.read_status().notice
    assert "step 12 is damaged" in notice
    assert "continued from that of step 8" in notice


def test_one_without_its_manifest_does_not_exist(tmp_path, spec, interrupted):
    Path(interrupted.path, "checkpoints/0000-0000000012/manifest.json").unlink()
    assert_same_run(continue_locally(interrupted), run_locally(tmp_path, **spec))
    assert interrupted.read_status().notice is None


def test_with_no_sound_checkpoint_the_job_fails(interrupted):
    for manifest in Path(interrupted.path).glob("checkpoints/*/manifest.json"):
        manifest.write_text("{")
    with pytest.raises(SetupError, match=r"step 12 is damaged .* step 8 is .* no earlier one"):
        continue_locally(interrupted)


def test_a_newer_format_is_refused(interrupted):
    path = Path(interrupted.path, "checkpoints/0000-0000000012/manifest.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    with pytest.raises(SetupError, match="has format 2"):
        continue_locally(interrupted)


def restored_weights(rank, folder):
    trainer = Trainer(folder.read_run(), folder, TorchTransport(), torch.device("cpu"), 1)
    return trainer.model.fc.weight.detach()


def drained_weights(rank, folder):
    """Where the global weights end if the workers learn nothing more, and send all that is left."""
    update_rule._SGD = dataclasses.replace(update_rule._SGD, cooldown=0)  # which drops momentum
    trainer = Trainer(folder.read_run(), folder, TorchTransport(), torch.device("cpu"), 1)
    local = trainer.model.fc.weight.detach().clone()
    for _ in range(400):
        trainer.parallel.optimizer.step()
    with trainer.parallel.exchange.global_weights():
        return local, trainer.model.fc.weight.detach().clone()


@pytest.mark.parametrize(("delay", "workers"), [(1, 3), (0, 1)])
def test_other_workers_start_where_the_saved_ones_were_heading(tmp_path, spec, delay, workers):
    run = create_run(tmp_path, **spec, compression={"delay": delay})
    folder = continue_locally(run, last_step=8)
    local, drained = zip(*run_ranks(2, drained_weights, folder), strict=True)
    lost_by_the_plain_mean = torch.dist(torch.stack(local).mean(0), drained[0])
    for weights in run_ranks(workers, restored_weights, folder):
        assert torch.dist(weights, drained[0]) < 0.05 * lost_by_the_plain_mean


def local_and_shared_weights(rank, folder):
    trainer = Trainer(folder.read_run(), folder, TorchTransport(), torch.device("cpu"), 1)
    local = trainer.model.fc.weight.detach().clone()
    with trainer.parallel.exchange.shared_weights():
        return local, trainer.model.fc.weight.detach().clone()


def test_other_workers_make_up_for_the_short_strides_of_the_saved_ones(tmp_path, spec):
    changes = {"cluster": {"workers": 7}, "compression": {"options": {"shared_momentum": False}}}
    changes["training"] = TRAINING | {"batch_size": 2}
    folder = continue_locally(create_run(tmp_path, **spec | changes), last_step=4)
    local, (shared, *_) = zip(*run_ranks(7, local_and_shared_weights, folder), strict=True)
    unsent = (torch.stack(local).mean(0) - shared) / (7 / 8)
    assert (
        torch.dist(run_ranks(2, restored_weights, folder)[0] - shared, unsent)
        < 0.01 * unsent.norm()
    )


def test_other_workers_finish_the_epochs(interrupted):
    metrics = list(continue_locally(interrupted, workers=3).metrics.read())
    assert [metric.step for metric in metrics] == list(range(2, 17, 2))
    assert (metrics[-1].epoch, metrics[-1].accuracy, len(metrics[-1].worker_ms)) == (3, 1, 3)
    assert metrics[-1].compression_ratio >= 100


def test_tensorboard_reads_each_step_once(tmp_path, spec):
    folder = create_run(tmp_path, **spec | {"training": TRAINING | {"tensorboard": True}})
    continue_locally(folder, last_step=10)
    # Steps 6 and 8 are written already, and now come again.
    Path(folder.path, "checkpoints/0000-0000000008/manifest.json").unlink()
    continue_locally(folder)
    events = EventAccumulator(f"{folder.path}/tensorboard").Reload()
    for name in "loss", "overall_ratio":
        assert [(e.step, e.value) for e in events.Scalars(name)] == [
            (m.step, pytest.approx(getattr(m, name))) for m in folder.metrics.read()
        ]
