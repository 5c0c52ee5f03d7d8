import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from PIL import Image

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.workloads.models.resnet_mini import ResNetMini
from gsbp_ray.workloads.prediction import Predictor
from gsbp_ray.workloads.tasks import open_task
from harness.local_run import continue_locally, create_run, load_model, run_locally
from harness.service import REPOSITORY, gsbp
from tests.support.boxes import write_coco, write_voc
from tests.support.images import colour_data

FEW_PROPOSALS = {"rpn_post_nms_top_n_test": 20, "box_batch_size_per_image": 16}


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return colour_data(tmp_path_factory.mktemp("colours"))


def build(data, roots=None, **model):
    task = open_task(JobSpec(model=model, data=data), torch.device("cpu"), roots)
    torch.manual_seed(0)
    return task, task.build_model()


def assert_trained(folder):
    """Gradients have reached the global weights, at 100x."""
    spec, trained = folder.read_run().spec, load_model(folder)
    start = build(spec.data.model_dump(), **spec.model.model_dump())[1]
    moved = [not torch.equal(p, trained[name]) for name, p in start.named_parameters()]
    assert sum(moved) > 0.3 * len(moved)
    assert folder.read_status().summary.compression_ratio >= 100


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("resnet18", 16),
        ("mobilenet_v2", 16),
        pytest.param("inception_v3", 75, marks=pytest.mark.full),
        pytest.param("alexnet", 63, marks=pytest.mark.full),
        pytest.param("googlenet", 32, marks=pytest.mark.full),
    ],
)
def test_each_classifier_trains(tmp_path, colours, name, size):
    spec = {
        "training": {"batch_size": 2, "max_steps": 8},
        "optimizer": {"lr": 0.001, "weight_decay": 0},
    }
    data = colours | ({"image_size": size} if size == 32 else {})
    assert_trained(run_locally(tmp_path, model={"name": name}, data=data, **spec))
    assert build(data, name=name)[0].image_size == size


@pytest.mark.parametrize(
    ("name", "write", "size", "options"),
    [
        ("fasterrcnn_mobilenet_v3_large_320_fpn", write_coco, 64, FEW_PROPOSALS),
        pytest.param("retinanet_resnet50_fpn", write_voc, 64, {}, marks=pytest.mark.full),
        pytest.param("ssdlite320_mobilenet_v3_large", write_voc, None, {}, marks=pytest.mark.full),
    ],
)
def test_each_detector_trains(tmp_path, name, write, size, options):
    data = write(tmp_path / "data") | {"image_size": size, "augment": ["flip", "crop"]}
    training = {"batch_size": 2, "max_steps": 4, "eval_every_steps": 4}
    model = {"name": name, "options": options}
    folder = run_locally(
        tmp_path,
        model=model,
        data=data,
        training=training,
        optimizer={"lr": 1e-3, "weight_decay": 0},
    )
    assert_trained(folder)
    [metric] = folder.metrics.read()
    assert (metric.eval_samples, metric.accuracy) == (3, None)
    assert 0 <= metric.map <= metric.ap50 <= 1


def test_inceptions_auxiliary_head_learns(colours):
    task, model = build(colours | {"image_size": 299}, name="inception_v3")
    task.loss(model, task.training_batch(torch.arange(2))).backward()
    assert model.AuxLogits.fc.weight.grad.shape == (3, 768)
    assert model.AuxLogits.fc.weight.grad.any()


def test_small_images_get_a_small_stem(colours):
    assert build(colours, name="resnet18")[1].conv1.kernel_size == (3, 3)
    assert build(colours, name="resnet18", small_stem=False)[1].conv1.kernel_size == (7, 7)
    assert build(colours, name="mobilenet_v2")[1].features[0][0].stride == (1, 1)


def test_resnet_mini_has_its_stated_size():
    assert sum(p.numel() for p in ResNetMini(10).parameters()) == 177_546


@pytest.fixture(scope="module")
def imagenet_weights(tmp_path_factory):
    """Stands in for torchvision's download, where that would be cached."""
    torch.manual_seed(1)
    weights = torchvision.models.resnet18().state_dict()
    folder = tmp_path_factory.mktemp("torch") / "hub/checkpoints"
    folder.mkdir(parents=True)
    path = folder / torchvision.models.ResNet18_Weights.DEFAULT.url.rpartition("/")[2]
    torch.save(weights, path)
    return weights, path


@pytest.mark.full
def test_fine_tuning_gets_a_new_head_and_leaves_frozen_layers_alone(
    tmp_path, colours, imagenet_weights
):
    given, path = imagenet_weights
    model = {"name": "resnet18", "weights": str(path), "freeze": ["conv1", "bn1", "layer1"]}
    spec = {
        "training": {"batch_size": 4, "max_steps": 8},
        "optimizer": {"lr": 0.001, "weight_decay": 0},
    }
    trained = load_model(
        run_locally(tmp_path, model=model, data=colours | {"image_size": 32}, **spec)
    )
    assert trained["fc.weight"].shape == (3, 512)
    for name in ("conv1.weight", "bn1.running_mean", "layer1.1.bn2.running_var"):
        assert torch.equal(trained[name], given[name])
    assert 0 < torch.dist(trained["layer2.0.conv1.weight"], given["layer2.0.conv1.weight"]) < 1


