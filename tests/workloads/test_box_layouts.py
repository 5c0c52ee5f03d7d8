"""Boxes as people keep them: each is where its object is, or reported, or refused."""

import numpy as np
import pytest
from PIL import Image

from gsbp_ray.errors import SetupError
from gsbp_ray.workloads.contact_sheet import CAPTION, TILE, write_contact_sheet
from gsbp_ray.workloads.data import image_index
from tests.support.boxes import voc_xml
from tests.support.layouts import (
    LEFT,
    RIGHT,
    boxes_are_on_red,
    found_in,
    left_out,
    outline,
    picture,
    pictures,
    write,
    write_coco_file,
)


def write_pairs(folder, name="thing", box=LEFT, written=None, labels=None, **options):
    for index in range(5):
        picture(folder / f"{index}.jpg", box, **options)
        write((labels or folder) / f"{index}.xml", voc_xml([(name, written or box)]))


@pytest.mark.parametrize(
    ("images", "labels"),
    [("{}", "{}"), ("JPEGImages/{}", "Annotations/{}"), ("{}/images", "{}/labels")],
)
def test_voc_files_of_one_name_in_several_folders(tmp_path, images, labels):
    for name, box in {"cat": LEFT, "dog": RIGHT}.items():
        write_pairs(
            tmp_path / images.format(name), name, box, labels=tmp_path / labels.format(name)
        )
    assert outline(tmp_path, "voc") == (["cat", "dog"], 8, 2)
    assert boxes_are_on_red(found_in(tmp_path, "voc")[0])
    (tmp_path / images.format("dog") / "3.jpg").unlink()
    with pytest.raises(SetupError, match=r"dog.*3.jpg: the annotations name it"):
        found_in(tmp_path, "voc")


def test_voc_images_without_xml_are_counted_and_twins_refused(tmp_path):
    write_pairs(tmp_path)
    picture(tmp_path / "new.jpg")
    assert left_out(found_in(tmp_path, "voc")[1]) == {"the image has no XML file": 1}
    picture(tmp_path / "0.png")
    with pytest.raises(SetupError, match=r"could be any of .*0.jpg, .*0.png"):
        found_in(tmp_path, "voc")


def test_boxes_that_were_dragged_backwards(tmp_path):
    write_pairs(tmp_path / "voc", written=(25, 20, 5, 5))
    pictures(tmp_path / "coco", {".": 5})
    write_coco_file(tmp_path / "coco/a.json", [f"{i}.jpg" for i in range(5)], (25, 20, -20, -15))
    for name in ("voc", "coco"):
        data, report = found_in(tmp_path / name, name)
        assert data.train[0][1].corners.tolist() == [list(LEFT)]
        assert report.warnings == ["5 training boxes had their corners put in order."]


def test_fractions_and_sets_without_a_box_are_refused(tmp_path):
    write_pairs(tmp_path / "voc", written=(0.1, 0.1, 0.4, 0.9))
    pictures(tmp_path / "coco", {".": 5})
    write_coco_file(tmp_path / "coco/a.json", ["0.jpg", "1.jpg"], (0.9, 0.5, 0.2, 0.9))
    for name in ("voc", "coco"):
        with pytest.raises(SetupError, match="fractions of the image"):
            found_in(tmp_path / name, name)
    write_pairs(tmp_path / "voc", written=(9, 9, 9, 9))
    with pytest.raises(SetupError, match="no box with any area"):
        found_in(tmp_path / "voc", "voc")


def test_a_turned_photo_of_the_same_size_gets_a_warning_and_a_setting(tmp_path):
    write_pairs(tmp_path, orientation=3)
    assert "may belong to either way up" in found_in(tmp_path, "voc")[1].warnings[0]
    for way in ("upright", "stored"):
        data, report = found_in(tmp_path, "voc", boxes_refer_to=way)
        assert (boxes_are_on_red(data), report.warnings) == (way == "stored", [])


@pytest.mark.parametrize("form", ["{}/{}.jpg", "{1}.jpg"])
@pytest.mark.parametrize("lacking", ["train", "val"])
def test_a_missing_image_is_never_taken_from_the_other_split(tmp_path, form, lacking):
    pictures(tmp_path, {"train": 3, "val": 3})
    (tmp_path / lacking / "1.jpg").unlink()
    for split in ("train", "val"):
        names = [form.format(split, index) for index in range(3)]
        write_coco_file(tmp_path / f"annotations/{split}.json", names)
    with pytest.raises(SetupError, match=r"1.jpg: the annotations name it"):
        found_in(tmp_path, "coco")
    assert sum(outline(tmp_path, "coco", unreadable="skip")[1:]) == 5


def test_a_repeated_id_is_refused_and_a_shared_image_takes_one_side(tmp_path):
    pictures(tmp_path, {".": 2})
    write_coco_file(tmp_path / "train.json", ["0.jpg", "1.jpg"], ids=[1, "1"])
    with pytest.raises(SetupError, match=r"two images have the id 1: 0.jpg and 1.jpg"):
        found_in(tmp_path, "coco")
    for split in ("train", "val"):
        write_coco_file(tmp_path / f"{split}.json", ["0.jpg", "1.jpg"])
    assert outline(tmp_path, "coco")[1:] == (1, 1)


