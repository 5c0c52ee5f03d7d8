"""COCO: a JSON file for each split, and its images beside it or in a folder of the split's name."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.data_roots import DataRoots
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data import folders, split_names
from gsbp_ray.workloads.data.boxes import Annotated, AnnotatedFiles
from gsbp_ray.workloads.data.class_names import class_names
from gsbp_ray.workloads.data.decoding import EXTENSIONS
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.image_index import ImageIndex
from gsbp_ray.workloads.data.samples import Source

# COCO ships these beside the instances, under the same split names.
_OTHER_TASKS = ("captions", "person_keypoints", "panoptic", "stuff", "image_info")
_MALFORMED = KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError


@dataclass(frozen=True)
class _Image:
    name: str
    size: tuple[int, int]
    objects: list[tuple[float, float, float, float, str, bool]]  # corners, category, and a crowd


@dataclass(frozen=True)
class _Document:
    path: str
    categories: list[str]
    images: list[_Image]


def open_coco(spec: DataSpec, roots: DataRoots, findings: Findings) -> Source:
    folder = folders.data_folder(spec, roots)
    findings.cover(folder, "no annotation file that is used lists this image")
    images, files = [], []
    for path in folders.files_under(folder, (".json", *EXTENSIONS), roots):
        if not path.lower().endswith(".json"):
            images.append(path)
        elif os.path.basename(path).startswith(_OTHER_TASKS):
            findings.leave_out(path, "it is for another of COCO's tasks")
        else:
            files.append(path)
    if not files or not images:
        raise folders.wrong_layout(folder, "images, and annotations such as instances_train.json")
    chosen = split_names.choose_files(files, folder, spec, findings)
    advice = "Name a part of the right one's name in data.train_split or data.validation_split."
    documents = list(map(_read, split_names.one_file_each(chosen, "annotation file", advice)))
    if not documents[0].categories:
        raise SetupError(f"data.path: expected categories in {documents[0].path}; found none")

    # By name, since splits that were exported apart may number their categories differently.
    names = class_names((name for d in documents for name in d.categories), spec, findings)
    ordered = dict.fromkeys(names[name] for d in documents for name in d.categories)
    labels = {name: label for label, name in enumerate(ordered, start=1)}
    listed = [(d.path, [image.name for image in d.images]) for d in documents]
    paths = ImageIndex(images, folder, spec).find_all(listed)

    def annotated(path: str, image: _Image) -> Annotated:
        boxes = [(*o[:4], labels[names[o[4]]], o[5]) for o in image.objects]
        return Annotated(path, image.size, boxes)

    train, *validation = (
        AnnotatedFiles(list(map(annotated, found, document.images)), role, spec, findings)
        for found, document, role in zip(paths, documents, ("training", "validation"), strict=False)
    )
    return Source(train, next(iter(validation), None), list(labels))


def _read(path: str) -> _Document:
    """Ids may be numbers or text, even in one file."""
    try:
        # Outlines are most of a large file, and no detector needs them.
        document = json.loads(Path(path).read_bytes(), object_hook=_without_outlines)
        categories, images = _categories(document["categories"]), _images(document["images"])
        for annotation in document["annotations"]:
            if (category := categories.get(str(annotation["category_id"]))) is None:
                raise ValueError(f"the category {annotation['category_id']!r} is not listed")
            if (image := images.get(image_id := str(annotation["image_id"]))) is None:
                raise ValueError(f"annotations refer to the unlisted image {image_id!r}")
            x, y, width, height = map(float, annotation["bbox"])
            crowd = bool(int(annotation.get("iscrowd") or 0))
            image.objects.append((x, y, x + width, y + height, category, crowd))
    except _MALFORMED as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise SetupError(f"data.path: cannot read {path} as COCO annotations: {cause}") from error
    return _Document(path, list(categories.values()), list(images.values()))


def _without_outlines(entry: dict[str, Any]) -> dict[str, Any]:
    entry.pop("segmentation", None)
    return entry


def _categories(entries: Any) -> dict[str, str]:
    names: dict[str, str] = {}
    for entry in sorted(entries, key=lambda category: str(category["id"]).zfill(20)):
        if entry["name"] is None or not (name := str(entry["name"]).strip()):
            raise ValueError(f"the category {entry['id']!r} has no name")
        if (earlier := names.setdefault(str(entry["id"]), name)) != name:
            raise ValueError(f"two categories have the id {entry['id']}: {earlier} and {name}")
    return names


def _images(entries: Any) -> dict[str, _Image]:
    images: dict[str, _Image] = {}
    for entry in entries:
        width, height = (round(float(entry.get(key) or 0)) for key in ("width", "height"))
        image = _Image(entry["file_name"].strip(), (width, height), [])
        if (earlier := images.setdefault(str(entry["id"]), image)) != image:
            raise ValueError(
                f"two images have the id {entry['id']}: {earlier.name} and {image.name}"
            )
    return images
