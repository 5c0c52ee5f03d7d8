import numpy as np
from PIL import Image

COLOURS = {"blue": (30, 40, 220), "green": (30, 200, 40), "red": (220, 30, 40)}


def write_classes(folder, per_class, names=COLOURS, size=16, seed=None):
    """Noisy squares, each class of one colour."""
    generator = np.random.default_rng(seed or per_class)
    for name in names:
        (folder / name).mkdir(parents=True)
        for index in range(per_class):
            pixels = np.clip(generator.normal(COLOURS[name], 30, (size, size, 3)), 0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index}.png")


def colour_data(folder):
    """The data section of a spec, for a small set that any model learns at once."""
    write_classes(folder / "train", 32)
    write_classes(folder / "val", 1, names=["red", "blue"])
    return {"name": "image_folder", "path": str(folder)}
