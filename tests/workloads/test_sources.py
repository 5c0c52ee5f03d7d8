"""Classification sources but image folders. Where the real files need a download, ours stand in."""

import gzip
import hashlib
import io
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torchvision import datasets

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.reading import load_spec
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.training.loop import Trainer
from gsbp_ray.transport.torch_transport import TorchTransport
from gsbp_ray.workloads.data.splits import open_data
from gsbp_ray.workloads.tasks import open_task
from harness.local_run import create_run, last_metric
from harness.ranks import run_ranks
from harness.service import REPOSITORY

LEARNS = {
    "training": {"batch_size": 8, "epochs": 6, "eval_every_steps": 100},
    "optimizer": {"lr": 0.02},
}


def shades(count, shape):
    """Dark images of class 0, and light ones of class 1."""
    labels = np.arange(count) % 2
    noise = np.random.default_rng(count).integers(0, 50, (count, *shape))
    return (noise.T + 200 * labels).T.astype(np.uint8), labels


def write_parquet(path, count, names=None, column="label", spell=int):
    def encoded(pixels):
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "PNG")
        return {"bytes": file.getvalue(), "path": None}

    pixels, labels = shades(count, (16, 16, 3))
    about = {"info": {"features": {column: {"names": names, "_type": "ClassLabel"}}}}
    table = pa.table({"image": list(map(encoded, pixels)), column: list(map(spell, labels))})
    path.parent.mkdir(exist_ok=True)
    metadata = {"huggingface": json.dumps(about)} if names else {}
    pq.write_table(table.replace_schema_metadata(metadata), path, row_group_size=7)


def open_set(name, path):
    return open_data(DataSpec(name=name, path=str(path)), "classification")


def test_parquet_in_shards(tmp_path):
    for name, count in {
        "train-00000-of-00002": 30,
        "train-00001-of-00002": 34,
        "test-0": 6,
    }.items():
        write_parquet(tmp_path / f"data/{name}.parquet", count, ["night", "day"])
    data = open_set("parquet", tmp_path)
    assert (data.classes, len(data.train)) == (["night", "day"], 64)
    assert np.array_equal(data.train[31][0], shades(34, (16, 16, 3))[0][1])
    metric = last_metric(
        tmp_path / "runs", data={"name": "parquet", "path": str(tmp_path)}, **LEARNS
    )
    assert (metric.accuracy, metric.eval_samples) == (1, 6)


def test_parquet_labels_may_be_text_and_must_be_known(tmp_path):
    write_parquet(tmp_path / "train.parquet", 10, spell=["dark", "bright"].__getitem__)
    assert open_set("parquet", tmp_path / "train.parquet").classes == ["bright", "dark"]
    write_parquet(tmp_path / "test.parquet", 4, spell=lambda _: "?")
    with pytest.raises(SetupError, match=r"test\.parquet has the label '\?'"):
        open_set("parquet", tmp_path)


def test_wrong_parquet_files_say_what_they_hold(tmp_path):
    write_parquet(tmp_path / "train.parquet", 4, column="kind")
    with pytest.raises(SetupError, match=r"named label or .*; found image .*, kind"):
        open_set("parquet", tmp_path)
    (tmp_path / "train.parquet").write_text("version https://git-lfs")
    with pytest.raises(SetupError, match=r"cannot read .*train\.parquet as Parquet"):
        open_set("parquet", tmp_path)


@pytest.mark.parametrize(("name", "inner"), [("mnist", "MNIST/raw"), ("fashion_mnist", "")])
def test_idx_files_packed_or_not(tmp_path, name, inner):
    (tmp_path / inner).mkdir(parents=True, exist_ok=True)
    for split, count in {"train": 64, "t10k": 6}.items():
        for kind, values in zip(
            ("images-idx3", "labels-idx1"), shades(count, (28, 28)), strict=True
        ):
            header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            content, path = header + values.astype("u1").tobytes(), f"{split}-{kind}-ubyte"
            packed = (path, content) if inner else (f"{path}.gz", gzip.compress(content))
            (tmp_path / inner / packed[0]).write_bytes(packed[1])
    metric = last_metric(tmp_path / "runs", data={"name": name, "path": str(tmp_path)}, **LEARNS)
    assert (metric.accuracy, metric.eval_samples) == (1, 6)


def train_with_checksums(rank, kind, known, folder):
    for attribute, value in known.items():
        setattr(kind, attribute, value)
    Trainer(folder.read_run(), folder, TorchTransport(), torch.device("cpu"), 0).train()


@pytest.mark.parametrize("kind", [datasets.CIFAR10, datasets.CIFAR100])
def test_cifar_is_unpickled_only_with_its_known_checksums(tmp_path, kind):
    def write(name, entry):
        (tmp_path / kind.base_folder / name).write_bytes(content := pickle.dumps(entry))
        return hashlib.md5(content).hexdigest()

    def batch(name, count):
        pixels, labels = shades(count, (3072,))
        return [name, write(name, {"data": pixels, "labels": labels.tolist()})]

    (tmp_path / kind.base_folder).mkdir()
    known = {
        "train_list": [batch(kind.train_list[0][0], 64)],
        "test_list": [batch(kind.test_list[0][0], 6)],
        "meta": kind.meta | {"md5": write(kind.meta["filename"], {kind.meta["key"]: ["a", "b"]})},
    }
    data = {"name": kind.__name__.lower(), "path": str(tmp_path)}
    with pytest.raises(SetupError, match="unchanged since its download"):
        open_set(*data.values())
    folder = create_run(tmp_path / "runs", data=data, **LEARNS)
    run_ranks(2, train_with_checksums, kind, known, folder)
    assert folder.read_status().summary.accuracy == 1


@pytest.mark.parametrize("method", ["gsbp", "dense"])
def test_a_users_own_model_data_and_loss(tmp_path, method):
    spec = load_spec(REPOSITORY / "jobs/own-workload.yaml").changed("compression", method=method)
    metric = last_metric(tmp_path, **spec.model_dump())
    assert metric.accuracy > 0.9
    assert metric.loss > 0.34 > metric.eval_loss  # smoothed labels cannot do better than that


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("examples.nowhere:data", "cannot import examples.nowhere:data"),
        ("examples.own_workload:TensorDataset", "not a function or class of the package examples"),
        ("examples.own_workload:smoothed_loss", "it returned a CrossEntropyLoss"),
    ],
)
def test_a_wrong_factory_is_explained(name, message):
    with pytest.raises(SetupError, match=message):
        open_task(JobSpec(data={"name": name}), torch.device("cpu"))


def own_targets(targets):
    return [(torch.zeros(2), target) for target in json.loads(targets)]


def test_own_targets_are_whole_numbers_and_are_stratified():
    def open_own(targets):
        options = {"targets": json.dumps(targets)}
        return open_data(
            DataSpec(name=f"{__name__}:own_targets", options=options), "classification"
        )

    validation = open_own([0.0] * 30 + [1.0] * 2 + [2] * 2).validation
    assert [validation[index][1] for index in range(len(validation))] == [0, 1, 2]
    for wrong in 0.5, -1, [0, 1], "cat":
        with pytest.raises(SetupError, match=r"a whole number from 0 up, and sample 2 has"):
            open_own([0, 1, wrong, 1])
