"""Models behave as their publishers' own code has them. Random weights stand in for downloads."""

import pytest
import safetensors.torch
import torch
from PIL import Image
from torchvision import models
from torchvision.models import detection

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.workloads.factories import with_truths
from gsbp_ray.workloads.prediction import Predictor
from gsbp_ray.workloads.tasks import open_task
from harness.local_run import run_locally
from tests.support.boxes import write_voc
from tests.support.images import colour_data

SSDLITE = "ssdlite320_mobilenet_v3_large"


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return colour_data(tmp_path_factory.mktemp("colours"))


@pytest.fixture(scope="module")
def boxes(tmp_path_factory):
    return write_voc(tmp_path_factory.mktemp("boxes"))


@pytest.fixture
def publish(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (folder := tmp_path / "hub/checkpoints").mkdir(parents=True)

    def save(weights, model):
        torch.save(model.state_dict(), path := folder / weights.url.rpartition("/")[2])
        return str(path)

    return save


def task_of(data, **model):
    return open_task(JobSpec(model=model, data=data), torch.device("cpu"))


def test_the_normalisation_is_that_of_the_weights(colours):
    task = task_of(colours | {"image_size": 40}, name="efficientnet_v2_l", weights="DEFAULT")
    image, theirs = task.data.validation[0][0], models.EfficientNet_V2_L_Weights.DEFAULT.transforms
    ours = task._inputs(task.validation_batch(torch.arange(1)))[0]
    torch.testing.assert_close(ours, theirs(crop_size=40, resize_size=40)(image))


def test_ssdlite_takes_imagenets_backbone_whole_and_its_export_loads(tmp_path, boxes, publish):
    publish(models.MobileNet_V3_Large_Weights.IMAGENET1K_V1, given := models.mobilenet_v3_large())
    task = task_of(boxes, name=SSDLITE, weights="IMAGENET1K_V1")
    model = task.build_model()
    assert torch.equal(model.backbone.features[1][3][0].weight, given.features[-1][0].weight)
    assert task.loss(model, task.training_batch(torch.arange(2))).isfinite()
    state = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    safetensors.torch.save_file(state, path := tmp_path / "a.safetensors", task.model_metadata())
    assert Predictor(path, []).predict(f"{boxes['path']}/JPEGImages/0.png", 1, threshold=0)


@pytest.mark.full
def test_cocos_weights_give_torchvisions_features_by_name_and_from_their_file(boxes, publish):
    name, weights = "retinanet_resnet50_fpn", detection.RetinaNet_ResNet50_FPN_Weights.COCO_V1
    given = models.get_model(name, weights_backbone=None)
    given.backbone.body.bn1.running_var.fill_(1e-5)  # where eps matters
    path, images = publish(weights, given), torch.rand(1, 3, 32, 32)
    theirs = models.get_model(name, weights=weights).eval().backbone(images)["0"]
    for origin in ("COCO_V1", path):
        ours = task_of(boxes, name=name, weights=origin).build_model().eval().backbone(images)["0"]
        assert torch.dist(ours, theirs) < 1e-4 * theirs.norm()


@pytest.mark.parametrize("name", ["fasterrcnn_mobilenet_v3_large_320_fpn", SSDLITE])
def test_boxes_stay_in_fp32_under_autocast(boxes, name):
    task = task_of(boxes, name=name)
    model, anchors = task.build_model(), []
    generator = getattr(model, "rpn", model).anchor_generator
    generator.register_forward_hook(lambda _, __, made: anchors.append(made[0]))
    for bf16 in (False, True):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, bf16):
            [found] = task.outputs(model.eval(), task.validation_batch(torch.arange(1)))
    torch.testing.assert_close(*anchors, rtol=0, atol=0)
    assert found["boxes"].dtype == found["scores"].dtype == torch.float32


def test_no_and_off_are_false_unless_text_is_expected(colours):
    for word in ("no", "Off", "false"):
        model = task_of(
            colours, name="resnet18", options={"zero_init_residual": word}
        ).build_model()
        assert model.layer1[0].bn2.weight.all()

    def factory(bias=True, padding="same", mode: str | None = None): ...

    given = dict.fromkeys(("bias", "padding", "mode"), "off")
    assert with_truths(factory, given) == given | {"bias": False}


def test_a_timm_model_gets_its_own_preprocessing_and_predicts(tmp_path, colours):
    import timm

    theirs = timm.create_model(name := "test_vit", num_classes=5)
    safetensors.torch.save_file(theirs.state_dict(), path := tmp_path / "given.safetensors")
    task = task_of(colours, name=f"timm:{name}", weights=str(path))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    ours = task._inputs(task.validation_batch(torch.arange(1)))[0]
    torch.testing.assert_close(ours, transform(task.data.validation[0][0]))
    assert torch.equal(task.build_model().pos_embed, theirs.pos_embed)

    recipe = {"optimizer": {"name": "adamw"}, "training": {"batch_size": 8, "epochs": 4}}
    data = colours | {"image_size": 32}
    run = run_locally(tmp_path, model={"name": f"timm:{name}"}, data=data, **recipe)
    assert run.read_status().summary.accuracy == 1
    Image.new("RGB", (50, 40), (220, 30, 40)).save(tmp_path / "new.png")
    predictor = Predictor(tmp_path / run.id / "model.safetensors", [])
    assert predictor.predict(tmp_path / "new.png", 1, 0)[0]["class"] == "red"


def test_wrong_timm_names(colours):
    with pytest.raises(SetupError, match="did you mean resnet18"):
        task_of(colours, name="timm:resnet_18")
    with pytest.raises(SetupError, match=r"it has .*resnet18\.a1_in1k"):
        task_of(colours, name="timm:resnet18.best")
    assert JobSpec(model={"name": "timm:resnet18"}).own_code() == {}
    assert JobSpec(model={"name": "timm:create_model"}).own_code() != {}
