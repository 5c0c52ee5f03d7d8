import json

import pytest
import torchvision

from gsbp_ray.cli.join import Joiner
from gsbp_ray.errors import SetupError
from gsbp_ray.spec.job import ClusterSpec, JobSpec
from gsbp_ray.spec.reading import load_spec
from gsbp_ray.spec.recipe import OptimizerSpec
from gsbp_ray.spec.torchvision_models import CLASSIFIERS, DETECTORS
from harness.service import REPOSITORY

YAML = "name: café\noptimizer:\n  lr: 1e-3\ncompression:\n  options: {temperature: 5e-1}\n"
DOCUMENT = {
    "name": "café",
    "optimizer": {"lr": 0.001},
    "compression": {"options": {"temperature": 0.5}},
}
JSON = json.dumps(DOCUMENT, indent="\t", ensure_ascii=False)


def read(tmp_path, content, name="spec.yaml"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_spec(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.yaml", YAML), ("a.JSON", JSON)], ids=["yaml", "json"]
)
def test_a_spec_reads_the_same_from_any_editor(tmp_path, name, text, newline, encoding):
    spec = read(tmp_path, text.replace("\n", newline).encode(encoding), name)
    assert spec == JobSpec.model_validate(DOCUMENT)


@pytest.mark.parametrize("name", ["no", "2026-01-31", "010", "1:30", "12", "1.10", "1e3"])
def test_a_name_stays_as_it_was_written(tmp_path, name):
    assert read(tmp_path, f"name: {name}").name == name


def test_the_period_and_the_delay_have_defaults_unless_auto_is_to_choose_them(tmp_path):
    texts = "{}", "{ratio: auto}", "{ratio: auto, delay: 0}", "{ratio: auto, every: 1}"
    found = [read(tmp_path, f"compression: {text}").compression for text in texts]
    assert [(c.every, c.delay) for c in found] == [(1, 0), (None, None), (None, 0), (1, None)]


def test_a_heading_without_lines_means_the_defaults(tmp_path):
    assert read(tmp_path, "training:\n  # epochs: 3\n") == JobSpec()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("training: {epoch: 3}", "training.epoch: unknown field"),
        (
            "compression: {ratio: fast}",
            "compression.ratio: [^;]*number; a ratio is a number, or auto$",
        ),
        ("compression: {ratio: 0.5}", "compression.ratio: .*greater than or equal to 1"),
        ("compression: {ratio: true}", "compression.ratio: expected a number"),
        ("compression: {method: topk, ratio: auto}", "compression.ratio: topk cannot choose"),
        ("compression: {method: dense, delay: 1}", "compression.delay: dense cannot delay"),
        ("compression: {method: topk, every: 2}", "compression.every: topk cannot exchange"),
        ("compression: {every: 0}", "compression.every: .*greater than or equal to 1"),
        ("compression: {every: auto}", "compression.every: leave it out"),
        (
            "compression: {ratio: auto, every: 2, decisions: [{step: 1, ratio: 30, delay: 0}]}",
            "compression.decisions: .*every is 1, but every is 2",
        ),
        ("compression: {delay: 9}", "compression.delay: .*less than or equal to 8"),
        ("compression: {delay: auto}", "compression.delay: leave it out"),
        (
            "compression: {decisions: [{step: 1, ratio: 30, delay: 0}]}",
            "compression.decisions: .*only where the ratio is auto",
        ),
        ("training: {epochs: true}", "training.epochs: expected a number"),
        ("training: {epochs: 1.5}", "training.epochs: .*integer"),
        ("optimizer: {lr: nan}", "optimizer.lr: .*finite"),
        ("model: {name: ResNet-18}", "model.name: unknown model .* did you mean resnet18"),
        ("model: resnet18", "model: expected a mapping"),
        ("data: {name: image_folder}", "data.path: image_folder needs the path"),
        ("data: {path: here}", "data.path: digits is built in"),
        ("compression: {method: zip}", "compression.method: unknown method 'zip'"),
        ("compression: {options: {heat: 1}}", "compression.options: gsbp has no option 'heat'"),
        ("cluster: {cpus_per_worker: 1.5}", "cluster.cpus_per_worker: Ray takes fractions"),
        ("cluster: {gpus_per_worker: 0.5}", "cluster.gpus_per_worker: it needs cluster.use_gpu"),
        ("cluster: {use_gpu: true, gpus_per_worker: 1.5}", "gpus_per_worker: .* at most one GPU"),
        ("cluster: {use_gpu: true, gpus_per_worker: 0}", "gpus_per_worker: .* equal to 0.01"),
        ("cluster: {network_interface: $HOME}", "cluster.network_interface"),
        ("data: {name: voc, path: here}", "the data voc is for detection"),
        ("{model: {name: resnet18}, data: {name: text, path: t}}", "the data text is for language"),
        ("model: {name: 'timm:local-dir:/etc'}", "expected a model's name after timm:"),
        ("model: {name: 'timm:vit', options: {checkpoint_path: /a}}", "and not checkpoint_path"),
        ("model: {lora_rank: 4}", "model.lora_rank: it is only for hf: models"),
        ("data: {sequence_length: 64}", "data.sequence_length: it is only for text"),
        ("{data: {name: text, path: t}, training: {mixup: 1}}", "mixup is for classification"),
        ("{data: {name: text, path: t}, optimizer: 3}", "optimizer: expected a mapping"),
        ("optimizer: {name: adam}", "unknown optimizer 'adam'"),
        ("name: a\nname: b", "'name' is given twice"),
        ("name: [a", "not valid YAML: .* line 1"),
        ("name: &a x\nmodel: {name: *a}", "aliases"),
        ("name: !!python/name:os.system", "not valid YAML"),
        ("[" * 5000, "not valid YAML"),
        ("#" * 70_000, "at most 65,536 bytes"),
        ("", "the spec: expected a mapping"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_spec_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(SetupError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("share", "room", "cpus", "backend"),
    [
        (None, 3, 8, "nccl"),
        (1, 3, 8, "nccl"),
        (0.6, 3, 8, "gloo"),
        (0.5, 6, 5, "gloo"),
        (0.3, 9, 3, "gloo"),
        (0.1, 30, 1, "gloo"),
    ],
)
def test_a_gpu_holds_whole_shares_and_is_shared_through_gloo(share, room, cpus, backend):
    nodes = [{"CPU": 32, "GPU": 3}, {"CPU": 4}]
    fits, too_many = (
        ClusterSpec(workers=workers, use_gpu=True, gpus_per_worker=share)
        for workers in (room, room + 1)
    )
    assert (fits.shortfall(nodes), fits.backend) == (None, backend)
    assert fits.worker_resources(nodes) == {"CPU": cpus, "GPU": share or 1}
    assert too_many.shortfall(nodes).endswith(f"which is room for {room}")


def test_an_elastic_job_leaves_no_remainder_of_a_card():
    cluster = ClusterSpec(workers=5, min_workers=1, use_gpu=True, gpus_per_worker=0.4)
    assert cluster.worker_resources([{"CPU": 8, "GPU": 2}]) == {"CPU": 2, "GPU": 0.5}


def test_a_joiner_shares_its_gpus_only_if_it_says_so():
    theirs = JobSpec(sites={}, cluster={"use_gpu": True, "gpus_per_worker": 0.25}).model_dump_json()
    whole, shared = (
        Joiner(gpus_per_worker=share).run_of(theirs, gpus=3).spec.cluster for share in (None, 0.5)
    )
    assert (whole.workers, whole.backend, shared.workers, shared.backend) == (3, "nccl", 6, "gloo")
    without = Joiner(gpus_per_worker=0.5).run_of(theirs, gpus=0).spec.cluster
    assert "0.5 GPU each, but the cluster has 4 CPU and 0 GPU" in without.shortfall([{"CPU": 4}])


def test_the_default_rate_depends_on_the_optimizer():
    assert (OptimizerSpec().lr, OptimizerSpec(name="adamw").lr) == (0.1, 0.001)


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464]), ("constant", [1] * 4)],
)
def test_schedules(schedule, after_warmup):
    spec = OptimizerSpec(lr=1, schedule=schedule, warmup_fraction=0.34)
    rates = [spec.rate_at(step, 6) for step in range(6)]
    assert rates == pytest.approx([0.5, 1, *after_warmup], abs=1e-4)


def test_the_list_of_classifiers_is_torchvisions():
    assert sorted(CLASSIFIERS) == torchvision.models.list_models(torchvision.models)
    assert set(DETECTORS) <= set(torchvision.models.list_models(torchvision.models.detection))


def test_the_ready_specs_are_valid_and_the_demo_one_is_the_defaults():
    specs = {path.stem: load_spec(path) for path in (REPOSITORY / "jobs").glob("*.yaml")}
    assert specs["digits-gsbp"] == JobSpec(name="digits-gsbp")
