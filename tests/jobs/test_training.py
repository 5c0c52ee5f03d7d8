import pytest
import torch

from gsbp_ray import NonFiniteError
from gsbp_ray.doctor.auto_trial import first_decision
from gsbp_ray.records.causes import Interruption
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.methods import METHODS
from gsbp_ray.training.loop import Trainer
from gsbp_ray.transport.torch_transport import TorchTransport
from harness.local_run import create_run, last_metric, load_model, run_locally
from harness.ranks import run_ranks
from tests.support.images import colour_data


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return colour_data(tmp_path_factory.mktemp("colours"))


def test_the_global_model_is_accurate_in_mid_run_and_counts_each_sample_once(tmp_path):
    folder = run_locally(tmp_path, cluster={"workers": 3}, training={"epochs": 6})
    evaluations = [metric for metric in folder.metrics.read() if metric.accuracy is not None]
    assert [metric.epoch for metric in evaluations] == [1, 2, 3, 4, 5, 6]
    assert {metric.eval_samples for metric in evaluations} == {359}  # not a multiple of 3
    assert evaluations[2].accuracy > 0.9
    assert evaluations[-1].accuracy > 0.95


def test_more_workers_than_validation_samples(tmp_path, colours):
    training = {"batch_size": 8, "max_steps": 2}
    metric = last_metric(tmp_path, data=colours, training=training, cluster={"workers": 3})
    assert (metric.step, metric.eval_samples) == (2, 2)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_runs_in_a_job(tmp_path, colours, method):
    optimizer = {"lr": 0.0002 if method == "signsgd" else 0.01}
    training = {"batch_size": 8, "epochs": 4, "eval_every_steps": 100}
    compression = {"method": method, "ratio": 2}
    metric = last_metric(
        tmp_path, data=colours, compression=compression, optimizer=optimizer, training=training
    )
    assert metric.accuracy == 1
    assert metric.compression_ratio == 1 if method == "dense" else metric.compression_ratio >= 2


def totals_at_the_end(rank, folder, asked):
    run, device = folder.read_run(), torch.device("cpu")
    trainer = Trainer(run, folder, TorchTransport(), device, 0, lambda: asked)
    trainer.train()
    return trainer.parallel.exchange.stats(), trainer._channel.bytes_sent


@pytest.mark.parametrize("asked", [Interruption.NONE, Interruption.STOP])
def test_the_summarys_ratio_counts_the_last_evaluation_and_export(tmp_path, colours, asked):
    folder = create_run(tmp_path, data=colours, training={"batch_size": 8, "epochs": 20})
    (stats, messages), _ = run_ranks(2, totals_at_the_end, folder, asked)
    summary = folder.read_status().summary
    assert folder.has_model()
    # The loop's own messages, such as the scores, are not among the exchange's totals.
    all_bytes = stats.bytes_sent + stats.other_bytes + messages
    assert summary.overall_ratio == pytest.approx(stats.dense_bytes / all_bytes, rel=0.001)
    for name in "status.json", "overview.jsonl":
        assert b"overall_ratio" not in folder.files.read(name)


def test_a_method_with_a_period_of_its_own_records_it(tmp_path, colours):
    """A projection would otherwise count the link's latency in each of its steps."""
    compression = {"method": "sparseloco", "options": {"period": 6}}
    training = {"batch_size": 8, "max_steps": 2}
    metric = last_metric(tmp_path, data=colours, compression=compression, training=training)
    assert (metric.ratio, metric.every, metric.delay) == (100, 6, 0)


def tried(rank, spec):
    return first_decision(JobSpec(**spec), TorchTransport(), torch.device("cpu"))


@pytest.mark.parametrize("compression", [{}, {"ratio": "auto", "every": 16, "delay": 1}])
def test_a_trial_of_auto_lasts_until_its_first_review(colours, compression):
    spec = {"data": colours, "compression": compression, "training": {"batch_size": 2}}
    decision, other = run_ranks(2, tried, spec)
    assert decision == other
    assert decision["step"] > 10
    assert all(decision[name] == compression[name] for name in compression.keys() - {"ratio"})


def test_adamw_in_bf16_on_one_worker(tmp_path, colours):
    spec = {"data": colours, "optimizer": {"name": "adamw"}, "cluster": {"workers": 1}}
    half, full = (
        last_metric(tmp_path, training={"batch_size": 8, "epochs": 1, "precision": p}, **spec)
        for p in ("bf16", "fp32")
    )
    assert (half.accuracy, half.compression_ratio, half.bytes_sent) == (1, None, 0)
    assert half.loss != full.loss
    assert half.loss == pytest.approx(full.loss, abs=0.05)


def own_weights_after_training(rank, folder):
    trainer = Trainer(folder.read_run(), folder, TorchTransport(), torch.device("cpu"), 0)
    trainer.train()
    return torch.nn.utils.parameters_to_vector(
        weight.detach().contiguous() for weight in trainer.model.parameters()
    )


# One worker compresses nothing. With two, an exchange may shorten the part that it has drawn.
@pytest.mark.parametrize(
    ("method", "workers", "tolerance"), [("dense", 2, 1e-3), ("gsbp", 1, 1e-3), ("gsbp", 2, 0.15)]
)
def test_clipping_sets_the_length_of_a_step(tmp_path, colours, method, workers, tolerance):
    def weights_after_a_step(clip_norm):
        folder = create_run(
            tmp_path,
            data=colours,
            compression={"method": method},
            cluster={"workers": workers},
            optimizer={"lr": 1, "momentum": 0, "clip_norm": clip_norm},
            training={"batch_size": 8, "max_steps": 1},
        )
        return torch.stack(run_ranks(workers, own_weights_after_training, folder))

    distances = (weights_after_a_step(0.1) - weights_after_a_step(0.3)).norm(dim=1)
    assert distances.tolist() == pytest.approx([0.2] * workers, rel=tolerance)


def test_a_run_is_repeatable_and_evaluation_does_not_disturb_it(tmp_path, colours):
    def model(eval_every_steps):
        training = {"batch_size": 8, "max_steps": 8, "eval_every_steps": eval_every_steps}
        folder = run_locally(tmp_path, data=colours, training=training)
        return load_model(folder)

    torch.testing.assert_close(model(3), model(100), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["dense", "gsbp"])
def test_divergence_is_an_error(tmp_path, colours, method):
    with pytest.raises(NonFiniteError, match="diverged"):
        run_locally(
            tmp_path,
            data=colours,
            compression={"method": method},
            optimizer={"lr": 1e6, "weight_decay": 10},
            training={"batch_size": 8},
        )


def tf32_in_use(rank, folder):
    trainer, seen = Trainer(folder.read_run(), folder, TorchTransport(), torch.device("cpu"), 0), {}

    def note(model, inputs):
        convolutions = getattr(torch.backends.cudnn, "conv", None)  # an older torch has none
        is_on = (
            convolutions.fp32_precision == "tf32"
            if convolutions
            else torch.backends.cudnn.allow_tf32
        )
        seen.setdefault(torch.is_grad_enabled(), set()).add(is_on)

    trainer.model.register_forward_pre_hook(note)
    trainer.train()
    return seen


def test_evaluation_does_without_the_tf32_that_training_may_use(tmp_path):
    folder = create_run(tmp_path, training={"max_steps": 2, "eval_every_steps": 1})
    assert run_ranks(2, tf32_in_use, folder)[0] == {True: {True}, False: {False}}
