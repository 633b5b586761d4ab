"""Decodes a request's image to upright 8-bit RGB, or refuses it and names the cause."""

import contextlib
import ctypes
import logging
import re
import sys
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile

from s1_engine.core import messages
from s1_engine.core.errors import InvalidRequest, OverLimit
from s1_engine.core.messages import Size
from s1_engine.inputs import pillow, png

MAX_ASPECT_RATIO = 200
FILE_SUFFIX = r"\.(png|jpe?g|webp|bmp|gif|tiff?|avif|hei[cf]|hif)"
_UNSUPPORTED = {
    "JPEG XL": rb"\xff\n|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xffO\xffQ|\0\0\0\x0cjP  ",
    "PDF": rb"%PDF-",
    "HTML": rb"(?i)\s*<(!doctype html|html)",
    "SVG": rb"(\xef\xbb\xbf)?\s*(<[?!].*)?<svg",
    "ICO": rb"\0\0\x01\0",
}
_BASE64 = re.compile(rb"data:image/|iVBORw0KGg|/9j/|UklGR|R0lGOD")
_PATH = re.compile(rb"[^\0\n]{1,4096}%b\s*" % FILE_SUFFIX.encode(), re.IGNORECASE)

# `np.asarray` gives uint8 [height, width, 3], which may be read-only.
Decoded = np.ndarray | png.Scanlines


def decode(
    data: bytes, max_pixels: int, rgb_size: Size | None = None, scratch: np.ndarray | None = None
) -> Decoded:
    """Flattens transparency on white. A plain PNG that is upright is left for a GPU to unfilter.

    With an `rgb_size`, `data` holds those pixels and is no file. The result may lie in `scratch`.
    """
    if rgb_size:
        return _bare_pixels(data, rgb_size, max_pixels)
    file_type = _identify(data)
    with _refusing_damage(file_type, max_pixels):
        if file_type == "PNG":
            _check_size(*png.read_size(data), max_pixels)
            if plain := png.inflate_if_plain(data, scratch):
                return pillow.upright(*plain)
        return pillow.read_pixels(_open(data, file_type, max_pixels), data)


def accepted_pixels(sent: messages.Image) -> np.ndarray:
    """Gives a client the pixels that a server saw in an image that it has accepted."""
    return np.asarray(decode(sent.data, sys.maxsize, sent.rgb_size))


def check_header(data: bytes, max_pixels: int, rgb_size: Size | None = None) -> None:
    """Refuses an image whose type or size `decode` would refuse, without decoding it."""
    if rgb_size:
        _bare_pixels(data, rgb_size, max_pixels)
        return
    file_type = _identify(data)
    with _refusing_damage(file_type, max_pixels):
        if file_type == "PNG":
            _check_size(*png.read_size(data), max_pixels)
        else:
            _open(data, file_type, max_pixels)


def type_of(start: bytes) -> str | None:
    """Returns a name such as "PNG", if the bytes begin as an image that is read here."""
    matches = (name for name, (sign, _) in pillow.READERS.items() if re.match(sign, start, re.S))
    return next(matches, None)


def looks_like_image(start: bytes) -> bool:
    return bool(type_of(start))


def silence_libraries() -> None:
    """Stops Pillow and libtiff from logging in this process, since they may quote a user's file."""
    warnings.filterwarnings("ignore", module=r"PIL\.")
    logging.getLogger("PIL").setLevel(logging.CRITICAL + 1)
    # libtiff's symbols are found through the module that links it, unless it is linked statically.
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler(None)


def _bare_pixels(data: bytes, size: Size, max_pixels: int) -> np.ndarray:
    width, height = size
    if min(size) < 1:
        raise InvalidRequest("rgb_size", f"is {width}x{height}; each side must be at least 1")
    _check_size(width, height, max_pixels)
    if len(data) != (expected := width * height * 3):
        raise InvalidRequest(
            "image, rgb_size", f"{width}x{height} RGB pixels are {expected} bytes, not {len(data)}"
        )
    return np.frombuffer(data, np.uint8).reshape(height, width, 3)


def _identify(data: bytes) -> str:
    if file_type := type_of(data):
        return file_type
    if _BASE64.match(data):
        raise InvalidRequest("image", "holds base64 text; send the file's own bytes")
    if _PATH.fullmatch(data[:8192]):
        raise InvalidRequest("image", "holds a file name; send the file's own bytes")
    cause = f"is damaged, or in none of the formats {', '.join(pillow.READERS)}"
    for name, signature in _UNSUPPORTED.items():
        if re.match(signature, data[:1024], re.DOTALL):
            raise InvalidRequest("image", f"{cause}; it looks like {name}")
    raise InvalidRequest("image", cause)


@contextlib.contextmanager
def _refusing_damage(file_type: str, max_pixels: int) -> Iterator[None]:
    try:
        yield
    except (InvalidRequest, MemoryError):
        raise
    except Image.DecompressionBombError:  # Some readers apply Pillow's own, higher limit first.
        raise OverLimit("image", "has too many pixels", "max_sent_pixels", max_pixels) from None
    except Exception:  # Decoders report damage with many types, and their text may quote the file.
        cause = f"is damaged or cut short, or a rare kind of {file_type} that is not supported"
        raise InvalidRequest("image", cause) from None


def _open(data: bytes, file_type: str, max_pixels: int) -> ImageFile:
    image = pillow.read_header(data, file_type)
    _check_size(*image.size, max_pixels)
    # A TIFF's tile, or a HEIF before its crop, is decoded whole and may dwarf the picture.
    tags = getattr(image, "tag_v2", {})
    tile_size = int(tags.get(Tag.TileWidth, 1)), int(tags.get(Tag.TileLength, 1))
    width, height = getattr(image, "coded_size", tile_size)
    if width * height > max(image.width * image.height, 1 << 24):
        _check_size(width, height, max_pixels)
    return image


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        amount = f"is {width}x{height} pixels, {width * height} in all"
        raise OverLimit("image", amount, "max_sent_pixels", max_pixels)
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InvalidRequest(
            "image", f"is {width}x{height}; the limit on aspect ratio is {MAX_ASPECT_RATIO}"
        )
