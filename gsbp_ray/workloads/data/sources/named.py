"""Well-known sets: scikit-learn's digits, and those that torchvision can download."""

import gzip
import socket
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from torchvision import datasets

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.data_roots import DataRoots, require_allowed
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data import folders
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.node_cache import alone, cache_folder
from gsbp_ray.workloads.data.samples import LabelledArrays, Source

# Each set's class, and the folder that it looks for.
_SETS = {
    "mnist": (datasets.MNIST, "MNIST/raw"),
    "fashion_mnist": (datasets.FashionMNIST, "FashionMNIST/raw"),
    "cifar10": (datasets.CIFAR10, datasets.CIFAR10.base_folder),
    "cifar100": (datasets.CIFAR100, datasets.CIFAR100.base_folder),
}
_IDX_FILES = [
    (f"{split}-images-idx3-ubyte", f"{split}-labels-idx1-ubyte") for split in ("train", "t10k")
]


def open_digits(spec: DataSpec, roots: DataRoots, findings: Findings) -> Source:
    """The 1,797 handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI)."""
    # Its file, since importing scikit-learn takes nearly as long as importing torch.
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = np.loadtxt(str(file), delimiter=",", dtype="int64")
    pixels = (rows[:, :-1].reshape(-1, 8, 8) * (255 / 16)).round().astype("uint8")
    return Source(LabelledArrays(pixels, rows[:, -1]), None, list("0123456789"))


def open_named(spec: DataSpec, roots: DataRoots, findings: Findings) -> Source:
    if spec.path is None:
        return _download(spec.name)
    kind, inner = _SETS[spec.name]
    folder = folders.data_folder(spec, roots)
    root = folder.parent if folder.name == inner else folder
    files = root / inner if (root / inner).is_dir() else folder
    folders.visible(
        require_allowed(files, roots), roots
    )  # refuses links that lead out of the roots
    if issubclass(kind, datasets.MNIST):
        train, test = (LabelledArrays(*(_read_idx(files, n) for n in pair)) for pair in _IDX_FILES)
        return Source(train, test, kind.classes)
    try:
        # These files are pickles, which torchvision opens only if their checksums are the known.
        return _from_torchvision(spec.name, root, download=False)
    except RuntimeError as error:
        raise folders.wrong_layout(folder, f"{inner}, unchanged since its download") from error


def _download(name: str) -> Source:
    with alone(f"download-{name}"):
        try:
            return _from_torchvision(name, cache_folder() / "downloads", download=True)
        except (RuntimeError, OSError) as error:
            raise SetupError(
                f"data.name: {socket.gethostname()} cannot download {name}; put a copy on every "
                f"node, and set data.path ({' '.join(str(error).split())})"
            ) from error


def _from_torchvision(name: str, root: Path, download: bool) -> Source:
    train, test = (_SETS[name][0](root, train, download=download) for train in (True, False))
    splits = [LabelledArrays(split.data, split.targets) for split in (train, test)]
    return Source(splits[0], splits[1], train.classes)


def _read_idx(folder: Path, name: str) -> np.ndarray:
    """torchvision reads these files only unpacked, and in a folder of its own naming."""
    packed = not (folder / name).exists()
    if packed and not (folder / f"{name}.gz").exists():
        raise folders.wrong_layout(folder, f"{name} or {name}.gz")
    try:
        content = (folder / f"{name}{'.gz' * packed}").read_bytes()
        content = gzip.decompress(content) if packed else content
        shape = np.frombuffer(content, ">u4", content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError) as error:
        raise SetupError(f"data.path: {folder / name} is not an IDX file: {error}") from error
