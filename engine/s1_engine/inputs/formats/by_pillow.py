"""WebP, BMP, GIF and TIFF. What Pillow would silently misread is put right or refused."""

import contextlib
import ctypes
import io
import logging
import time
import warnings

import numpy as np
from PIL import BmpImagePlugin, GifImagePlugin, Image, TiffImagePlugin, WebPImagePlugin
from PIL.ExifTags import Base as Tag

from s1_engine.core.errors import InvalidRequest
from s1_engine.inputs.formats import exif
from s1_engine.inputs.formats.stored import SizeCheck, Stored, several_frames, unsupported

_HEADER_SECONDS, _PIXEL_SECONDS = 1, 30  # Of CPU time. Ordinary files take a tenth at most.
_RUN_SECONDS = 2  # A BMP's runs are decoded in Python, which slows every other thread.
_MAX_READINGS = 16  # Of each byte, on average.
_MAX_THUMBNAILS = 15
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _YCBCR = 0, 1, 6


class _Rationed(io.BytesIO):
    """Pillow walks a file's parts in Python, and there may be millions, all over one another."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._bytes_left = _MAX_READINGS * len(data) + (1 << 20)
        self.allow(_HEADER_SECONDS)

    def allow(self, seconds: float) -> None:
        self._deadline = time.thread_time() + seconds

    def read(self, size: int | None = -1) -> bytes:
        self._bytes_left -= len(part := super().read(size))
        if self._bytes_left < 0 or time.thread_time() > self._deadline:
            raise InvalidRequest("image", "has too many parts to read in time; send a plain PNG")
        return part


def webp(data: bytes, check_size: SizeCheck) -> Stored:
    image = WebPImagePlugin.WebPImageFile(io.BytesIO(data))
    check_size(*image.size)
    if image.is_animated:
        raise several_frames()
    return Stored(
        image.copy(), exif.orientation(*(image.info.get(k, b"") for k in ("exif", "xmp")))
    )


def bmp(data: bytes, check_size: SizeCheck) -> Stored:
    image = BmpImagePlugin.BmpImageFile(file := _Rationed(data))
    check_size(*image.size)
    depth, [(codec, _, start, options)] = data[24 if data[14] == 12 else 28], image.tile
    file.allow(_RUN_SECONDS if codec == "bmp_rle" else _PIXEL_SECONDS)
    assert isinstance(options, tuple)
    if codec == "bmp_rle" and depth == 4:
        file.seek(start)
        return _coloured_as(image, _four_bit_runs(file, *image.size)[:: options[-1]])
    # Pillow drops a palette of greys, and then takes the depth from the number of them.
    if codec == "raw" and {"1": 1, "L": 8}.get(image.mode, depth) != depth:
        raw_mode = f"P;{depth}" if depth < 8 else "P"
        indices = Image.frombytes("P", image.size, data[start:], "raw", raw_mode, *options[1:])
        return _coloured_as(image, np.asarray(indices))
    # Screen grabbers declare alpha and leave it zero, so viewers take that for opaque.
    is_opaque = image.mode == "RGBA" and not image.getchannel("A").getbbox()
    return Stored(image.convert("RGB") if is_opaque else image.copy())


def _four_bit_runs(file: _Rationed, width: int, height: int) -> np.ndarray:
    """Indices [height, width]. Pillow 12.3 loses its place after an odd number spelled out."""
    indices, x, y = np.zeros((height, width), np.uint8), 0, 0
    while y < height:
        count, value = file.read(2)
        if count or value > 2:
            pairs = bytes([value]) * count if count else file.read((value + 3) // 4 * 2)
            run = [half for pair in pairs for half in divmod(pair, 16)][: count or value]
            indices[y, x : x + len(run)] = run[: max(0, width - x)]
            x += len(run)
        elif value == 2:
            right, up = file.read(2)
            x, y = x + right, y + up
        else:  # The end of a row, or of all.
            x, y = 0, height if value else y + 1
    return indices


def _coloured_as(image: Image.Image, indices: np.ndarray) -> Stored:
    picture = Image.fromarray(indices > 0 if image.mode == "1" else indices)
    if image.mode == "P" and image.palette:
        picture.putpalette(image.palette)
    return Stored(picture)


def gif(data: bytes, check_size: SizeCheck) -> Stored:
    image = GifImagePlugin.GifImageFile(file := _Rationed(data))
    check_size(*image.size)
    if image.is_animated:
        raise several_frames()
    file.allow(_PIXEL_SECONDS)
    [(_, frame, _, _)] = image.tile
    canvas = Image.new("RGBA", image.size)  # Browsers leave it transparent around the frame.
    canvas.paste(image.convert("RGBA").crop(frame), frame)
    return Stored(canvas)


def tiff(data: bytes, check_size: SizeCheck) -> Stored:
    """Pillow turns it upright."""
    image = TiffImagePlugin.TiffImageFile(file := _Rationed(data))
    image.seek(_only_page(image))
    check_size(*image.size)
    tags = image.tag_v2
    tile = tags.get(Tag.TileWidth, 1), tags.get(Tag.TileLength, 1)
    if tile[0] * tile[1] > max(image.width * image.height, 1 << 24):  # It is decoded whole.
        check_size(*tile)
    if image.mode in ("I", "F"):
        raise InvalidRequest("image", "has signed, float or 32-bit samples, with no defined white")
    depth, space = tags.get(Tag.BitsPerSample, (1,))[0], tags.get(Tag.PhotometricInterpretation)
    is_raw = image.info["compression"] == "raw"
    if tags.get(Tag.PlanarConfiguration) == 2:
        is_plain = depth == 8 and space not in (_WHITE_IS_ZERO, _YCBCR)
        is_plain |= (depth, space) == (1, _BLACK_IS_ZERO)
        if image.mode in ("LA", "La", "PA") or (is_raw and not is_plain):
            raise unsupported("a TIFF with such samples in separate planes")
    file.allow(_PIXEL_SECONDS)
    if is_raw and space == _YCBCR and image.mode != "L":
        return _raw_ycbcr(image)
    image.load()
    if image.mode.startswith("I;16"):  # `convert` would clip these to white.
        grey = (np.asarray(image) >> depth - 8).astype(np.uint8)
        return Stored(Image.fromarray(~grey if space == _WHITE_IS_ZERO else grey))
    return Stored(image.convert("LA") if image.mode == "La" else image.copy())


def _raw_ycbcr(image: TiffImagePlugin.TiffImageFile) -> Stored:
    """Pillow 12.3 would take it for RGB with a spare byte."""
    if image.tag_v2.get(Tag.YCbCrSubSampling) != (1, 1):
        raise unsupported("an uncompressed TIFF with subsampled colour")
    for index, tile in enumerate(image.tile):
        assert isinstance(tile.args, tuple)
        image.tile[index] = tile._replace(args=(image.mode, *tile.args[1:]))
    return Stored(Image.merge("YCbCr", image.split()))


def _only_page(image: TiffImagePlugin.TiffImageFile) -> int:
    """Thumbnails have directories too, and are no pages."""
    pages = []
    with contextlib.suppress(EOFError):
        for number in range(1 + _MAX_THUMBNAILS + 1):
            image.seek(number)
            pages += [] if image.tag_v2.get(Tag.NewSubfileType, 0) & 1 else [number]
        raise several_frames()
    if len(pages) > 1:
        raise several_frames()
    return pages[0] if pages else 0


def silence() -> None:
    """For the whole process. Pillow and libtiff write about each damaged file, and may quote it."""
    warnings.filterwarnings("ignore", module=r"PIL\.")
    logging.getLogger("PIL").setLevel(logging.CRITICAL + 1)
    # libtiff's symbols are found through the module that links it, unless it is linked statically.
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler(None)
