import json

import pytest
import torch
from PIL import Image

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.coco_score import coco_score
from gsbp_ray.workloads.data.splits import open_data
from tests.support.boxes import coco_document, objects_of, voc_xml, write_coco, write_voc


def read(data, **fields):
    """The classes, and each image's boxes as rows of corners, label and `ignored`."""
    opened = open_data(DataSpec(**data, **fields), "detection")
    targets = [
        split[i][1] for split in (opened.train, opened.validation) for i in range(len(split))
    ]
    rows = [torch.column_stack([t.corners, t.labels, t.ignored]).tolist() for t in targets]
    return opened.classes, rows


@pytest.fixture
def clean(tmp_path):
    return read(write_voc(tmp_path / "clean"))


@pytest.mark.parametrize("category_ids", [(1, 2), (0, 1), (3, 90)])
def test_coco_reads_as_voc_does_whatever_its_ids(tmp_path, clean, category_ids):
    assert clean[1][1] == [[5, 6, 41, 44, 2, 0]]
    assert read(write_coco(tmp_path / "coco", category_ids=category_ids)) == clean


def test_splits_that_number_their_categories_differently(tmp_path, clean):
    data = write_coco(tmp_path / "coco")
    document = json.dumps(coco_document(range(8, 11), category_ids=(7, 0)))
    (tmp_path / "coco/annotations/instances_val2017.json").write_text(document)
    (tmp_path / "coco/annotations/captions_val2017.json").write_text("{}")
    assert read(data) == clean


def test_coco_with_numbers_as_text_and_spaces_around_a_name(tmp_path, clean):
    data, path = write_coco(tmp_path / "coco"), tmp_path / "coco/annotations/instances_val2017.json"
    document = json.loads(path.read_text().replace('"red"', '" red "'), parse_int=str)
    document["images"][0]["id"] = 8
    path.write_text(json.dumps(document))
    assert read(data) == clean


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_annotations_from_any_editor(tmp_path, clean, encoding):
    for data in (write_voc(tmp_path / "voc"), write_coco(tmp_path / "coco")):
        for path in (tmp_path / data["name"]).rglob("*"):
            if path.suffix in (".xml", ".json", ".txt"):
                kind = "utf-8-sig" if path.suffix == ".txt" else encoding
                path.write_text(f"{path.read_text()}\n", kind, newline="\r\n")
                path.rename(path.with_suffix(path.suffix.upper()))
                path.with_name(f"._{path.name}").write_bytes(b"\0")
        assert read(data) == clean


def test_odd_voc_boxes_are_kept_clipped_or_dropped_and_counted(tmp_path):
    data = write_voc(tmp_path)
    objects = [
        ("red", (1.5, 2.25, 30.5, 40)),
        ("red", (1, 1, 9, 9), "difficult"),
        ("blue", (-4, 10, 500, 20)),
        ("blue", (7, 7, 7, 30)),
        ("blue", (90, 1, 99, 9)),
    ]
    (tmp_path / "Annotations/0.xml").write_text(voc_xml(objects, size=(0, 0)))
    (tmp_path / "Annotations/1.xml").write_text(voc_xml([]))
    kept = [[1.5, 2.25, 30.5, 40, 2, 0], [1, 1, 9, 9, 2, 1], [0, 10, 80, 20, 1, 0]]
    assert read(data)[1][:2] == [kept, []]
    findings = open_data(DataSpec(**data), "detection").findings
    assert [(entry.count, entry.reason) for entry in findings.left_out()] == [
        (2, "the box has no area inside its image")
    ]
    assert findings.warnings == ["1 training boxes were clipped to their image."]


def test_crowds_are_marked_and_images_may_be_empty(tmp_path):
    data, document = write_coco(tmp_path), coco_document(range(8))
    document["annotations"][0]["iscrowd"] = 1
    del document["annotations"][1]
    (tmp_path / "annotations/instances_train2017.json").write_text(json.dumps(document))
    assert read(data)[1][:2] == [[[4, 6, 40, 44, 1, 1]], []]


def test_boxes_fit_an_image_that_exif_turns(tmp_path):
    data, path = write_voc(tmp_path), tmp_path / "JPEGImages/0.png"
    upright, exif = Image.open(path).copy(), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(path, exif=exif)
    assert open_data(DataSpec(**data), "detection").train[0][0].tobytes() == upright.tobytes()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("Annotations/0.xml", "<annotation>", r"0\.xml is not a VOC annotation"),
        ("Annotations/0.xml", voc_xml(objects_of(0), (8, 8)), "was annotated at 8 x 8"),
        ("ImageSets/Main/val.txt", "99", r"lists '99', but there is no 99\.xml"),
        ("JPEGImages/0.png", "", r"cannot read the image .*0\.png"),
        ("annotations/instances_val2017.json", "{}", "'categories' is missing"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    data = (write_coco if name.endswith(".json") else write_voc)(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(SetupError, match=message):
        read(data)


def test_one_layout_taken_for_the_other(tmp_path):
    with pytest.raises(SetupError, match=r"instances_train\.json; found Annotations, ImageSets"):
        read(write_voc(tmp_path / "voc") | {"name": "coco"})
    with pytest.raises(
        SetupError, match=r"train2017 to hold Annotations/\*\.xml .*; found 0.png, 1.png"
    ):
        read(write_coco(tmp_path / "coco") | {"name": "voc"})


def test_the_score_follows_coco():
    box, elsewhere = [10, 10, 30, 30], [50, 50, 60, 60]
    truths = torch.tensor([[0, *box, 1, 0], [1, *box, 1, 1]]).float()

    def score(*answers):
        return pytest.approx(coco_score(truths, torch.tensor(answers).reshape(-1, 7).float()))

    assert score([0, *box, 1, 0.5], [1, *box, 1, 0.9]) == (1, 1)  # finding a crowd is no error
    assert score([0, *box, 1, 0.5], [2, *elsewhere, 1, 0.9]) == (0.5, 0.5)
    assert score([0, 10, 10, 30, 24.5, 1, 0.5]) == (0.5, 1)  # it overlaps by 0.725
    assert score() == (0, 0)
