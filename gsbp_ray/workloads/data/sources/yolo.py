"""Ultralytics' layout: a data.yaml, and for each image a text file of boxes in fractions."""

import os
from pathlib import Path
from typing import Any

import yaml

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.data_roots import DataRoots, is_allowed, locate, refusal, require_allowed
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data import folders, split_names
from gsbp_ray.workloads.data.boxes import Annotated, AnnotatedFiles, Box
from gsbp_ray.workloads.data.decoding import EXTENSIONS, missing_image
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.samples import Source

_LARGEST_FRACTION = 1.5  # a box may overhang its image; beyond this it is in pixels
_NOTHING = ("", "~", "null", "None")


def open_yolo(spec: DataSpec, roots: DataRoots, findings: Findings) -> Source:
    path = _find_description(spec, roots)
    description = _read_description(path)
    classes = _classes(description, path)
    findings.cover(
        require_allowed(path.parent, roots), f"{path.name} puts it in no split that is used"
    )
    findings.use([path])
    splits = {
        name.lower(): entries
        for name, entries in description.items()
        if name not in ("path", "names", "nc", "download", "kpt_shape")
        and isinstance(entries, str | list)
        and entries not in _NOTHING
    }
    bases = [path.parent / str(description.get("path", "")), path.parent]
    train, validation = (
        entries and _images(entries, bases, path, roots, findings)
        for entries in split_names.choose_splits(splits, spec)
    )

    def read(images: list[str], role: str) -> AnnotatedFiles:
        files = [str(require_allowed(_label_file(image), roots)) for image in images]
        findings.use(files)
        for folder in set(map(os.path.dirname, files)) - set(map(os.path.dirname, images)):
            findings.leave_out(folder, "it is the label of no image that is used")
        boxes = [_boxes(file, len(classes), "kpt_shape" in description) for file in files]
        if images and not any(boxes):
            raise SetupError(f"data.path: no {role} image has labels; looked for {files[0]}")
        if backgrounds := boxes.count([]):
            findings.warn(f"{backgrounds} {role} images have no labels, and serve as background.")
        pairs = zip(images, boxes, strict=True)
        annotated = [Annotated(image, (0, 0), own, in_fractions=True) for image, own in pairs]
        return AnnotatedFiles(annotated, role, spec, findings)

    held_out = None if validation is None else read(list(validation), "validation")
    return Source(read(list(train or []), "training"), held_out, classes)


def _find_description(spec: DataSpec, roots: DataRoots) -> Path:
    assert spec.path is not None
    if (place := locate("data.path", spec.path, roots)).is_file():
        return place
    entries = {name.lower(): Path(entry) for name, entry in folders.visible(place, roots)}
    found = [path for name, path in entries.items() if name.endswith((".yaml", ".yml"))]
    if len(found := [entries["data.yaml"]] if "data.yaml" in entries else found) != 1:
        raise folders.wrong_layout(place, "a data.yaml")
    return found[0]


def _read_description(path: Path) -> dict[str, Any]:
    try:
        # All as text: a class may be called no, or 007.
        description = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise SetupError(
            f"data.path: {path} is not YAML: {' '.join(str(error).split())}"
        ) from error
    if not isinstance(description, dict):
        raise SetupError(f"data.path: expected {path} to have the entries train, val and names")
    return description


def _classes(description: dict[str, Any], path: Path) -> list[str]:
    names, count = description.get("names"), str(description.get("nc", ""))
    if isinstance(names, dict):
        names = [names.get(str(number)) for number in range(len(names))]
    elif names is None and count.isdecimal() and len(count) < 6:
        names = list(map(str, range(int(count))))
    if not (names and isinstance(names, list) and all(n and isinstance(n, str) for n in names)):
        raise SetupError(f"data.path: expected {path} to list the classes, from 0 on, as names")
    if count and count != str(len(names)):
        raise SetupError(f"data.path: {path} has {len(names)} names, and nc: {count}")
    if len(set(names)) < len(names):
        raise SetupError(f"data.path: {path} gives two classes the same name")
    return [folders.one_spelling(name) for name in names]


def _images(
    entries: Any, bases: list[Path], origin: Path, roots: DataRoots, findings: Findings
) -> list[str]:
    """An entry is a folder, or a text file that lists images."""
    images: list[str] = []
    for entry in entries if isinstance(entries, list) else [entries]:
        if not isinstance(entry, str):
            raise SetupError(f"data.path: expected {origin} to give a path for each split")
        if not (place := _find(entry, bases, roots)):
            raise SetupError(f"data.path: {origin} names {entry}, which is not there")
        if place.is_dir():
            images += folders.files_under(place, EXTENSIONS, roots)
            continue
        findings.use([place])
        for line in filter(None, map(str.strip, folders.read_text(place).splitlines())):
            found = _find(line, [place.parent, *bases], roots)
            images.append(str(found or missing_image(origin.parent, os.path.basename(line))))
    return images


def _find(entry: str, bases: list[Path], roots: DataRoots) -> Path | None:
    """Roboflow writes ../train, and Colab /content/set/train, for the folder beside the file."""
    parts = Path(entry.replace("\\", "/").replace("\0", "")).parts
    endings = [parts[first:] for first in range(1, len(parts) - 1)] or [parts[1:]] * (
        len(parts) > 1
    )
    tried = [parts[1:], parts] if parts[:1] == ("..",) else [parts]
    if len(parts) == 2 and (split_names.split_word(parts[0])[0] or parts[1].lower() == "images"):
        endings = []  # without its split, valid/images would be the folder of all images
    outside = None
    for ending in (*tried, *endings):
        for place in (Path(os.path.normpath(Path(base, *ending))) for base in bases):
            if not is_allowed(place, roots):
                outside = outside or place
            elif place.exists():
                return place
    if outside:
        raise refusal(outside, roots)
    return None


def _label_file(image: str) -> Path:
    before, found, after = image.rpartition("/images/")
    beside = Path(image).with_suffix(".txt")
    apart = Path(f"{before}/labels/{after}").with_suffix(".txt")
    return apart if found and not beside.exists() else beside


def _boxes(path: str, classes: int, has_keypoints: bool) -> list[Box]:
    """A line is a class, and then a centre and a size, or a polygon's corners."""
    boxes: list[Box] = []
    lines = folders.read_text(path).splitlines() if os.path.isfile(path) else []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            label, *values = map(float, line.split()[: 5 if has_keypoints else None])
            if label not in range(classes):
                raise ValueError(
                    f"the classes are numbered from 0 to {classes - 1}, and not {label:g}"
                )
            if len(values) < 4 or len(values) % 2:
                raise ValueError(
                    f"a box has 4 numbers and a polygon has pairs; found {len(values)}"
                )
            if not all(abs(value) <= _LARGEST_FRACTION for value in values):
                raise ValueError("expected fractions of the image, from 0 to 1")
        except ValueError as error:
            raise SetupError(f"data.path: line {number} of {path}: {error}") from error
        xs, ys = values[0::2], values[1::2]
        if len(values) == 4:
            xs, ys = ([centre - size / 2, centre + size / 2] for centre, size in (xs, ys))
        boxes.append((min(xs), min(ys), max(xs), max(ys), int(label) + 1, False))
    return boxes
