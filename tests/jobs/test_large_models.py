"""What lets a job's model be large: shards, recomputation and narrow weights."""

import pytest
import torch
from pydantic import ValidationError

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.job import ClusterSpec, JobSpec
from gsbp_ray.workloads.models.layers import recompute_activations, repeated_layers
from gsbp_ray.workloads.tasks import open_task
from harness.local_run import continue_locally, create_run, load_model, run_locally
from tests.jobs.test_checkpoints import assert_same_run
from tests.support.images import colour_data
from tests.support.language import text_data, write_tiny_llama
from tests.support.marks import needs_fsdp

TRAINING = {"max_steps": 12, "batch_size": 4, "log_every_steps": 4}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return text_data(tmp_path_factory.mktemp("text"), 600)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return f"hf:{write_tiny_llama(tmp_path_factory.mktemp('llama'))}"


def two_nodes(text, shard=False, **compression):
    return {
        "model": {"name": "gpt-mini", "options": {"layers": 2, "width": 64}},
        "data": text,
        "training": TRAINING,
        "optimizer": {"lr": 0.0005},
        "compression": {"workers_per_replica": 2, "ratio": 20, **compression},
        "cluster": {"workers": 4, "shard": shard},
        "checkpoint": {"every_steps": 4},
    }


def loss_of(folder):
    return folder.read_status().summary.scores["eval_loss"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory, text):
    return run_locally(tmp_path_factory.mktemp("whole"), **two_nodes(text))


@pytest.mark.full
@pytest.mark.parametrize(
    "how", [pytest.param({"shard": True}, marks=needs_fsdp), {"share_state": True}], ids=str
)
def test_a_job_in_shards_learns_alike_and_resumes(tmp_path, text, whole, how):
    spec = two_nodes(text, **how)
    calm = run_locally(tmp_path, **spec)
    assert loss_of(calm) == pytest.approx(loss_of(whole), rel=0.02)
    assert {n: t.shape for n, t in load_model(calm).items()} == {
        n: t.shape for n, t in load_model(whole).items()
    }
    ours, plain = (folder.read_status().summary for folder in (calm, whole))
    assert (ours.replicas, ours.dense_bytes) == (2, plain.dense_bytes)
    assert ours.compression_ratio == pytest.approx(plain.compression_ratio, rel=0.1)

    folder = continue_locally(create_run(tmp_path, **spec), last_step=6)
    assert_same_run(continue_locally(folder), calm)
    folder = continue_locally(create_run(tmp_path, **spec), last_step=10)
    assert loss_of(continue_locally(folder, workers=2)) == pytest.approx(loss_of(calm), rel=0.1)


@pytest.mark.full
@needs_fsdp
@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2, "merge_lora": True}], ids=["all", "lora"])
def test_a_sharded_model_of_the_hub_ends_as_a_whole_one(tmp_path, text, llama, lora):
    spec = {
        "model": {"name": llama, **lora},
        "data": text | {"validation_fraction": 0.11},  # so that a worker has a batch less
        "training": TRAINING | {"max_steps": 4, "batch_size": 1},
        "compression": {"method": "dense"},
        "optimizer": {"name": "sgd", "lr": 0.01},
    }
    plain = run_locally(tmp_path, **spec)
    spec["training"] |= {"gradient_checkpointing": True}
    sharded = run_locally(tmp_path, **spec, cluster={"shard": True})
    torch.testing.assert_close(load_model(sharded), load_model(plain))
    assert loss_of(sharded) == pytest.approx(loss_of(plain), abs=1e-5)


@needs_fsdp
def test_a_sharded_classifier_learns(tmp_path):
    spec = {"data": colour_data(tmp_path), "training": {"batch_size": 8, "epochs": 3}}
    folder = run_locally(
        tmp_path / ".runs", **spec, optimizer={"lr": 0.01}, cluster={"shard": True}
    )
    assert folder.read_status().summary.scores["accuracy"] > 0.9


