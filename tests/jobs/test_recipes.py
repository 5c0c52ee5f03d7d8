import os
import sqlite3
from contextlib import closing

import pytest
import torch

from gsbp_ray.errors import SetupError
from gsbp_ray.records.causes import Interruption
from gsbp_ray.runs.recording import trackers
from gsbp_ray.runs.store.checkpoints import step_of
from gsbp_ray.spec.job import ClusterSpec, JobSpec
from gsbp_ray.spec.recipe import OptimizerSpec
from gsbp_ray.training.loop import Trainer
from gsbp_ray.training.optimizers import make_optimizer
from gsbp_ray.transport.torch_transport import TorchTransport
from gsbp_ray.workloads.models.resnet_mini import ResNetMini
from gsbp_ray.workloads.task import Evaluation
from gsbp_ray.workloads.tasks import open_task
from harness.local_run import continue_locally, create_run, load_model, run_locally
from harness.ranks import run_ranks
from harness.records import metric
from tests.support.language import text_data

EVERYTHING = {
    "data": {"augment": ["crop", "rand_augment"]},
    "optimizer": {"schedule": "step", "decay_norms_and_biases": False},
    "training": {
        "batch_size": 8,
        "max_steps": 12,
        "accumulation": 2,
        "loader_processes": 1,
        "label_smoothing": 0.1,
        "mixup": 0.2,
        "cutmix": 1,
        "ema_decay": 0.9,
    },
    "checkpoint": {"every_steps": 7},
}


def two_optimizers(model, lr, head_share):
    body = [p for name, p in model.named_parameters() if not name.startswith("fc.")]
    return [torch.optim.RMSprop(body, lr), torch.optim.Adam(model.fc.parameters(), head_share * lr)]


OWN = {"name": f"{__name__}:two_optimizers", "options": {"head_share": 3}}


@pytest.mark.full
@pytest.mark.parametrize(
    "changes",
    [{}, {"compression": {"method": "dense"}}, {"optimizer": OWN}],
    ids=["gsbp", "dense", "own optimizers"],
)
def test_a_recipe_resumes_exactly(tmp_path, changes):
    spec = EVERYTHING | changes
    resumed = continue_locally(continue_locally(create_run(tmp_path, **spec), last_step=7))
    whole = run_locally(tmp_path, **spec | {"training": spec["training"] | {"loader_processes": 0}})
    torch.testing.assert_close(load_model(resumed), load_model(whole), rtol=0, atol=0)
    scores = whole.read_status().summary.scores
    assert scores["accuracy"] < scores["top5"] <= 1


def test_accumulated_batches_are_one_larger_batch(tmp_path):
    def weights(**training):
        model = {"name": "gpt-mini", "options": {"layers": 1, "width": 16}}
        spec = {"model": model, "compression": {"method": "dense"}, "optimizer": {"name": "sgd"}}
        training["max_steps"] = 3
        return load_model(
            run_locally(tmp_path, data=text_data(tmp_path), training=training, **spec)
        )

    torch.testing.assert_close(weights(batch_size=4, accumulation=3), weights(batch_size=12))


def average_and_global_weights(rank, folder):
    trainer = Trainer(folder.read_run(), folder, TorchTransport(), torch.device("cpu"), 0)
    parallel, update = trainer.parallel, type(trainer.parallel).update_average
    seen = [trainer.model.fc.weight.detach().clone()]

    def watch(self, step):
        update(self, step)
        with parallel.exchange.global_weights(exact=True):
            seen.append(trainer.model.fc.weight.detach().clone())

    type(parallel).update_average = watch
    trainer.train()
    return seen


def test_the_export_is_the_average_of_the_global_weights(tmp_path):
    folder = create_run(tmp_path, training={"max_steps": 12, "ema_decay": 0.5})
    average, *later = run_ranks(2, average_and_global_weights, folder)[1]
    for step, weights in enumerate(later, start=1):
        average = weights.lerp(average, min(0.5, (1 + step) / (10 + step)))
    torch.testing.assert_close(load_model(folder)["fc.weight"], average)
    assert not torch.allclose(average, later[-1])


def train_to_given_scores(rank, folder, scores):
    trainer, given = (
        Trainer(folder.read_run(), folder, TorchTransport(), torch.device("cpu"), 0),
        iter(scores),
    )
    trainer._task.score = lambda *_: Evaluation(1, {"accuracy": next(given)})
    trainer.train()


def test_the_best_checkpoint_outlives_later_ones(tmp_path):
    training = {"max_steps": 8, "eval_every_steps": 1}
    checkpoint = {"every_steps": 2, "keep": 1, "keep_best": True}
    folder = create_run(tmp_path, training=training, checkpoint=checkpoint, cluster={"workers": 1})
    run_ranks(1, train_to_given_scores, folder, [0.1, 0.2, 0.9, 0.3, 0.4, 0.5, 0.6, 0.7])
    assert list(map(step_of, folder.checkpoints.committed())) == [6, 3]


