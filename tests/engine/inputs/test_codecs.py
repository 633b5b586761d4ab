"""The faster decoders give Pillow's pixels, or leave the file to it."""

import io
import random
import zlib

import numpy as np
import pytest
from PIL import Image

from s1_engine.core.errors import InvalidRequest
from s1_engine.inputs import codecs, images
from s1_server import cases
from support.image_files import chunk, png_header, png_of_chunks
from support.samples import encode, noise

SCREEN = Image.open(cases.FOLDER / "delivery-640x480.png")


def pillows(data):
    return np.asarray(Image.open(io.BytesIO(data)))


def filtered_rows(width, height, channels):
    """Random bytes under random filters, compressed."""
    draw = np.random.default_rng(width)
    rows = draw.integers(256, size=(height, 1 + width * channels), dtype=np.uint8)
    rows[:, 0] %= 5
    return zlib.compress(rows.tobytes(), 1)


def png_of(packed, size, colour_type, after=b""):
    parts = (chunk(b"IDAT", packed[i : i + 100]) for i in range(0, len(packed), 100))
    return png_of_chunks([png_header(*size, 8, colour_type), *parts, after, chunk(b"IEND")])


@pytest.mark.parametrize(("channels", "colour_type"), [(3, 2), (4, 6)])
@pytest.mark.parametrize(
    "size", [(1, 1), (7, 2), (333, 700), (1000, 88), (1000, 89), (1000, 175), (90_000, 3)], ids=str
)
def test_png_with_every_filter_across_strips(size, channels, colour_type):
    packed = filtered_rows(*size, channels)
    expected = pillows(png_of(packed, size, colour_type))
    assert np.array_equal(codecs.png(packed, *size, colour_type), expected)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
def test_jpeg(subsampling, progressive):
    for picture in (SCREEN, noise(71, 53), noise(1, 1)):
        data = encode(picture, "JPEG", subsampling=subsampling, progressive=progressive)
        assert np.array_equal(codecs.jpeg(data), pillows(data))


@pytest.mark.parametrize(("mode", "format"), [("RGB", "PNG"), ("RGBA", "PNG"), ("RGB", "JPEG")])
def test_ordinary_screenshots_take_the_faster_way(monkeypatch, mode, format):
    exif = Image.Exif()
    exif[0x0112] = 1
    data = encode(SCREEN.convert(mode), format, exif=exif, dpi=(144, 144))
    expected = pillows(data)[..., :3]
    monkeypatch.setattr("PIL.Image.frombytes", None)
    assert np.array_equal(images.decode(data, 1 << 20), expected)


def test_an_orientation_after_the_pixels_counts():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = png_of(filtered_rows(20, 10, 3), (20, 10), 2, after=chunk(b"eXIf", exif.tobytes()[6:]))
    assert np.array_equal(images.decode(data, 1 << 20), np.rot90(pillows(data), -1))


@pytest.mark.parametrize(("format", "has_exif"), [("PNG", False), ("PNG", True), ("JPEG", True)])
def test_a_damaged_file_fares_as_it_does_with_pillow_alone(monkeypatch, format, has_exif):
    draw, small, exif = random.Random(0), SCREEN.resize((64, 48)), Image.Exif()
    exif[0x0112] = 1
    whole = encode(small, format, exif=exif if has_exif else b"")
    files = [encode(small, format, exif=b"Exif\0\0garbage!!")]
    files += (whole[:end] for end in draw.sample(range(len(whole)), 100))
    for place in draw.choices(range(len(whole)), k=400):
        files.append(whole[:place] + draw.randbytes(1) + whole[place + 1 :])

    def outcome(data):
        try:
            return images.decode(data, 1 << 20).tobytes()
        except InvalidRequest as error:
            return str(error)

    ours = list(map(outcome, files))
    monkeypatch.setattr(codecs, format.lower(), lambda *_: None)
    assert [i for i, data in enumerate(files) if outcome(data) != ours[i]] == []