def test_a_checkpoint_leaves_out_frozen_weights_and_notices_other_ones(tmp_path, colours):
    weights = torchvision.models.squeezenet1_1().state_dict()
    torch.save(weights, path := tmp_path / "weights.pt")
    spec = {
        "model": {"name": "squeezenet1_1", "weights": str(path), "freeze": ["features"]},
        "data": colours | {"image_size": 32},
        "training": {"batch_size": 4, "max_steps": 6},
        "compression": {"ratio": 10},
        "checkpoint": {"every_steps": 2},
    }
    folder = continue_locally(create_run(tmp_path, **spec), last_step=3)
    parts = [part.stat().st_size for part in tmp_path.glob("**/checkpoints/*/*.pt")]
    assert len(parts) == 2
    assert max(parts) < path.stat().st_size / 20
    torch.save(weights | {"features.0.bias": weights["features.0.bias"] + 1}, path)
    with pytest.raises(SetupError, match=r"frozen weight features\.0\.bias is not what it was"):
        continue_locally(folder)
    torch.save(weights, path)
    resumed, whole = continue_locally(folder), run_locally(tmp_path, **spec)
    torch.testing.assert_close(load_model(resumed), load_model(whole), rtol=0, atol=0)


def test_torchvisions_weights_by_name(colours, imagenet_weights, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(imagenet_weights[1].parents[2]))
    task, model = build(colours, name="resnet18", weights="DEFAULT")
    assert task.image_size == 224
    assert torch.equal(model.conv1.weight, imagenet_weights[0]["conv1.weight"])


class RunsCode:
    def __reduce__(self):
        return pytest.fail, ("a weights file was unpickled",)


def test_what_cannot_work_is_refused(tmp_path, colours, imagenet_weights):
    path = str(imagenet_weights[1])
    torch.save(RunsCode(), tmp_path / "code.pt")
    for message, model in {
        "another architecture": {"name": "resnet34", "weights": path},
        "has no layer stem; it has conv1, bn1": {"name": "resnet18", "freeze": ["stem"]},
        "cannot read .* saved state_dict": {"weights": str(tmp_path / "code.pt")},
        "and no IMAGENET1K_V9": {"name": "resnet18", "weights": "IMAGENET1K_V9"},
        "alexnet needs images of at least 63 pixels, not 32": {"name": "alexnet"},
    }.items():
        with pytest.raises(SetupError, match=message):
            build(colours | {"image_size": 32}, **model)
    with pytest.raises(SetupError, match="outside the data roots"):
        build(colours, [colours["path"]], name="resnet18", weights=path)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A model that is right on only some of its oblong images, so that any slip would show."""
    folder, generator = tmp_path_factory.mktemp("noise"), np.random.default_rng(0)
    for split, count in {"train": 16, "val": 50}.items():
        for shade, name in enumerate(["a", "b", "c"]):
            (folder / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = generator.integers(0, 200, (20, 27, 3), np.uint8) + 4 * shade
                Image.fromarray(pixels).save(folder / split / name / f"{index}.jpg")
    data = {
        "name": "image_folder",
        "path": str(folder),
        "image_size": 14,
        "augment": ["resized_crop"],
    }
    training = {"batch_size": 8, "epochs": 4}
    run = run_locally(
        folder / "runs",
        model={"name": "resnet18"},
        data=data,
        training=training,
        optimizer={"lr": 0.01},
    )
    return folder, run


@pytest.mark.full
def test_plain_torchvision_reproduces_the_reported_accuracy(exported):
    folder, run = exported
    scores = [metric.accuracy for metric in run.metrics.read() if metric.accuracy is not None]
    assert 0.2 < min(scores) < max(scores) < 0.9
    for name, reported in {"model": scores[-1], "best": max(scores)}.items():
        script = REPOSITORY / "examples/plain_torchvision.py"
        command = sys.executable, script, f"{run.path}/{name}.safetensors", folder / "val"
        assert float(subprocess.check_output(command)) == reported


@pytest.mark.full
def test_gsbp_predict_agrees_and_names_what_it_cannot_read(exported):
    folder, run = exported
    images = sorted(folder.glob("val/*/*.jpg"))
    done = gsbp("predict", f"{run.path}/model.safetensors", folder / "no.jpg", *images, "--json")
    assert done.returncode == 1
    assert done.stderr.startswith(f"error: cannot read the image {folder}/no.jpg")
    answers = [result["predictions"][0]["class"] for result in json.loads(done.stdout)]
    right = sum(answer == image.parent.name for answer, image in zip(answers, images, strict=True))
    assert right / len(images) == run.read_status().summary.accuracy


def test_a_model_file_cannot_name_code_to_run(tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file(
        {}, path, {"gsbp_format": "1", "task": "detection", "model": "theirs:build"}
    )
    with pytest.raises(SetupError, match="--allow-module theirs"):
        Predictor(path, [])