def test_mixed_batches_and_smoothed_labels():
    def task(**training):
        return open_task(JobSpec(training=training), torch.device("cpu"))

    plain, positions = task(), torch.arange(8)
    for mixing in (task(mixup=10), task(cutmix=10)):
        torch.manual_seed(0)
        pixels, shares = mixing.training_batch(positions)
        assert not torch.equal(pixels, plain.training_batch(positions)[0])
        assert shares.sum(1).tolist() == pytest.approx([1] * 8)
        assert 0.5 <= shares.amax(1).min() < 1
    batch = plain.training_batch(positions)
    certain = 100.0 * torch.nn.functional.one_hot(batch[1], 10)
    assert plain.loss(lambda _: certain, batch) == 0
    assert task(label_smoothing=0.1).loss(lambda _: certain, batch) == pytest.approx(9)


def test_optimizers():
    model = ResNetMini(10)
    spec = OptimizerSpec(name="torch.optim:RMSprop", decay_norms_and_biases=False)
    groups = make_optimizer(spec, model).param_groups
    decays = {p: group["weight_decay"] for group in groups for p in group["params"]}
    assert [decays[p] for p in (model.fc.weight, model.fc.bias, model.head[1].weight)] == [
        5e-4,
        0,
        0,
    ]
    assert JobSpec(optimizer=spec).own_code() == {("optimizer", "name"): spec.name}
    with pytest.raises(SetupError, match="unexpected keyword argument 'speed'"):
        make_optimizer(OptimizerSpec(name=spec.name, options={"speed": 1}), model)
    stepped = OptimizerSpec(lr=1, schedule="step", warmup_fraction=0.25, gamma=0.5)
    assert [stepped.rate_at(step, 8) for step in range(8)] == [0.5, 1, 1, 1, 0.5, 0.5, 0.25, 0.25]


def test_a_gpu_worker_gets_cpus_for_its_loaders():
    def cpus(*nodes):
        return ClusterSpec(use_gpu=True).worker_resources(nodes)["CPU"]

    assert cpus({"CPU": 96, "GPU": 8}, {"CPU": 2}) == 8
    assert cpus({"CPU": 96, "GPU": 8}, {"CPU": 6, "GPU": 2}) == 3
    assert cpus({"CPU": 2, "GPU": 4}) == 1


def train_with(rank, folder, variables, stops=False):
    """With `stops`, at its second record."""
    os.environ.update(variables)
    answers = iter([Interruption.NONE] + [Interruption.STOP if stops else Interruption.NONE] * 99)
    device = torch.device("cpu")
    Trainer(folder.read_run(), folder, TorchTransport(), device, 0, answers.__next__).train()


@pytest.mark.full
def test_mlflow_gets_one_run_with_each_step_once(tmp_path):
    variables = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    training = {"max_steps": 8, "log_every_steps": 2, "mlflow": True}
    folder = create_run(tmp_path, training=training, cluster={"workers": 1})
    with pytest.raises(SetupError, match="set MLFLOW_TRACKING_URI"):
        continue_locally(folder)
    run_ranks(1, train_with, folder, variables, stops=True)
    assert folder.read_status().progress.step == 4
    run_ranks(1, train_with, folder, variables)

    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as store:
        assert store.execute("select name, status from runs").fetchall() == [("job", "FINISHED")]
        losses = store.execute("select step, value from metrics where key = 'loss' order by step")
        assert losses.fetchall() == [(metric.step, metric.loss) for metric in folder.metrics.read()]
        assert ("compression.method", "gsbp") in store.execute("select key, value from params")


def test_wandb_gets_the_records_offline(tmp_path):
    variables = {"WANDB_MODE": "offline"} | {
        f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CACHE_", "CONFIG_", "DATA_")
    }
    folder = create_run(tmp_path, training={"max_steps": 4, "wandb": True}, cluster={"workers": 1})
    run_ranks(1, train_with, folder, variables)
    [log] = tmp_path.glob(f"wandb/offline-run-*/run-{folder.id}.wandb")
    [metric] = folder.metrics.read()
    for value in ("top5", metric.loss, metric.accuracy):
        assert str(value).encode() in log.read_bytes()


def test_a_tracker_that_fails_for_a_while_gets_every_record():
    class Flaky:
        def __init__(self):
            self.last_step, self.steps = 0, []
            self.failures = iter([True, False, True, False, False])

        def log(self, record):
            if next(self.failures):
                raise OSError("down")
            self.steps.append(record.step)

    outbox = trackers._Outbox("flaky", tracker := Flaky())
    for step in (1, 2, 3):
        outbox.unsent.append(metric(step))
        outbox.send()
    assert tracker.steps == [1, 2, 3]
