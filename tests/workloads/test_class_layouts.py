"""Classified images as people keep them: each file is used, or reported, or refused."""

import json

import numpy as np
import pytest
from PIL import Image

from gsbp_ray.errors import SetupError
from gsbp_ray.workloads.data.decoding import open_upright_rgb
from gsbp_ray.workloads.data.split_names import unused_split
from harness.service import gsbp
from tests.support.layouts import found_in, left_out, outline, picture, pictures, write

PETS = ["cat", "dog"]


@pytest.mark.parametrize(
    ("train", "validation"),
    [
        ("training_set", "test_set"),
        ("Training", "Testing"),
        ("TrainSet", "Validation Data"),
        ("seg_train", "seg_test"),
        ("pets_train", "pets_dev"),
        ("train2017", "val2017"),
    ],
)
def test_splits_by_any_usual_name(tmp_path, train, validation):
    pictures(tmp_path, {f"{s}/{c}": n for s, n in ((train, 6), (validation, 3)) for c in PETS})
    assert outline(tmp_path) == (PETS, 12, 6)


def test_a_class_may_be_called_train(tmp_path):
    pictures(tmp_path, {"train": 10, "bullet_train/day": 10, "test_tube": 10})
    assert outline(tmp_path) == (["bullet_train", "test_tube", "train"], 27, 3)


def test_an_unused_split_is_counted_and_two_candidates_are_refused(tmp_path):
    pictures(tmp_path, {f"{s}/{c}": 2 for s in ("train_1", "val", "test") for c in PETS})
    [(reason, count)] = left_out(found_in(tmp_path)[1]).items()
    assert ("it is in test" in reason, count) == (True, 4)
    pictures(tmp_path, {"train_2/cat": 1})
    with pytest.raises(SetupError, match="choose one of train_1, train_2"):
        found_in(tmp_path)


def test_splits_of_unknown_names_are_pointed_out(tmp_path):
    pictures(tmp_path, {f"{s}/{c}": 5 for s in ("learn", "check") for c in PETS})
    assert "same subfolders: cat, dog" in found_in(tmp_path)[1].warnings[0]
    assert outline(tmp_path, train_split="learn", validation_split="check") == (PETS, 10, 10)


def test_a_class_is_one_however_it_is_spelled_but_letters_keep_their_case(tmp_path):
    pictures(tmp_path / "pets", {"train/Cat": 4, "train/dog": 4, "val/cat": 2, "val/dog ": 2})
    assert outline(tmp_path / "pets") == (PETS, 8, 4)
    pictures(tmp_path / "pets", {"train/cat": 1})
    report = found_in(tmp_path / "pets")[1]
    assert report.train.per_class == {"cat": 5, "dog": 4}
    assert "Cat and cat are taken for one class" in report.warnings[0]
    assert outline(tmp_path / "pets", match_case=True)[0] == ["Cat", *PETS]
    pictures(tmp_path / "letters", {"A": 5, "a": 5})
    assert outline(tmp_path / "letters")[0] == ["A", "a"]


def test_every_file_is_used_or_counted(tmp_path):
    import pillow_heif

    pictures(tmp_path, {"a": 10, "b": 10})
    pictures(tmp_path, {"c": 10}, ".jfif")
    pillow_heif.from_pillow(Image.new("RGB", (64, 64), "blue")).save(tmp_path / "c/phone.HEIC")
    pictures(tmp_path, {"d": 3}, ".cr2")
    picture(tmp_path / "loose.jpg")
    write(tmp_path / "a/.DS_Store", "")
    report = found_in(tmp_path)[1]
    assert (report.classes, report.train.samples + report.validation.samples) == ([*"abc"], 31)
    assert left_out(report) == {
        "this reader has no use for .cr2 files here": 3,
        "the image is in no class's folder": 1,
        "it is hidden, or was left behind by a tool": 1,
    }
    assert "d holds no image" in report.warnings[0]
    assert open_upright_rgb(str(tmp_path / "c/phone.HEIC")).getpixel((9, 9))[2] > 240


@pytest.mark.parametrize("rare", range(1, 8))
def test_every_class_keeps_a_training_image(tmp_path, rare):
    pictures(tmp_path, {"a": 10, "b": 10} | {f"c{number}": 1 for number in range(rare)})
    report = found_in(tmp_path, validation_fraction=0.4)[1]
    assert all(report.train.per_class.values())
    assert report.validation.samples == round(0.4 * (20 + rare))


def test_a_validation_folder_with_a_table(tmp_path):
    pictures(tmp_path, {f"train/n0{c}/images": 10 for c in range(3)} | {"val/images": 6}, ".JPEG")
    rows = "".join(f"{i}.JPEG\tn0{min(i, 2)}\t0\t0\t9\t9\n" for i in range(6))
    write(tmp_path / "val/val_annotations.txt", rows)
    report = found_in(tmp_path)[1]
    assert (report.train.samples, report.validation.per_class) == (
        30,
        {"n00": 1, "n01": 1, "n02": 4},
    )
    assert report.left_out == []