@pytest.mark.parametrize(
    "form", ["..\\..\\images\\{}\\0.jpg", "D:\\x\\{}\\0.JPG", "/up/7/{}/0.jpg"]
)
def test_paths_of_another_machine(tmp_path, form):
    pictures(tmp_path, {"images/a": 1, "images/b": 1})
    write_coco_file(tmp_path / "result.json", [form.format(folder) for folder in "ab"])
    assert outline(tmp_path, "coco") == (["thing"], 1, 1)


def test_names_that_repeat_cost_no_more_than_others(tmp_path, monkeypatch):
    looks, split_of = [], image_index.ImageIndex._split_of
    monkeypatch.setattr(
        image_index.ImageIndex, "_split_of", lambda *given: looks.append(1) or split_of(*given)
    )
    pictures(tmp_path, {f"video{number}": 1 for number in range(100)})
    write_coco_file(tmp_path / "a.json", [f"video{number}/0.jpg" for number in range(100)])
    assert outline(tmp_path, "coco")[1:] == (90, 10)
    assert len(looks) == 200


BOX = "1 0.1875 0.1953125 0.25 0.234375"
POLYGON = "1 0.0625 0.1 0.3125 0.078125 0.2 0.3125"


def write_yolo(root, images="images/{}", labels="labels/{}", **saved):
    for split, count in {"train": 4, "valid": 2}.items():
        pictures(root, {images.format(split): count})
        for index, line in enumerate([BOX, POLYGON, ""][:count]):
            write(root / labels.format(split) / f"{index}.txt", f"{line}\n\n", **saved)


@pytest.mark.parametrize(
    ("folders", "description"),
    [
        (
            (),
            "path: ../datasets/pets\ntrain: images/train\nval: images/valid\ntest:\n"
            "names:\n  0: no\n  1: 007",
        ),
        (
            ("{}/images", "{}/labels"),
            "train: ../train/images\nval: ../valid/images\nnc: 2\nnames: [no, '007']",
        ),
        (
            ("{}/images", "{}/labels"),
            "train: /content/set/train/images\nval: [valid]\nnames: [no, 007]",
        ),
        (("{}", "{}"), "train: list.txt\nval: valid\nnames: [no, 007]\ndownload: exit 1"),
    ],
)
def test_yolo_with_polygons_and_background_images(tmp_path, folders, description):
    saved = {"encoding": "utf-8-sig", "newline": "\r\n"}
    write_yolo(root := tmp_path / "set", *folders, **saved)
    write(root / "data.yaml", description, **saved)
    if "list" in description:
        write(root / "list.txt", "".join(f"./train/{i}.jpg\n" for i in range(4)), **saved)
    data, report = found_in(root, "yolo", roots=[str(root)])
    assert (report.train.per_class, report.validation.samples) == ({"no": 0, "007": 2}, 2)
    assert [data.train[i][1].corners.tolist() for i in range(4)] == [[list(LEFT)]] * 2 + [[]] * 2
    assert report.left_out == []
    assert report.warnings[0] == "2 training images have no labels, and serve as background."


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 0.5 0.5 0.1 0.1", "from 0 to 1, and not 2"),
        ("0 40 30 10 10", "expected fractions"),
        ("0 0.5 0.5 0.1 0.1 0.9", "a box has 4 numbers"),
        ("cat 0.5 0.5 0.1 0.1", "could not convert"),
        ("0 nan 0.5 0.1 0.1", "expected fractions"),
    ],
)
def test_a_wrong_yolo_line_is_named(tmp_path, line, message):
    write_yolo(tmp_path)
    write(tmp_path / "data.yaml", "train: images/train\nval: images/valid\nnames: [a, b]")
    write(tmp_path / "labels/train/3.txt", f"{BOX}\n{line}")
    with pytest.raises(SetupError, match=f"line 2 of .*train/3.txt: .*{message}"):
        found_in(tmp_path, "yolo")


@pytest.mark.parametrize("entry", ["valid/images", "../valid/images", "held/images", "images/val"])
def test_a_yolo_split_that_is_not_there_is_refused(tmp_path, entry):
    write_yolo(tmp_path)
    write(tmp_path / "data.yaml", f"train: images/train\nval: {entry}\nnames: [a, b]")
    with pytest.raises(SetupError, match=f"names {entry}, which is not there"):
        found_in(tmp_path, "yolo")


def test_yolo_keeps_to_the_data_roots(tmp_path):
    write_yolo(tmp_path / "private")
    write(tmp_path / "root/data.yaml", f"train: {tmp_path}/private/images/train\nnames: [a, b]")
    assert outline(tmp_path / "root", "yolo")[1:] == (3, 1)
    with pytest.raises(SetupError, match="outside the data roots"):
        found_in(tmp_path / "root", "yolo", roots=[str(tmp_path / "root")])


def test_the_contact_sheet_draws_a_box_where_it_is(tmp_path):
    write_pairs(tmp_path / "set")
    write_contact_sheet(found_in(tmp_path / "set", "voc")[0], tmp_path / "sheet.png")
    tile = np.asarray(Image.open(tmp_path / "sheet.png"))[CAPTION : CAPTION + TILE, :TILE]
    rows, columns = (tile == (255, 234, 0)).all(2).nonzero()
    corners = columns.min(), rows.min(), columns.max(), rows.max()
    assert corners == pytest.approx([(TILE - 4) / 80 * value for value in LEFT], abs=1)
