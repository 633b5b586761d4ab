"""Decodes an image file to the upright 8-bit RGB picture that a viewer would show."""

import contextlib
import functools
import re

import numpy as np
from PIL import Image

from s1_engine.core.errors import InvalidRequest, OverLimit
from s1_engine.core.messages import Size
from s1_engine.inputs.formats import by_pillow, jpeg, png
from s1_engine.inputs.formats.stored import SizeCheck, Stored, damaged

MAX_ASPECT_RATIO = 200
# By name: how its files begin, and its reader.
_FORMATS = {
    "PNG": (re.compile(rb"\x89PNG\r\n\x1a\n"), png.read),
    "JPEG": (re.compile(rb"\xff\xd8\xff"), jpeg.read),
    "WEBP": (re.compile(rb"RIFF.{4}WEBP", re.DOTALL), by_pillow.webp),
    "BMP": (re.compile(rb"BM.{13}\0\0\0", re.DOTALL), by_pillow.bmp),
    "GIF": (re.compile(rb"GIF8[79]a"), by_pillow.gif),
    "TIFF": (re.compile(rb"(II|MM)(\0[*+]|[*+]\0)"), by_pillow.tiff),
}
_OTHER_FORMATS = {
    "AVIF": rb".{4}ftyp(avi[fs]|m[is]f1.{4,16}avif)",
    "HEIC": rb".{4}ftyp(he[iv][cxms]|m[is]f1)",
    "a video": rb".{4}ftyp|\x1aE\xdf\xa3",
    "JPEG XL": rb"\xff\n|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xffO\xffQ|\0\0\0\x0cjP  ",
    "PDF": rb"%PDF-",
    "PostScript": rb"%!PS",
    "HTML": rb"(?i)\s*<(!doctype html|html)",
    "SVG": rb"(\xef\xbb\xbf)?\s*(<[?!].*)?<svg",
    "ICO": rb"\0\0\x01\0",
    "PSD": rb"8BPS",
    "Netpbm": rb"P[1-7]\s",
    "an archive": rb"PK\x03\x04|\x1f\x8b",
}
_BASE64 = re.compile(rb"data:image/|iVBORw0KGg|/9j/|UklGR|R0lGOD")
_PATH = re.compile(rb"[^\0\n]{1,4096}\.(png|jpe?g|webp|bmp|gif|tiff?)\s*", re.IGNORECASE)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class _HeaderPassed(Exception):
    pass


def decode(data: bytes, max_pixels: int, rgb_size: Size | None = None) -> np.ndarray:
    """The picture as uint8 [height, width, 3], with any transparency flattened on white.

    With an `rgb_size`, `data` is those pixels already. The result may be read-only.
    """
    if rgb_size:
        return _bare_pixels(data, rgb_size, max_pixels)
    check_size = functools.partial(_check_size, max_pixels=max_pixels)
    pixels, orientation = _read(data, max_pixels, check_size)
    rgb = _on_white(pixels) if isinstance(pixels, np.ndarray) else np.asarray(_to_rgb(pixels))
    if orientation in _TURNS:
        return np.asarray(Image.fromarray(rgb).transpose(_TURNS[orientation]))
    return rgb


def check_header(data: bytes, max_pixels: int, rgb_size: Size | None = None) -> None:
    """Raises what `decode` would before it came to the pixels."""

    def check_and_stop(width: int, height: int) -> None:
        _check_size(width, height, max_pixels)
        raise _HeaderPassed

    if rgb_size:
        _bare_pixels(data, rgb_size, max_pixels)
    else:
        with contextlib.suppress(_HeaderPassed):
            _read(data, max_pixels, check_and_stop)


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


def _read(data: bytes, max_pixels: int, check_size: SizeCheck) -> Stored:
    for name, (signature, read) in _FORMATS.items():
        if signature.match(data):
            try:
                return read(data, check_size)
            except (InvalidRequest, MemoryError, _HeaderPassed):
                raise
            except Image.DecompressionBombError as error:  # Some readers look before we can.
                amount = f"has {re.findall(r'[0-9]+', str(error))[0]} pixels"
                raise OverLimit("image", amount, "max_sent_pixels", max_pixels) from None
            except Exception:  # Codecs report damage with many types, and may quote the file.
                cause = f"is damaged or cut short, or a rare kind of {name} that is not supported"
                raise InvalidRequest("image", cause) from None
    raise InvalidRequest("image", _what_it_is(data))


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if min(width, height) < 1:
        raise damaged(f"its size is {width}x{height}")
    if width * height > max_pixels:
        amount = f"is {width}x{height} pixels, {width * height} in all"
        raise OverLimit("image", amount, "max_sent_pixels", max_pixels)
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InvalidRequest(
            "image", f"is {width}x{height}; the limit on aspect ratio is {MAX_ASPECT_RATIO}"
        )


def _on_white(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[2] == 3:
        return pixels
    colours = Image.fromarray(pixels)
    if pixels.view("<u4").min() >> 24 < 255:
        return np.asarray(_to_rgb(colours))
    return np.frombuffer(colours.tobytes("raw", "RGB"), np.uint8).reshape(*pixels.shape[:2], 3)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        colours = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(colours, mask=colours)
    return image if image.mode == "RGB" else image.convert("RGB")


def _what_it_is(data: bytes) -> str:
    if _BASE64.match(data):
        return "holds base64 text; send the file's own bytes"
    if _PATH.fullmatch(data[:8192]):
        return "holds a file name; send the file's own bytes"
    cause = f"is damaged, or in none of the formats {', '.join(_FORMATS)}"
    for name, signature in _OTHER_FORMATS.items():
        if re.match(signature, data[:1024], re.DOTALL):
            return f"{cause}; it looks like {name}"
    return cause