@pytest.mark.full
@pytest.mark.parametrize("model", [{"base_dtype": "bf16"}, {"base_dtype": "nf4", "lora_rank": 4}])
def test_narrow_weights_train_and_resume(tmp_path, text, llama, model):
    spec = {
        "model": {"name": llama, **model},
        "data": text,
        "training": TRAINING | {"gradient_checkpointing": True},
        "optimizer": {"lr": 0.005},
        "compression": {"ratio": 10},
        "checkpoint": {"every_steps": 4},
    }
    built = open_task(JobSpec(**spec), torch.device("cpu")).build_model()
    layer = built.model.layers[0].mlp.up_proj
    assert layer.weight.nbytes == 64 * 128 * {"bf16": 2, "nf4": 0.5}[model["base_dtype"]]
    calm = run_locally(tmp_path, **spec)
    assert loss_of(calm) < calm.read_status().summary.initial_scores["eval_loss"] - 0.1
    folder = continue_locally(create_run(tmp_path, **spec), last_step=6)
    assert_same_run(continue_locally(folder), calm)


def test_a_model_that_was_published_in_bf16_is_loaded_so_and_trained_in_fp32(tmp_path, text, llama):
    import transformers

    folder = write_tiny_llama(tmp_path)
    transformers.AutoModelForCausalLM.from_pretrained(folder).bfloat16().save_pretrained(folder)
    task = open_task(JobSpec(model={"name": f"hf:{folder}"}, data=text), torch.device("cpu"))
    assert {p.dtype for p in task._family.build(8).parameters()} == {torch.bfloat16}
    model = task.build_model()
    tensors = *model.parameters(), *task.exported_state(model).values()
    assert {tensor.dtype for tensor in tensors} == {torch.float32}


def test_recomputed_layers_keep_less_and_give_the_same_gradients(text):
    def backward(recomputes):
        torch.manual_seed(0)
        task, kept = open_task(JobSpec(data=text), torch.device("cpu")), []
        model = task.build_model()
        if recomputes:
            recompute_activations(model, "gpt-mini")
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: kept.append(t.nbytes) or t, lambda t: t
        ):
            loss = task.loss(model, task.training_batch(torch.arange(8)))
        loss.backward()
        assert len(list(repeated_layers(model))) == 4
        return sum(kept), [p.grad for p in model.parameters()]

    (plain_bytes, plain), (our_bytes, ours) = backward(False), backward(True)
    assert our_bytes < 0.2 * plain_bytes
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)
    with pytest.raises(SetupError, match="it has no list of layers"):
        recompute_activations(torch.nn.Linear(2, 2), "it")


@pytest.mark.full
def test_a_compiled_job_ends_as_a_plain_one(tmp_path, text):
    spec = {"model": {"options": {"layers": 1}}, "data": text, "training": TRAINING}
    plain = run_locally(tmp_path, **spec)
    compiled = run_locally(tmp_path, **spec | {"training": TRAINING | {"compile": True}})
    assert load_model(compiled).keys() == load_model(plain).keys()
    assert loss_of(compiled) == pytest.approx(loss_of(plain), rel=0.01)
    assert loss_of(compiled) != loss_of(plain)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (
            {"cluster": {"shard": True, "min_workers": 1}},
            "cannot be combined with cluster.min_work",
        ),
        ({"cluster": {"shard": True}, "training": {"ema_decay": 0.9}}, "with training.ema_decay"),
        ({"model": {"base_dtype": "bf16"}}, "it is for hf: models"),
        ({"model": {"name": "hf:a", "base_dtype": "nf4"}}, "set model.lora_rank"),
    ],
)
def test_what_cannot_work_is_refused_in_the_spec(spec, words):
    with pytest.raises(ValidationError, match=words):
        JobSpec(**spec)


def test_a_job_on_cpus_tells_of_idle_gpus():
    free = [{"CPU": 4, "GPU": 2}, {"CPU": 4, "GPU": 0.5}]
    assert "while 2 GPUs of the cluster are idle" in ClusterSpec().idle_gpus(free)
    assert not ClusterSpec(use_gpu=True).idle_gpus(free)
    assert not ClusterSpec().idle_gpus(free[1:])
