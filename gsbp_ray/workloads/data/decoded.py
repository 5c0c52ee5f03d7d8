"""Small sets are decoded once on each node, into a file that its workers map."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from gsbp_ray.workloads.data.node_cache import made_once
from gsbp_ray.workloads.data.samples import Samples
from gsbp_ray.workloads.data.threads import map_on_all_cores

LARGEST_BYTES = 2 * 2**30


@dataclass(frozen=True)
class Decoded:
    pixels: np.ndarray  # uint8, (samples, height, width, 3)
    labels: np.ndarray


def decode_once(
    samples: Samples, view: Callable[[Image.Image], Image.Image], size: int, view_name: str
) -> Decoded | None:
    """`view` makes squares of `size`. None where the set is too large, or must not be kept."""
    shape = len(samples), size, size, 3
    fingerprint = samples.fingerprint() if np.prod(shape) <= LARGEST_BYTES else None
    if fingerprint is None:
        return None

    def decode(index: int) -> tuple[bytes, int]:
        image, label = samples[index]
        return view(image).tobytes(), label

    def fill(folder: Path) -> None:
        labels = []
        # Written and not mapped: a full disk is then an error, and not a SIGBUS.
        with (folder / "pixels").open("wb") as file:
            for pixels, label in map_on_all_cores(decode, len(samples)):
                file.write(pixels)
                labels.append(label)
        np.save(folder / "labels.npy", np.array(labels, np.int64))

    folder = made_once(f"{fingerprint}-{view_name}", fill)
    pixels = np.memmap(folder / "pixels", np.uint8, "r", shape=shape)
    return Decoded(np.asarray(pixels), np.load(folder / "labels.npy"))