@pytest.mark.parametrize("shade", [0, 255])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_drawing_on_a_transparent_ground_can_be_seen(tmp_path, mode, shade):
    pixels = np.full((8, 8, 4), shade, np.uint8)
    pixels[..., 3] = 255 * (np.arange(8) < 4)
    Image.fromarray(pixels).convert(mode).save(tmp_path / "drawing.png")
    decoded = np.asarray(open_upright_rgb(str(tmp_path / "drawing.png")))
    assert (decoded[:, :4] == shade).all()
    assert (decoded[:, 4:] == 128).all()


def test_a_guessed_white_level_is_named_and_can_be_set(tmp_path):
    for name, value in {"a": 200, "b": 3200}.items():
        for index in range(3):
            (tmp_path / name).mkdir(exist_ok=True)
            Image.fromarray(np.full((8, 8), value, "u2")).save(tmp_path / name / f"{index}.png")
    assert any("white at 255, 4095" in text for text in found_in(tmp_path)[1].warnings)
    data, report = found_in(tmp_path, white_level=4095)
    assert {data.train[i][0].getpixel((0, 0))[0] for i in range(len(data.train))} == {12, 200}
    assert not any("white" in text for text in report.warnings)


def test_floats_that_overshoot_are_clipped_and_negative_ones_are_reported(tmp_path):
    for name, values in {"a": [0.5, 1.02], "b": [0.5, -1]}.items():
        for index in range(3):
            (tmp_path / name).mkdir(exist_ok=True)
            Image.fromarray(np.array([values], "f4")).save(tmp_path / name / f"{index}.tif")
    data, report = found_in(tmp_path)
    assert {data.train[i][0].getpixel((0, 0))[0] for i in range(len(data.train))} == {128}
    assert any("values under 0" in text for text in report.warnings)


def labels_by_shade(data):
    """Each image's class, by the number that it has for its grey."""
    samples = (split[i] for split in (data.train, data.validation) for i in range(len(split)))
    return {image.getpixel((0, 0))[0]: data.classes[label] for image, label in samples}


def write_shades(folder, shades=range(6), size=8):
    folder.mkdir(parents=True, exist_ok=True)
    for shade in shades:
        Image.new("L", (size, size), shade).save(folder / f"{shade}.png")


ROWS = [(shade, ["café", "dog, small"][shade % 2]) for shade in range(6)]
TABLES = {
    "plain": ["file,label", *(f'{n}.png,"{c}"' for n, c in ROWS)],
    "a hint for Excel": ["sep=;", "file;label", *(f"{n}.png;{c}" for n, c in ROWS)],
    "notes of two lines": ["file,label,note", *(f'{n}.png,"{c}","a\nb"' for n, c in ROWS)],
    "no header": [f'images/{n}.png,"{c}"' for n, c in ROWS],
    "semicolons": ["Klasse;Datei;;", *(f"{c};C:\\set\\images\\{n}.PNG;;" for n, c in ROWS), ";;;"],
    "no suffix": ["id\twidth\tClass", *(f"{n}\t8\t{c}" for n, c in ROWS)],
    "a title": ["Pets, 2024", "", "file,label", *(f'{n}.png,"{c}"' for n, c in ROWS)],
    "a title and semicolons": ["Tiere", "Datei;Klasse", *(f"{n}.png;{c}" for n, c in ROWS)],
    "pandas' index": [",file,kind", *(f'{5 - n},{n}.png,"{c}"' for n, c in ROWS)],
    "empty notes": ["file,kind,notes", *(f'{n}.png,"{c}",' for n, c in ROWS)],
    "other spaces": [
        "file,label\u00a0",
        *(f'{n}.png,"\u200b{c.replace(" ", chr(160) if n > 2 else " ")}"' for n, c in ROWS),
    ],
    "one-hot": [
        'filename, café, "dog, small"',
        *(f"{n}.png, {1 - n % 2}, {n % 2}" for n, _ in ROWS),
    ],
}


@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
@pytest.mark.parametrize("kind", TABLES)
def test_a_table_in_any_usual_form(tmp_path, kind, saved):
    write_shades(tmp_path / "images")
    write(tmp_path / "labels.csv", "\n".join(TABLES[kind]) + "\n\n", **saved)
    for path in (tmp_path, tmp_path / "labels.csv"):
        data, report = found_in(path, "csv")
        titles = {"the line is a title above the table": 1} if "title" in kind else {}
        assert (labels_by_shade(data), left_out(report)) == (dict(ROWS), titles)


@pytest.mark.parametrize(
    ("header", "cells", "labels"),
    [
        ("target,blurry", "0,1 1,0 0,0 1,1 0,1 1,0", "0 1 0 1 0 1"),
        ("target,blurry", "0,1 1,0 0,1 1,0 0,1 1,0", "0 1 0 1 0 1"),
        ("class,notes", "0, 1, 0, 1, 0, 1,", "0 1 0 1 0 1"),
        ("sick,notes", "0, 1, 0, 1, 0, 1,", "0 1 0 1 0 1"),
        ("cat,dog", "1,0 0,1 1,0 0,1 NA,NA NA,NA", "cat dog cat dog"),
        ("label", "1 1.0 2.0 2 NA nan", "1 1 2 2"),
        ("label", "none none a a #N/A NULL", "none none a a"),
    ],
)
def test_labels_are_read_as_they_were_meant(tmp_path, header, cells, labels):
    write_shades(tmp_path)
    rows = (f"{shade}.png,{row}" for shade, row in enumerate(cells.split()))
    write(tmp_path / "labels.csv", "\n".join([f"image,{header}", *rows]))
    assert labels_by_shade(found_in(tmp_path, "csv")[0]) == dict(enumerate(labels.split()))


