"""Nothing that is scored has been trained on: not as a copy, and not before a resume."""

import json
import random
import shutil

import numpy as np
import pytest
import torch

from gsbp_ray.errors import SetupError
from gsbp_ray.records.split_record import EarlierData, SplitRecord
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.training.inspection import inspect
from gsbp_ray.workloads.tasks import find_task
from tests.support.language import sentences
from tests.support.layouts import found_in, left_out, picture, pictures, write

PETS = {"cat": 30, "dog": 30}


def task_of(path, earlier=None, **fields):
    data = {"name": "image_folder", "path": str(path)} | fields
    return find_task(JobSpec(data=data), torch.device("cpu"), None, earlier)


def text_task(path, earlier=None, **fields):
    return task_of(path, earlier, name="text", sequence_length=16, **fields)


def stored(task):
    return EarlierData(SplitRecord.parse(task.data.record.as_bytes(), "split.npz"), None)


def names(samples):
    return [samples.name(index) for index in range(len(samples))]


def contents(samples):
    return {open(name, "rb").read() for name in names(samples)}


def text_of(samples):
    tokens = (samples[index][0][:-1].tolist() for index in range(len(samples)))
    return [bytes(token for token in own if token < 256).decode(errors="ignore") for own in tokens]


@pytest.mark.parametrize(
    ("counts", "held"),
    [([10] * 10, [1] * 10), ([80, 16, 3, 1], [8, 1, 1, 0]), ([2, 2, 2], [1, 1, 1])],
)
def test_every_class_with_a_second_image_is_scored(tmp_path, counts, held):
    pictures(tmp_path, {f"c{number}": count for number, count in enumerate(counts)})
    assert list(found_in(tmp_path)[1].validation.per_class.values()) == held


def test_a_copy_of_a_training_image_is_not_scored(tmp_path):
    pictures(tmp_path, {f"{split}/{name}": 4 for split in ("train", "val") for name in PETS})
    shutil.copy(tmp_path / "train/cat/0.jpg", tmp_path / "val/dog/again.jpg")
    report = found_in(tmp_path)[1]
    [entry] = report.left_out
    assert (report.validation.samples, entry.examples) == (8, [f"{tmp_path}/val/dog/again.jpg"])


def test_no_copy_of_a_held_out_image_is_trained_on(tmp_path):
    pictures(tmp_path, PETS)
    for path in list(tmp_path.glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    data, report = found_in(tmp_path)
    assert contents(data.train).isdisjoint(contents(data.validation))
    assert (len(data.train), len(data.validation), sum(left_out(report).values())) == (108, 6, 6)


def test_a_validation_split_of_copies_gives_way_to_a_held_out_one(tmp_path):
    pictures(tmp_path / "train", PETS)
    shutil.copytree(tmp_path / "train", tmp_path / "val")
    data, report = found_in(tmp_path)
    assert contents(data.train).isdisjoint(contents(data.validation))
    assert "held out instead" in report.warnings[0]


@pytest.mark.parametrize("seed", range(12))
def test_no_image_changes_sides_whatever_is_edited(tmp_path, seed):
    choose, splits = random.Random(seed), ["train/", "val/"] if seed % 2 else [""]
    pictures(tmp_path, {split + name: 40 for split in splits for name in PETS})
    first = task_of(tmp_path)
    trained, scored = contents(first.data.train), contents(first.data.validation)
    for number in range(3):
        path = choose.choice(sorted(tmp_path.rglob("*.jpg")))
        target = tmp_path / f"{choose.choice(splits)}{path.parent.name}/00 new {number}.jpg"
        edit = choose.choice([shutil.move, shutil.copy, lambda _, new: picture(new)])
        edit(path, target)
        data = task_of(tmp_path, stored(first)).data
        assert contents(data.train).isdisjoint(scored)
        assert contents(data.validation) <= scored
        assert len(contents(data.train) & trained) >= len(trained) - 3
        assert len(data.validation) >= len(scored) - 3


def test_a_mended_image_is_trained_on_and_the_split_stays(tmp_path):
    pictures(tmp_path, PETS)
    write(tmp_path / "cat/0.jpg", "<html>")
    first = task_of(tmp_path, unreadable="skip")
    assert task_of(tmp_path, stored(first), unreadable="skip").data.changes is None
    picture(tmp_path / "cat/0.jpg")
    resumed = task_of(tmp_path, stored(first), unreadable="skip")
    assert names(resumed.data.validation) == names(first.data.validation)
    assert set(names(resumed.data.train)) - set(names(first.data.train)) == {
        f"{tmp_path}/cat/0.jpg"
    }
    assert inspect(resumed).warnings[0].endswith("new or changed training images: 1.")


def swap_classes(root):
    for old, new in ("cat", "x"), ("dog", "cat"), ("x", "dog"):
        (root / old).rename(root / new)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda root: (root / "cat").rename(root / "tiger"), "gone: cat; .* new: tiger"),
        (lambda root: pictures(root, {"bird": 3}), "classes that are new: bird"),
        (swap_classes, "training images with other labels: 54 of 54"),
        (lambda root: [p.unlink() for p in root.glob("*/1*")], "training images .* gone"),
    ],
)
def test_other_data_are_refused_with_the_cause(tmp_path, edit, message):
    pictures(tmp_path, PETS)
    earlier = stored(task_of(tmp_path))
    edit(tmp_path)
    with pytest.raises(SetupError, match=message):
        task_of(tmp_path, earlier)


