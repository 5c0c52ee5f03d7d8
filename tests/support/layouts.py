"""Pictures and annotations, for data sets that tests lay out as people do."""

import itertools
import json

import torch
from PIL import Image, ImageDraw

from gsbp_ray.spec.job import JobSpec
from gsbp_ray.training.inspection import inspect
from gsbp_ray.workloads.tasks import find_task

LEFT, RIGHT, SIZE = (5, 5, 25, 20), (50, 40, 70, 55), (80, 64)
DETECTOR = "fasterrcnn_mobilenet_v3_large_320_fpn"
_NUMBERS = itertools.count()


def picture(path, box=LEFT, orientation=1):
    image, exif = Image.new("RGB", SIZE), Image.Exif()
    ImageDraw.Draw(image).rectangle((*box[:2], box[2] - 1, box[3] - 1), fill="red")
    exif[0x0112] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, "JPEG", exif=exif, comment=str(next(_NUMBERS)))  # so that it is no copy


def pictures(root, counts, suffix=".jpg"):
    for folder, count in counts.items():
        for index in range(count):
            picture(root / folder / f"{index}{suffix}")


def write(path, text, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, **options)


def write_coco_file(path, names, box=(5, 5, 20, 15), ids=None):
    ids = ids or range(len(names))
    document = {
        "images": [{"id": i, "file_name": name} for i, name in zip(ids, names, strict=True)],
        "annotations": [{"image_id": i, "category_id": 1, "bbox": box} for i in ids],
        "categories": [{"id": 1, "name": "thing"}],
    }
    write(path, json.dumps(document))


def found_in(path, name="image_folder", roots=None, **fields):
    """The data, and its report."""
    spec = JobSpec(
        model={"name": DETECTOR} if name in ("voc", "coco", "yolo") else {},
        data={"name": name, "path": str(path), **fields},
        training={"batch_size": 1},
        cluster={"workers": 1},
    )
    task = find_task(spec, torch.device("cpu"), roots)
    return task.data, inspect(task, trial_s=60)


def outline(path, name="image_folder", **fields):
    report = found_in(path, name, **fields)[1]
    return report.classes, report.train.samples, report.validation.samples


def left_out(report):
    return {entry.reason: entry.count for entry in report.left_out}


def boxes_are_on_red(data):
    samples = [split[i] for split in (data.train, data.validation) for i in range(len(split))]
    centres = [
        image.getpixel(((x1 + x2) // 2, (y1 + y2) // 2))
        for image, boxes in samples
        for x1, y1, x2, y2 in boxes.corners.int().tolist()
    ]
    assert centres
    return all(red > 200 for red, _, _ in centres)
