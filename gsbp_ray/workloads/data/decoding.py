"""Decodes image files of any common kind to upright RGB."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, NamedTuple

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageOps

from gsbp_ray.errors import SetupError

HEIF_EXTENSIONS = ".heic", ".heif"
_READS_HEIF = find_spec("pillow_heif") is not None
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".pjpeg", ".mpo", ".png", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".tif", ".tiff", ".webp", ".avif"),
    *HEIF_EXTENSIONS * _READS_HEIF,
)
# Behind what is transparent. On black or on white, a drawing in that colour would vanish.
BACKGROUND = 128, 128, 128, 255
# What white is in 8, 12, 14 and 16 bits. Files do not say which their camera had.
_WHITE_LEVELS = 255, 4095, 16_383, 65_535
# Floats that were meant to end at 1 overshoot it after resampling or calibration.
_HIGHEST_UNIT_FLOAT = 2
SCALING = "scaling to 8 bits"  # a key in a decoded image's `info`
_MISSING = "/(missing) "
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)  # of TIFF's photometric interpretations

File = str | IO[bytes]


class Scaling(NamedTuple):
    guessed_white: float | None
    loses_values: bool  # those under 0, and NaN


class UnreadableImageError(SetupError):
    pass


def missing_image(folder: Path, name: str) -> str:
    """Stands for an image that annotations name in vain. Reading it says so."""
    return f"{folder}{_MISSING}{name}"


def with_advice(error: BaseException) -> str:
    """For the user of a job, who can choose."""
    advice = "; `data.unreadable: skip` leaves out all such files, and counts them"
    return f"{error}{advice * isinstance(error, UnreadableImageError)}"


@cache
def _formats() -> list[str]:
    if _READS_HEIF:
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    # Pillow would also take PostScript, and run an interpreter on it.
    safe = "JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "HEIF"
    return [name for name in safe if name in Image.OPEN]


@contextmanager
def opened(file: File, name: str | None = None) -> Iterator[Image.Image]:
    try:
        with Image.open(file, formats=_formats()) as image:
            yield image
    except UnreadableImageError:
        raise
    except (OSError, EOFError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        folder, is_missing, wanted = str(file).partition(_MISSING)
        if is_missing:
            raise UnreadableImageError(
                f"cannot read the image {wanted}: the annotations name it, but it is missing "
                f"from {folder}"
            ) from error
        cause = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UnreadableImageError(f"cannot read the image {name or file}: {cause}") from error


def open_upright_rgb(
    file: File, name: str | None = None, white_level: float | None = None
) -> Image.Image:
    return upright(open_stored_rgb(file, name, white_level))


def open_stored_rgb(
    file: File, name: str | None = None, white_level: float | None = None
) -> Image.Image:
    """The pixels as they lie in the file, with the EXIF tag that `upright` goes by."""
    with opened(file, name) as image:
        if (deep := _deep_values(image)) is None:
            _refuse_deep_ppm(image, white_level)
            rgb = as_rgb(image, white_level)
        else:
            rgb = as_rgb(_with_depth_scaled(deep, image, white_level))
        rgb.getexif()[ExifTags.Base.Orientation] = orientation_of(image)
        # Pillow turns a TIFF by itself, and its size is the upright one.
        return upright(rgb) if deep is not None and image.format == "TIFF" else rgb


def upright(image: Image.Image) -> Image.Image:
    return image if orientation_of(image) == 1 else ImageOps.exif_transpose(image)


def orientation_of(image: Image.Image) -> int:
    tag = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(tag) if tag in range(1, 9) else 1


def as_rgb(image: Image.Image, white_level: float | None = None) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip the values at 255
        image = _scaled(np.asarray(image), white_level)
    if not image.has_transparency_data:
        return image.convert("RGB")
    background = Image.new("RGBA", image.size, BACKGROUND)
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


def _scaled(values: np.ndarray, white_level: float | None) -> Image.Image:
    is_float, loses_values = values.dtype.kind == "f", not (values >= 0).all()
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    peak = float(values.max())
    guess = next((level for level in _WHITE_LEVELS if peak <= level), peak)
    white = white_level or (1 if is_float and peak <= _HIGHEST_UNIT_FLOAT else guess)
    # Whole numbers keep their highest bits.
    pixels = values * (255 / white) + 0.5 if is_float else values * (256 / (white + 1))
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    image.info[SCALING] = Scaling(None if white_level else white, loses_values)
    return image


def _deep_values(image: Any) -> np.ndarray | None:
    """By row, column and channel. None for 8 bits: of more, Pillow drops or garbles a part."""
    if image.format == "PNG" and ";16" in image.tile[0].args and image.mode != "I;16":
        decode: Any = imagecodecs.png_decode
    elif image.format == "TIFF" and max(image.tag_v2.get(ExifTags.Base.BitsPerSample, [1])) > 8:
        decode = imagecodecs.tiff_decode
    else:
        return None
    image.fp.seek(0)
    try:
        values = np.atleast_3d(decode(image.fp.read()))
    except (RuntimeError, IndexError) as error:
        raise ValueError(error) from error
    is_planar = image.format == "TIFF" and image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2
    return np.moveaxis(values, 0, 2) if is_planar and len(image.getbands()) > 1 else values


def _with_depth_scaled(values: np.ndarray, like: Any, white_level: float | None) -> Image.Image:
    tags = like.tag_v2 if like.format == "TIFF" else {}
    meaning = tags.get(ExifTags.Base.PhotometricInterpretation, _BLACK_IS_ZERO)
    if meaning not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
        raise ValueError(f"it is a {like.mode} TIFF of more than 8 bits; save it as RGB or grey")
    colours = 3 if values.shape[2] >= 3 else 1
    image = _scaled(values[..., :3] if colours == 3 else values[..., 0], white_level)
    if meaning == _WHITE_IS_ZERO:
        image = ImageChops.invert(image)
    if like.has_transparency_data and values.shape[2] > colours:
        image.putalpha(_scaled(values[..., colours], None))
    return image


def _refuse_deep_ppm(image: Any, white_level: float | None) -> None:
    """Pillow scales colours by the header's maximum, which cameras seldom fill in."""
    is_deep = image.format == "PPM" and image.mode == "RGB" and image.tile[0].args[-1] == 65_535
    if is_deep and white_level != 65_535 and (white_level or np.asarray(image).max() <= 64):
        raise ValueError(
            "it is a 16-bit colour PPM whose values use fewer bits, and would be nearly black; "
            "save it as PNG or TIFF"
        )
