"""Images of more than 8 bits a channel keep their brightness, or are refused by name."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from gsbp_ray.errors import SetupError
from gsbp_ray.workloads.data.decoding import open_upright_rgb

GREY = np.arange(256).reshape(8, 32)
RGB = np.dstack([GREY, 255 - GREY, GREY // 2])
tiff, png = imagecodecs.tiff_encode, imagecodecs.png_encode


def with_more(values, more):
    return np.dstack([values, np.full(GREY.shape, more, "u2")])


# From grey and RGB values and their white, to a file; and what that shows.
FILES = {
    "grey png": (lambda g, c, w: png(g), GREY),
    "grey and alpha png": (lambda g, c, w: png(with_more(g, 65_535)), GREY),
    "rgb png": (lambda g, c, w: png(c), RGB),
    "rgba png": (lambda g, c, w: png(with_more(c, w)), RGB),
    "grey tiff": (lambda g, c, w: tiff(g, compression="lzw"), GREY),
    "white is zero": (lambda g, c, w: tiff(w - g, photometric="miniswhite"), GREY),
    "rgb tiff": (lambda g, c, w: tiff(c, photometric="rgb"), RGB),
    "planar": (
        lambda g, c, w: tiff(
            c.transpose(2, 0, 1).copy(), photometric="rgb", planarconfig="separate"
        ),
        RGB,
    ),
    "rgbx": (lambda g, c, w: tiff(with_more(c, 0), photometric="rgb", extrasample=0), RGB),
}


@pytest.mark.parametrize("bits", [12, 14, 16])
@pytest.mark.parametrize("kind", FILES)
def test_whole_numbers(tmp_path, kind, bits):
    encode, shown = FILES[kind]
    values = ((each << bits - 8).astype("u2") for each in (GREY, RGB))
    (tmp_path / "image").write_bytes(encode(*values, 2**bits - 1))
    assert (np.asarray(open_upright_rgb(str(tmp_path / "image"))) == np.atleast_3d(shown)).all()


@pytest.mark.parametrize(
    "values", [GREY.astype("i4"), (GREY / 255).astype("f4"), GREY.astype("f4")]
)
def test_32_bits(tmp_path, values):
    Image.fromarray(values).save(tmp_path / "image.tif")
    assert (np.asarray(open_upright_rgb(str(tmp_path / "image.tif"))) == GREY[..., None]).all()


def test_a_turned_tiff_is_upright(tmp_path):
    Image.fromarray(np.rot90(GREY << 8).astype("u2")).save(tmp_path / "a.tif", tiffinfo={0x112: 6})
    assert (np.asarray(open_upright_rgb(str(tmp_path / "a.tif"))) == GREY[..., None]).all()


def test_a_ppm_is_right_or_refused(tmp_path):
    def read(most, values):
        (tmp_path / "a.ppm").write_bytes(b"P6 32 8 %d " % most + values.astype(">u2").tobytes())
        return np.asarray(open_upright_rgb(str(tmp_path / "a.ppm")))

    assert (read(65_535, RGB * 257) == RGB).all()
    assert np.abs(read(4095, RGB << 4) - RGB).max() <= 1
    with pytest.raises(SetupError, match="16-bit colour PPM whose values use fewer bits"):
        read(65_535, RGB << 4)


@pytest.mark.parametrize("encode", [png, tiff])
def test_one_that_is_cut_short_is_unreadable(tmp_path, encode):
    noise = np.random.default_rng(0).integers(2**16, size=(64, 64, 3), dtype="u2")
    (tmp_path / "image").write_bytes(encode(noise)[:5000])
    with pytest.raises(SetupError, match="cannot read the image"):
        open_upright_rgb(str(tmp_path / "image"))