def test_numbers_are_in_order_and_a_column_of_marks_gives_the_split(tmp_path):
    write_shades(tmp_path)
    rows = (f"{n}.png,{['10.0', '2.0'][n % 2]},{n >= 4}" for n in range(6))
    write(tmp_path / "labels.csv", "\n".join(["image,label,is_valid", *rows]))
    data = found_in(tmp_path, "csv")[0]
    assert data.classes == ["2.0", "10.0"]
    assert {data.validation[i][0].getpixel((0, 0))[0] for i in range(2)} == {4, 5}
    assert len(data.train) == 4


def test_folders_that_archives_have_wrapped(tmp_path):
    pictures(tmp_path / "pets/pets", {f"{s}/{s}/{c}": 3 for s in ("train", "val") for c in PETS})
    assert outline(tmp_path / "pets") == (PETS, 6, 6)


def test_tables_for_each_split_whose_images_have_the_same_names(tmp_path):
    for split, flipped in {"train": 0, "valid": 1, "test": 0}.items():
        write_shades(tmp_path / split, range(4), size=8 + flipped)
        rows = (f"{n}.png,{int(n % 2 == flipped)},{int(n % 2 != flipped)}\n" for n in range(4))
        write(tmp_path / split / "_classes.csv", "filename,a,b\n" + "".join(rows))
    data, report = found_in(tmp_path, "csv")
    first = [split[0][0].getpixel((0, 0))[0] for split in (data.train, data.validation)]
    assert first == [0, 1]
    assert left_out(report) == {unused_split("test"): 5}


def test_a_column_of_splits_and_rows_that_are_left_out(tmp_path):
    write_shades(tmp_path, range(7))
    splits = ["train"] * 3 + ["val", "test"]
    rows = [f"{n}.png,{[10, 9][n % 2]},{split}" for n, split in enumerate(splits)]
    write(tmp_path / "all.csv", "\n".join(["image,label,split", *rows, rows[0], "5.png,,train"]))
    report = found_in(tmp_path, "csv")[1]
    assert (report.classes, report.train.samples, report.validation.samples) == (["9", "10"], 3, 1)
    assert sorted(left_out(report).values()) == [1, 1, 1, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,a,b\n0.png,1,1\n1.png,0,1", "line 2 .* of the classes a and b"),
        ("file,label\n0.png,a\n0.png,b", "line 3 .* of the classes a and b"),
        ("file,kind,size\n0.png,a,3", "found file, kind, size: name it in data.label_column"),
        ("file,label\n0.png,a\n1.png,b\n2.png,a\n9.png,a", "9.png: the annotations name it"),
        ('file,label,note\n0.png,a,"x\n1.png,b,\n2.png,a,', "line 2 .* quote left open"),
        ('file,label,note\n0.png,a,"x\n1.png,b,"y"\n2.png,a,', "line 2 .* quote left open"),
        ("file,label\n0.png,a,b", "line 2 .* more than 2 cells"),
        ("file,label\nx.png,a", "no column .* names an image"),
        ("", "is empty"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, text, message):
    write_shades(tmp_path)
    write(tmp_path / "labels.csv", text)
    with pytest.raises(SetupError, match=message):
        found_in(tmp_path, "csv")


@pytest.mark.full
def test_gsbp_inspect(tmp_path):
    pictures(tmp_path / "set", {"[red]cat": 40, "dog": 40})
    write(tmp_path / "set/dog/notes.txt", "")
    spec = tmp_path / "spec.json"
    write(spec, json.dumps({"data": {"name": "image_folder", "path": str(tmp_path / "set")}}))
    done = gsbp("inspect", spec, "--sheet", tmp_path / "sheet.png")
    assert done.returncode == 0, done.stderr
    for words in ("72 training and 8 validation", "[red]cat", ".txt files here: 1 (dog/notes.txt)"):
        assert words in done.stdout
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    assert ((sheet[..., 0] > 200) & (sheet[..., 1] < 50)).mean() > 0.02, "the red squares"

    too_large = json.loads(spec.read_text()) | {"training": {"batch_size": 64}}
    write(tmp_path / "large.json", json.dumps(too_large))
    done = gsbp("inspect", tmp_path / "large.json", "--json")
    assert done.returncode == 2
    assert json.loads(done.stdout)["train"]["samples"] == 72
    assert "the data has 72 to train on" in json.loads(done.stdout)["error"]

    write(tmp_path / "set/dog/0.jpg", "<html>")
    done = gsbp("inspect", spec, "--json", "--all-images")
    assert done.returncode == 2
    assert "dog/0.jpg: it is not an image; `data.unreadable" in json.loads(done.stdout)["error"]
