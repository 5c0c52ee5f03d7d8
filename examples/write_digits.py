"""Writes scikit-learn's handwritten digits as FOLDER/CLASS/*.png, to stand in for your images."""

import sys
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits

folder, digits = Path(sys.argv[1]), load_digits()
for index, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
    (folder / str(digit)).mkdir(parents=True, exist_ok=True)
    image = Image.fromarray((pixels * 255 / 16).astype("uint8")).resize((16, 16))
    image.save(folder / str(digit) / f"{index:04}.png")
