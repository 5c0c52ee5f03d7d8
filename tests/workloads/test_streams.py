"""Corpora of tokens and WebDataset shards, which are read as they are needed."""

import gzip
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from gsbp_ray.errors import SetupError
from gsbp_ray.records.split_record import EarlierData
from gsbp_ray.spec import data_roots
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.training.batches import Sampler
from gsbp_ray.training.inspection import check_data
from gsbp_ray.training.shuffles import Chunks, windowed_shuffle
from gsbp_ray.workloads.data.sources import tokens
from gsbp_ray.workloads.tasks import open_task
from harness.local_run import continue_locally, create_run, run_locally
from tests.jobs.test_checkpoints import assert_same_run

SMALL = {"name": "gpt-mini", "options": {"layers": 1, "width": 64}}
TOKENS = np.random.default_rng(0).integers(257, size=4001)


def spec_of(path, **data):
    return {
        "model": SMALL,
        "data": {"name": "text", "path": str(path), "sequence_length": 8, **data},
    }


def task_for(path, earlier=None, **data):
    return open_task(JobSpec(**spec_of(path, **data)), torch.device("cpu"), None, earlier)


def rows_of(samples):
    return [tuple(samples[index][0].tolist()) for index in range(len(samples))]


def write_parquet(path, rows, per_group=1000, **columns):
    pq.write_table(pa.table({"input_ids": rows, **columns}), path, row_group_size=per_group)
    return path


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(tokens, "_FLAT_CHUNK_TOKENS", 160)
    monkeypatch.setattr(tokens, "WINDOW_TOKENS", 480)