def test_changed_text_is_refused_and_text_that_is_saved_anew_is_not(tmp_path):
    write(path := tmp_path / "a.txt", whole := "".join(sentences(200)))
    first = text_task(path)
    write(path, whole, encoding="utf-8-sig", newline="\r\n")
    assert text_of(text_task(path, stored(first)).data.validation) == text_of(first.data.validation)
    for changed in whole[:2000], whole.replace("peer", "pier"):
        write(path, changed)
        with pytest.raises(SetupError, match="changed since the run began"):
            text_task(path, stored(first))


def test_a_run_without_a_record_keeps_the_split_of_its_release(tmp_path):
    pictures(tmp_path, PETS)
    by_position = torch.randperm(60, generator=torch.Generator().manual_seed(0))[:6].tolist()
    paths = sorted(map(str, tmp_path.glob("*/*")))
    earlier = EarlierData(None, inspect(task_of(tmp_path)))
    converted = task_of(tmp_path, earlier)
    assert set(names(converted.data.validation)) == {paths[index] for index in by_position}
    picture(tmp_path / "cat/00.jpg")
    again = task_of(tmp_path, stored(converted))
    assert names(again.data.validation) == names(converted.data.validation)
    with pytest.raises(SetupError, match=r"it had 54 training .* now 55"):
        task_of(tmp_path, earlier)


@pytest.mark.parametrize(
    ("train", "validation"),
    [
        (["corpus.txt"], "valid.txt"),
        (["corpus.txt"], "test.txt"),
        (["wiki.txt"], "wiki.valid.txt"),
        (["books/a.txt", "books/b.txt"], "validation/a.txt"),
        (["set/a.txt", "set/testing.md", "set/api/validation.md"], "set/Val.txt"),
    ],
)
def test_text_that_is_named_for_validation_is_not_trained_on(tmp_path, train, validation):
    for seed, name in enumerate(train):
        write(tmp_path / name, "".join(sentences(40, seed)))
    write(tmp_path / validation, "0123456789" * 20)
    task = text_task(tmp_path)
    assert not any(map(str.isdigit, "".join(text_of(task.data.train))))
    assert "".join(text_of(task.data.validation)).isdigit()
    assert task.data.findings.left_out() == []
    # An older release pooled them, and its runs must not begin to score what they trained on.
    old = text_task(tmp_path, EarlierData(None, None))
    assert any(map(str.isdigit, "".join(text_of(old.data.train))))
    assert text_of(text_task(tmp_path, stored(old)).data.validation) == text_of(old.data.validation)


@pytest.mark.parametrize(
    ("column", "marks", "was_read"),
    [("is_valid", ["false", "true"], False), ("split", ["train", "valid"], True)],
)
def test_an_old_run_on_a_table_scores_what_it_did(tmp_path, column, marks, was_read):
    pictures(tmp_path, PETS)
    paths = sorted(tmp_path.glob("*/*"))
    rows = (
        f"{p.relative_to(tmp_path)},{p.parent.name},{marks[n % 3 == 0]}"
        for n, p in enumerate(paths)
    )
    write(tmp_path / "labels.csv", "\n".join([f"image,label,{column}", *rows]))
    marked = set(names(task_of(tmp_path, name="csv").data.validation))
    assert marked == set(map(str, paths[::3]))
    by_position = torch.randperm(60, generator=torch.Generator().manual_seed(0))[:6].tolist()
    old = task_of(tmp_path, EarlierData(None, None), name="csv")
    for task in old, task_of(tmp_path, stored(old), name="csv"):
        scored = marked if was_read else {str(paths[index]) for index in by_position}
        assert set(names(task.data.validation)) == scored
        assert set(names(task.data.train)) == set(map(str, paths)) - scored


def test_a_document_that_is_trained_on_is_not_scored(tmp_path):
    shared, own = "".join(sentences(9)), "0123456789" * 20
    for name, rows in {"train": [*sentences(50, 1), shared], "valid": [shared, own]}.items():
        write(tmp_path / f"{name}.jsonl", "\n".join(json.dumps({"text": row}) for row in rows))
    data = text_task(tmp_path).data
    assert "".join(text_of(data.validation)).isdigit()
    assert "from valid.jsonl" in data.findings.left_out()[0].examples[0]


@pytest.mark.parametrize("others", [0, 1])
def test_held_out_text_is_in_no_copy_that_is_trained_on(tmp_path, others):
    texts = [np.random.default_rng(seed).bytes(2000).hex() for seed in [0, 0, *[1] * others]]
    for number, text in enumerate(texts):
        write(tmp_path / f"{number}.txt", text)
    data = text_task(tmp_path).data
    trained = "".join(text_of(data.train))
    assert not any(sequence in trained for sequence in text_of(data.validation))
    assert bool(data.findings.left_out()) != bool(others), "a copy goes only where it must"


@pytest.mark.parametrize("start", [3, 65_400, 138_000])
def test_an_excerpt_of_the_training_text_is_not_scored(tmp_path, start):
    write(tmp_path / "corpus.txt", corpus := np.random.default_rng(0).bytes(70_000).hex())
    write(tmp_path / "valid.txt", f"{'X' * 1001}{corpus[start : start + 2000]}{'Y' * 1000}")
    scored = "".join(text_of(text_task(tmp_path).data.validation))
    assert (set(scored), len(scored) > 1400) == ({"X", "Y"}, True)
