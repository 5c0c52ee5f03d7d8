"""Pascal VOC: an XML file for each image, with splits as lists in ImageSets/Main or as folders."""

import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.data_roots import DataRoots
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data import folders, split_names
from gsbp_ray.workloads.data.boxes import Annotated, AnnotatedFiles
from gsbp_ray.workloads.data.class_names import class_names
from gsbp_ray.workloads.data.decoding import EXTENSIONS, missing_image
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.samples import Source

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


@dataclass(frozen=True)
class _Annotation:
    image: str
    size: tuple[int, int]
    objects: list[tuple[str, tuple[float, ...], bool]]  # the class, the corners, and `difficult`


class _Files:
    """Of one kind, by their paths without the suffix: from their usual folder, and by stem."""

    def __init__(
        self, folder: Path, usual: str, suffixes: tuple[str, ...], roots: DataRoots
    ) -> None:
        # Not the whole folder if it can be helped: VOC's segmentation masks have the images' names.
        top = folders.subfolders(folder, roots).get(usual, folder)
        self.keys = {
            path: folders.one_spelling(os.path.splitext(os.path.relpath(path, top))[0])
            for path in folders.files_under(top, suffixes, roots)
        }
        self._by_key, self._by_stem = defaultdict(list), defaultdict(list)
        for path, key in self.keys.items():
            self._by_key[key].append(path)
            self._by_stem[os.path.basename(key)].append(path)

    def find(self, key: str) -> str | None:
        found = self._by_key.get(key) or self._by_stem.get(os.path.basename(key), [])
        if len(found) > 1:  # as with cats/images/1.jpg and cats/labels/1.xml
            shared = {path: len(os.path.commonpath([key, self.keys[path]])) for path in found}
            found = [path for path in found if shared[path] == max(shared.values())]
        if len(found) > 1:
            raise SetupError(f"data.path: {key} could be any of {', '.join(found[:5])}")
        return next(iter(found), None)


def open_voc(spec: DataSpec, roots: DataRoots, findings: Findings) -> Source:
    folder = folders.data_folder(spec, roots)
    findings.cover(folder, "the image has no XML file")
    train, validation = _read_splits(folder, spec, roots, findings)
    spellings = (name for a in (*train, *(validation or ())) for name, _, _ in a.objects)
    names = class_names(spellings, spec, findings)
    if not (classes := sorted(set(names.values()))):
        raise SetupError(f"data.path: expected annotated objects in {folder}; found none")
    labels = {name: label for label, name in enumerate(classes, start=1)}

    def annotated(a: _Annotation) -> Annotated:
        boxes = [(*corners, labels[names[name]], hard) for name, corners, hard in a.objects]
        return Annotated(a.image, a.size, boxes)  # type: ignore[arg-type]  # four corners

    def samples(annotations: list[_Annotation], role: str) -> AnnotatedFiles:
        return AnnotatedFiles(list(map(annotated, annotations)), role, spec, findings)

    training = samples(train, "training")
    return Source(
        training, None if validation is None else samples(validation, "validation"), classes
    )


def _read_splits(
    folder: Path, spec: DataSpec, roots: DataRoots, findings: Findings
) -> tuple[list[_Annotation], list[_Annotation] | None]:
    inside = {name.lower(): path for name, path in folders.subfolders(folder, roots).items()}
    if "imagesets" in inside:
        findings.leave_out(inside["imagesets"], "it lists no split that is used")
        lists = folders.files_under(inside["imagesets"], (".txt",), roots)
        found = {path.stem.lower(): path for path in map(Path, lists) if path.parent.name == "Main"}
        if "train" not in found and "trainval" in found:
            found = {"train": found["trainval"]} | {k: v for k, v in found.items() if k != "val"}
        train, held = split_names.choose_splits(found, spec)
        validation = _read_all(folder, roots, findings, held) if held else None
        return _read_all(folder, roots, findings, train), validation
    if spec.train_split or split_names.training_names(inside):
        train, held = split_names.choose_folders(inside, spec, findings)
        training = _read_all(train, roots, findings)
        return training, _read_all(held, roots, findings) if held else None
    return _read_all(folder, roots, findings), None


def _read_all(
    folder: Path, roots: DataRoots, findings: Findings, listing: Path | None = None
) -> list[_Annotation]:
    """Files are paired by name: the <filename> inside is often from before a renaming."""
    images = _Files(folder, "JPEGImages", EXTENSIONS, roots)
    annotations = _Files(folder, "Annotations", (".xml",), roots)
    if not images.keys or not annotations.keys:
        raise folders.wrong_layout(folder, "Annotations/*.xml and JPEGImages/*.jpg")
    paths = _listed(listing, annotations) if listing else list(annotations.keys)
    findings.use([*paths, *filter(None, [listing])])
    if listing:
        stems = {os.path.basename(key) for key in annotations.keys.values()}
        for path, key in (annotations.keys | images.keys).items():
            if os.path.basename(key) in stems:
                findings.leave_out(path, "no split that is used lists it")
    keys = {path: annotations.keys[path] for path in paths}
    pairs = {path: images.find(key) for path, key in keys.items()}
    # An XML file whose own image is gone must not take that of its namesake in another folder.
    owners = {
        image: path for path, image in pairs.items() if images.keys.get(image or "") == keys[path]
    }
    found = []
    for path in paths:
        if (image := pairs[path]) is None or owners.setdefault(image, path) != path:
            image = missing_image(folder, f"{keys[path]}.jpg")
        found.append(_read(path, image))
    return found


def _listed(listing: Path, annotations: _Files) -> list[str]:
    paths = []
    for line in filter(None, map(str.strip, folders.read_text(listing).splitlines())):
        if not (
            path := annotations.find(folders.one_spelling(line).replace("\\", "/").lstrip("/"))
        ):
            raise SetupError(f"data.path: {listing} lists {line!r}, but there is no {line}.xml")
        paths.append(path)
    return paths


def _read(path: str, image: str) -> _Annotation:
    def text(element: ElementTree.Element, tag: str, default: str | None = None) -> str:
        if found := (element.findtext(tag) or "").strip() or default:
            return found
        raise ValueError(f"an <{element.tag}> has no <{tag}>")

    try:
        root = ElementTree.parse(path).getroot()
        if root.tag != "annotation":
            raise ValueError(f"it starts with <{root.tag}>, and not <annotation>")
        width, height = (round(float(text(root, f"size/{n}", "0"))) for n in ("width", "height"))
        objects = [
            (
                text(thing, "name"),
                tuple(float(text(thing, f"bndbox/{corner}")) for corner in _CORNERS),
                text(thing, "difficult", "0").lower() in ("1", "true"),
            )
            for thing in root.findall("object")
        ]
    except (ElementTree.ParseError, ValueError, LookupError, OverflowError) as error:
        raise SetupError(f"data.path: {path} is not a VOC annotation: {error}") from error
    return _Annotation(image, (width, height), objects)