def test_text_beside_tokens_is_used_unless_the_spec_names_the_tokens(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", [[7] * 50] * 40, text=["abc" * 20] * 40)
    assert ord("a") in rows_of(task_for(path).data.train)[0]
    assert set(rows_of(task_for(path, text_column="input_ids").data.train)[0]) == {7}


@pytest.mark.parametrize("kind", ["uint16", "uint32", "parquet"])
def test_every_token_is_predicted_once_on_one_side(tmp_path, kind):
    if kind == "parquet":
        task = task_for(write_parquet(tmp_path / "a.parquet", [*np.array_split(TOKENS, 37)]))
    else:
        TOKENS.astype(kind).tofile(tmp_path / "a.BIN")
        task = task_for(tmp_path, token_type=kind)
    train, validation = rows_of(task.data.train), rows_of(task.data.validation)
    assert len(validation) == 25
    assert sorted(train + validation) == sorted(tuple(TOKENS[i : i + 9]) for i in range(0, 4000, 8))


def test_masks_and_short_groups_are_not_scored(tmp_path):
    rows = [[5, 6, 7, 0, 0]] * 4
    marks = {"attention_mask": [[1, 1, 1, 0, 0]] * 4, "labels": [[-100, 6, 7, 0, 0]] * 4}
    write_parquet(tmp_path / "train.parquet", rows, per_group=1, **marks)
    write_parquet(tmp_path / "validation.parquet", [[1, 2, 3], [], None, [4]])
    (tmp_path / "README.md").write_text("notes")
    task = task_for(tmp_path)
    assert rows_of(task.data.train) == [(~5, 6, 7, *[~0] * 6)] * 4
    assert rows_of(task.data.validation) == [(1, 2, 3, 4, *[~0] * 5)]
    assert [(each.count, each.examples) for each in task.data.findings.left_out()] == [
        (1, ["README.md"])
    ]


def test_a_first_step_reads_a_window_and_holds_no_more_later(tmp_path, monkeypatch):
    np.tile(TOKENS, 20).astype("uint16").tofile(tmp_path / "a.bin")
    read, plain = [], tokens.Corpus._read
    monkeypatch.setattr(tokens.Corpus, "_read", lambda *a: read.append(a[1]) or plain(*a))
    task = task_for(tmp_path, token_type="uint16")
    sampler = Sampler.of(task.spec, task.data.train, 0, 2)
    assert not read
    for number, (positions, _) in enumerate(sampler.steps(0, sampler.steps_per_epoch)):
        task.training_batch(positions)
        assert len(read) <= 4 or number
        assert len(task.data.train._corpus._held) <= 5
    assert len(read) < 1.1 * len(set(read))


@pytest.mark.parametrize("seed", range(10))
def test_a_windowed_shuffle_gives_each_sample_once_however_it_is_cut(seed):
    random = np.random.default_rng(seed)
    counts = np.append(random.integers(1, 30, size=random.integers(1, 40)), 0)
    chunks, total = Chunks(counts, int(random.integers(1, 90))), int(counts.sum())
    whole = windowed_shuffle(chunks, seed)(0, total)
    assert sorted(whole.tolist()) == list(range(total))
    parts = (windowed_shuffle(chunks, seed)(at, min(at + 7, total)) for at in range(0, total, 7))
    assert torch.equal(torch.cat(list(parts)), whole)


@pytest.mark.parametrize(
    ("content", "data", "words"),
    [
        (bytes(100), {}, "say whether .* holds uint16 or uint32"),
        (bytes(102), {"token_type": "uint32"}, "102 bytes, so it is not uint32"),
        (b"\xff" * 400, {"token_type": "uint16"}, "65,535, and the model's tokenizer has 257"),
        pytest.param(
            TOKENS.astype("uint32").tobytes(), {"token_type": "uint16"}, "are uint32", id="uint32"
        ),
        (bytes(10), {"token_type": "uint16"}, "too few tokens"),
        (b"", {"token_type": "uint16"}, "too few tokens"),
    ],
)
def test_a_flat_file_that_cannot_be_right_is_refused(tmp_path, content, data, words):
    (tmp_path / "a.bin").write_bytes(content)
    spec = spec_of(tmp_path / "a.bin", **data) | {"training": {"batch_size": 1}}
    with pytest.raises(SetupError, match=words):
        check_data(JobSpec(**spec), None)


def test_a_resume_is_exact_and_other_tokens_are_refused(tmp_path):
    TOKENS.astype("uint16").tofile(path := tmp_path / "a.bin")
    spec = spec_of(path, token_type="uint16") | {
        "training": {"max_steps": 24, "batch_size": 16, "log_every_steps": 4},
        "checkpoint": {"every_steps": 8},
    }
    folder = continue_locally(create_run(tmp_path, **spec), last_step=11)
    assert_same_run(continue_locally(folder), run_locally(tmp_path, **spec))
    earlier = EarlierData(task_for(path, token_type="uint16").data.record, None)
    TOKENS[::-1].astype("uint16").tofile(path)
    with pytest.raises(SetupError, match="the data have changed"):
        task_for(path, earlier, token_type="uint16")


@pytest.mark.parametrize(
    ("address", "is_allowed"),
    [
        ("s3://bucket/text/a.bin", True),
        ("s3://bucket/text", True),
        ("s3://bucket/text-of-others", False),
        ("s3://bucket/text/%2e%2e/secrets", False),
        ("s3://other/text", False),
        ("s3://bucket/text?endpoint_override=127.0.0.1:1", False),
    ],
)
def test_an_address_keeps_to_the_data_roots(address, is_allowed):
    roots = ["/data", data_roots.as_root(Path("s3://bucket/text/"))]
    assert data_roots.allows_address(address, roots) == is_allowed
    assert not data_roots.allows_address(address, ["/"])


def write_shard(path, members):
    with tarfile.open(path, "w") as shard:
        for name, content in members.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            shard.addfile(member, io.BytesIO(content))


def picture(number, kind="png"):
    pixels = np.random.default_rng(number).integers(30, size=(16, 16, 3), dtype=np.uint8)
    pixels[..., number % 2] += 200
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def images_task(path):
    return open_task(JobSpec(data={"name": "webdataset", "path": str(path)}), torch.device("cpu"))


def test_shards_give_their_images_with_their_classes(tmp_path):
    members = {}
    for number in range(12):
        members[f"./part/{number:04}.png"] = picture(number)
        label = {"label": 10 - 8 * (number % 2)}
        members |= (
            {f"./part/{number:04}.json": json.dumps(label).encode()}
            if number % 3
            else {f"./part/{number:04}.cls": b"\xef\xbb\xbf%d\r\n" % label["label"]}
        )
    write_shard(tmp_path / "set-train-0000.tar", members | {"._x.png": b"", "0.txt": b"a caption"})
    scored = {"0.jpg": picture(101, "jpeg"), "0.cls": b"2", "1.png": picture(3), "1.cls": b"2"}
    write_shard(tmp_path / "set-validation-0000.tar", scored)
    data = images_task(tmp_path).data
    assert (data.classes, len(data.train), len(data.validation)) == (["2", "10"], 12, 1)
    for image, label in (data.train[index] for index in range(12)):
        assert np.asarray(image).mean((0, 1)).argmax() == 1 - label
    assert sorted(each.reason[:20] for each in data.findings.left_out()) == [
        "it is hidden, or was",
        "it is neither an ima",
        "the validation sampl",
    ]


@pytest.mark.parametrize(
    ("members", "cut", "words"),
    [
        ({"0.png": picture(0)}, 0, "1 images of .* have no class, such as 0.png"),
        ({"0.png": picture(0), "0.seg.png": picture(1)}, 0, "0.png and 0.seg.png for one sample"),
        ({"0.cls": b"1", "0.png": picture(0)}, 1700, "as a plain, whole tar file"),
    ],
)
def test_a_shard_that_is_not_whole_or_clear_is_refused(tmp_path, members, cut, words):
    write_shard(path := tmp_path / "a.tar", members)
    path.write_bytes(path.read_bytes()[: cut or None])
    with pytest.raises(SetupError, match=words):
        images_task(path)


@pytest.mark.parametrize("name", ["train-1.tar.gz", "train-1.tgz"])
def test_a_compressed_shard_among_plain_ones_is_refused(tmp_path, name):
    members = {f"{n}.png": picture(n) for n in range(20)}
    members |= {f"{n}.cls": b"%d" % (n % 2) for n in range(20)}
    write_shard(plain := tmp_path / "train-0.tar", members)
    (tmp_path / name).write_bytes(gzip.compress(plain.read_bytes()))
    with pytest.raises(SetupError, match=f"{name} as a plain, whole tar file"):
        images_task(tmp_path)


def test_a_job_learns_from_shards(tmp_path):
    for shard in range(2):
        numbers = range(40 * shard, 40 * shard + 40)
        members = {f"{n}.png": picture(n) for n in numbers} | {
            f"{n}.cls": b"%d" % (n % 2) for n in numbers
        }
        write_shard(tmp_path / f"{shard}.tar", members)
    data, training = {"name": "webdataset", "path": str(tmp_path)}, {"batch_size": 8, "epochs": 4}
    folder = run_locally(tmp_path / ".runs", data=data, training=training, optimizer={"lr": 0.02})
    assert folder.read_status().summary.scores["accuracy"] == 1
