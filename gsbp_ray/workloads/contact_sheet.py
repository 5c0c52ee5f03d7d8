"""One picture of a few samples with their labels, as the model will get them."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from gsbp_ray.errors import SetupError
from gsbp_ray.workloads.data.boxes import Boxes
from gsbp_ray.workloads.data.findings import printable
from gsbp_ray.workloads.data.samples import Sample
from gsbp_ray.workloads.data.splits import DataSet

COLUMNS, TILE, CAPTION = 6, 240, 18
ROWS = {"train": 3, "validation": 1}
_LINE = 12
_COLOURS = "#00e676", "#ffea00", "#00e5ff", "#ff4081", "#ff9100", "#d500f9"


def write_contact_sheet(data: DataSet, path: Path) -> None:
    tiles = []
    for split, rows in ROWS.items():
        samples = getattr(data, split)
        places = np.linspace(0, len(samples) - 1, min(rows * COLUMNS, len(samples)))
        tiles += [_tile(samples[round(place)], split, data.classes) for place in places]
    height = TILE + CAPTION
    sheet = Image.new("RGB", (COLUMNS * TILE, -(-len(tiles) // COLUMNS) * height), "white")
    for number, tile in enumerate(tiles):
        sheet.paste(tile, (number % COLUMNS * TILE, number // COLUMNS * height))
    try:
        sheet.save(path)
    except ValueError as error:
        raise SetupError(f"cannot write {path}: {error}; try .png") from error


def _tile(sample: Sample, split: str, classes: list[str]) -> Image.Image:
    image, target = sample
    if not isinstance(image, Image.Image):
        raise SetupError("a contact sheet shows images, and this data has none")
    shown = ImageOps.contain(image, (TILE - 4, TILE - 4))
    tile = Image.new("RGB", (TILE, TILE + CAPTION), "white")
    tile.paste(shown, (0, CAPTION))
    draw, scale = ImageDraw.Draw(tile), shown.width / image.width
    if not isinstance(target, Boxes):
        draw.text((2, 3), printable(f"{split}: {classes[target]}"), "black")
        return tile
    draw.text((2, 3), f"{split}: {len(target.labels)} boxes", "black")
    for corners, label in zip(
        (scale * target.corners).tolist(), target.labels.tolist(), strict=True
    ):
        (x1, y1, x2, y2), colour = corners, _COLOURS[label % len(_COLOURS)]
        draw.rectangle((x1, y1 + CAPTION, x2, y2 + CAPTION), outline=colour, width=2)
        name = printable(classes[label - 1])
        # Above its box, so that it hides no small object.
        place = min(x1, TILE - draw.textlength(name) - 2), CAPTION + max(y1 - _LINE, 0)
        draw.text(place, name, colour, stroke_width=1, stroke_fill="black")
    return tile
