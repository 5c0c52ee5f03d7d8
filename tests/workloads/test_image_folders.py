import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.workloads.data import decoded
from gsbp_ray.workloads.data.decoding import open_upright_rgb
from gsbp_ray.workloads.tasks import open_task
from tests.support.images import write_classes


def open_folder(path, roots=None, **fields):
    spec = JobSpec(data={"name": "image_folder", "path": str(path), "augment": [], **fields})
    return open_task(spec, torch.device("cpu"), roots)


def training(task):
    return task.training_batch(torch.arange(len(task.data.train)))


def validation(task):
    return task.validation_batch(torch.arange(len(task.data.validation)))


@pytest.mark.parametrize("name", ["val", "valid", "Validation", "test"])
def test_a_class_missing_from_the_validation_folder_shifts_no_label(tmp_path, name):
    write_classes(tmp_path / "train", 4)
    write_classes(tmp_path / name, 2, names=["red"])
    task = open_folder(tmp_path)
    assert (task.data.classes, task.image_size) == (["blue", "green", "red"], 16)
    assert validation(task)[1].tolist() == [2, 2]


def test_without_splits_a_tenth_is_held_out(tmp_path):
    write_classes(tmp_path, 10)
    task = open_folder(tmp_path)
    kept, held = training(task)[0], validation(task)[0]
    assert (len(kept), len(held), len(torch.cat([kept, held]).unique(dim=0))) == (27, 3, 30)


def test_what_tools_leave_behind_is_not_data(tmp_path):
    write_classes(tmp_path, 10)
    clean = training(open_folder(tmp_path))
    write_classes(tmp_path / ".ipynb_checkpoints", 1)
    write_classes(tmp_path / "red/.ipynb_checkpoints", 1)
    write_classes(tmp_path / "__MACOSX", 1)
    for litter in ("red/._0.png", "red/.DS_Store", "red/Thumbs.db", "README.txt"):
        (tmp_path / litter).write_bytes(b"\0")
    (tmp_path / "red/9.png").rename(tmp_path / "red/9 é.PNG")
    assert all(map(torch.equal, training(open_folder(tmp_path)), clean))


def test_an_accent_is_one_class_however_it_is_stored(tmp_path):
    for split, name in {"train": "ros\u00e9", "val": "rose\u0301"}.items():
        write_classes(tmp_path / split, 2, seed=len(split))
        (tmp_path / split / "red").rename(tmp_path / split / name)
    assert validation(open_folder(tmp_path))[1].tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("kind", ["L", "RGB", "RGBA", "P", "CMYK", "16-bit", "rotated"])
def test_every_kind_of_image_gives_the_same_pixels(tmp_path, kind):
    grey = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4
    path, image = tmp_path / "image.tiff", Image.fromarray(grey)
    if kind == "16-bit":
        Image.fromarray(grey.astype(np.uint16) * 257).save(path, "PNG")
    elif kind == "rotated":
        exif = Image.Exif()
        exif[0x0112] = 6
        image.rotate(90).save(path, "PNG", exif=exif)
    else:
        image.convert(kind).save(path)
    assert (np.asarray(open_upright_rgb(str(path))) == grey[:, :, None]).all()


def test_a_set_too_large_to_keep_reads_the_same(tmp_path, monkeypatch):
    write_classes(tmp_path, 4)
    kept = training(open_folder(tmp_path, image_size=12))
    monkeypatch.setattr(decoded, "LARGEST_BYTES", 0)
    assert all(map(torch.equal, training(open_folder(tmp_path, image_size=12)), kept))


def test_a_changed_image_is_decoded_again(tmp_path):
    for split in ("train", "val"):
        write_classes(tmp_path / split, 2, seed=len(split))
    assert training(open_folder(tmp_path))[0][0].any()
    Image.new("RGB", (16, 16)).save(tmp_path / "train/blue/0.png")
    assert not training(open_folder(tmp_path))[0][0].any()


@pytest.mark.parametrize(
    "name", ["flip", "crop", "resized_crop", "color_jitter", "trivial_augment"]
)
def test_augmentation_follows_the_seed_and_spares_what_is_kept(tmp_path, name):
    write_classes(tmp_path, 10)
    task = open_folder(tmp_path, augment=[name])
    first, other, again = (torch.manual_seed(seed) and training(task)[0] for seed in (0, 1, 0))
    assert first.shape == (27, 16, 16, 3)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_wrong_folders_say_what_was_expected_and_found(tmp_path):
    with pytest.raises(SetupError, match=r"data.path: there is no .*nowhere"):
        open_folder(tmp_path / "nowhere")
    with pytest.raises(SetupError, match="two or more classes; found nothing"):
        open_folder(tmp_path)
    (tmp_path / "cat.jpg").touch()
    with pytest.raises(SetupError, match=r"two or more classes; found cat\.jpg"):
        open_folder(tmp_path)
    write_classes(tmp_path / "learn", 2)
    write_classes(tmp_path / "test", 1)
    with pytest.raises(SetupError, match=r"expected a split named train in .*; found learn, test"):
        open_folder(tmp_path)
    assert len(open_folder(tmp_path, train_split="learn").data.train) == 6


def test_an_unreadable_image_is_named_and_fails_or_is_skipped(tmp_path):
    write_classes(tmp_path / "clean", 10)
    shutil.copytree(tmp_path / "clean", tmp_path / "dirty")
    (tmp_path / "dirty/red/page.png").write_text("<html>")
    (tmp_path / "dirty/red/short.png").write_bytes(
        (tmp_path / "dirty/red/0.png").read_bytes()[:200]
    )
    with pytest.raises(SetupError, match=r"cannot read the image .*red/(page|short)\.png"):
        open_folder(tmp_path / "dirty")
    skipping = open_folder(tmp_path / "dirty", unreadable="skip")
    assert all(map(torch.equal, training(skipping), training(open_folder(tmp_path / "clean"))))
    [skipped] = skipping.data.findings.left_out()
    assert (skipped.count, "red/short.png" in skipped.examples[1]) == (2, True)


def test_paths_and_links_stay_under_the_data_roots(tmp_path):
    roots = [str(tmp_path / "root")]
    write_classes(tmp_path / "root/set", 4)
    write_classes(tmp_path / "root-beside", 4)
    assert len(open_folder("set", roots).data.classes) == 3
    for path in (tmp_path / "root-beside", "../root-beside"):
        with pytest.raises(SetupError, match="outside the data roots"):
            open_folder(path, roots)
    (tmp_path / "root/set/red/link.png").symlink_to(tmp_path / "root-beside/red/0.png")
    with pytest.raises(SetupError, match=r"link\.png lies outside"):
        open_folder("set", roots)
