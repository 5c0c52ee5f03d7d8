"""A folder with one subfolder of images for each class, with or without named splits."""

import re
from pathlib import Path

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.data_roots import DataRoots
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data import folders, split_names
from gsbp_ray.workloads.data.class_names import class_key
from gsbp_ray.workloads.data.decoding import EXTENSIONS
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.image_index import ImageIndex
from gsbp_ray.workloads.data.label_table import read_label_table
from gsbp_ray.workloads.data.samples import Source
from gsbp_ray.workloads.data.sources.labelled import Labelled, labelled_source

_TABLE = re.compile(r".*\.[ct]sv|.*(annotations|labels)\.txt", re.IGNORECASE)


def open_image_folder(spec: DataSpec, roots: DataRoots, findings: Findings) -> Source:
    folder = folders.data_folder(spec, roots)
    findings.cover(folder, "the image is in no class's folder")
    folder = _unwrapped(folder, roots)
    inside = {name.lower(): path for name, path in folders.subfolders(folder, roots).items()}
    train_folder, validation_folder = folder, None
    if spec.train_split or spec.validation_split or _are_splits(inside, roots):
        train_folder, validation_folder = split_names.choose_folders(inside, spec, findings)
        train_folder = _unwrapped(train_folder, roots)
        validation_folder = validation_folder and _unwrapped(validation_folder, roots)
    else:
        _warn_of_another_layout(inside, roots, findings)

    train = _in_class_folders(train_folder, roots, findings)
    if len({name for _, name in train}) < 2:
        expected = "a folder of images for each of two or more classes"
        raise folders.wrong_layout(train_folder, expected, " ".join(findings.warnings))
    validation = (
        _held_out(validation_folder, train, spec, roots, findings) if validation_folder else None
    )
    return labelled_source(train, validation, spec, findings)


def _unwrapped(folder: Path, roots: DataRoots) -> Path:
    """Unpacking train.zip into train/ gives train/train/."""
    inside = list(folders.subfolders(folder, roots).values())
    is_wrapper = len(inside) == 1 and inside[0].name.casefold() == folder.name.casefold()
    return inside[0] if is_wrapper else folder


def _are_splits(inside: dict[str, Path], roots: DataRoots) -> bool:
    """A split holds folders. The class train, as in CIFAR-100, holds images."""
    plain = [n for n in inside if (word := split_names.split_word(n))[0] and not word[1]]
    named = [*split_names.training_names(inside), *plain]
    only_splits = len(inside) > 1 and len(plain) == len(inside)
    return only_splits or any(folders.subfolders(inside[name], roots) for name in named)


def _warn_of_another_layout(inside: dict[str, Path], roots: DataRoots, findings: Findings) -> None:
    below = {tuple(folders.subfolders(path, roots)) for path in inside.values()}
    if len(below) == 1 and len(names := below.pop()) > 1:
        findings.warn(
            f"The classes are {', '.join(list(inside)[:5])}, though each has the same subfolders: "
            f"{', '.join(names[:5])}. If those are the classes, name the splits in "
            "data.train_split and data.validation_split, or set data.path further down."
        )


def _in_class_folders(folder: Path, roots: DataRoots, findings: Findings) -> Labelled:
    found = []
    for name, path in folders.subfolders(folder, roots).items():
        if not (images := list(folders.files_under(path, EXTENSIONS, roots))):
            findings.warn(f"{path} holds no image of a kind that can be read.")
        found += [(image, name) for image in images]
    return found


def _held_out(
    folder: Path, train: Labelled, spec: DataSpec, roots: DataRoots, findings: Findings
) -> Labelled:
    """In class folders; or, as in Tiny ImageNet, all together and labelled by a table."""
    classes = {class_key(name, spec).casefold() for name in {name for _, name in train}}
    present = {class_key(name, spec).casefold() for name in folders.subfolders(folder, roots)}
    tables = [e.path for name, e in folders.visible(folder, roots) if _TABLE.fullmatch(name)]
    if present.isdisjoint(classes) and len(tables) == 1:
        index = ImageIndex(folders.files_under(folder, EXTENSIONS, roots), folder, spec)
        rows = read_label_table(tables[0], index.has, spec, findings).rows
        findings.use(tables)
        [paths] = index.find_all([(tables[0], [row.image for row in rows])])
        return [(path, row.label) for path, row in zip(paths, rows, strict=True)]
    if present.isdisjoint(classes) or not (found := _in_class_folders(folder, roots, findings)):
        raise SetupError(
            f"data.path: {folder} holds no class folders with images; "
            "set data.validation_fraction to hold out training images instead"
        )
    return found
