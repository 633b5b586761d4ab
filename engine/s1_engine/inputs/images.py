"""Decodes an image file to the upright 8-bit RGB picture that a viewer would show."""

import io
import re
from collections.abc import Callable

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from s1_engine.errors import InvalidRequest
from s1_engine.inputs import codecs
from s1_engine.messages import Size

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF")
_FASTER_CODECS: dict[tuple[str | None, str], Callable[[bytes], np.ndarray | None]] = {
    ("PNG", "RGB"): codecs.png,
    ("PNG", "RGBA"): codecs.png,
    ("JPEG", "RGB"): codecs.jpeg,
}
MAX_ASPECT_RATIO = 200
_BASE64 = re.compile(rb"data:image/|iVBORw0KGg|/9j/|UklGR|R0lGOD")
_PATH = re.compile(rb"[^\0\n]{1,4096}\.(png|jpe?g|webp|bmp|gif|tiff?)\s*", re.IGNORECASE)


def decode(data: bytes, max_pixels: int, rgb_size: Size | None = None) -> np.ndarray:
    """The picture as uint8 [height, width, 3], with any transparency flattened on white.

    With an `rgb_size`, `data` is those pixels already. The result may be read-only.
    """
    if rgb_size:
        return _bare_pixels(data, rgb_size, max_pixels)
    if size := codecs.bare_png_size(data):  # Pillow's look at a header costs 0.2 ms when cold.
        _check_size(*size, max_pixels)
        if (pixels := codecs.png(data)) is not None:
            return _on_white(pixels)
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            _check_header(image, max_pixels)
            if (pixels := _by_faster_codec(image, data)) is not None:
                return _on_white(pixels)
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return np.asarray(_to_rgb(image))
    except InvalidRequest:
        raise
    except UnidentifiedImageError:
        raise InvalidRequest("image", _what_it_is(data)) from None
    except Image.DecompressionBombError:
        raise InvalidRequest("image", f"has far more than {max_pixels} pixels, the limit") from None
    except Exception as error:  # Pillow's decoders report damage with many exception types.
        raise InvalidRequest("image", f"is damaged or cut short ({error})") from error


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


def _by_faster_codec(image: Image.Image, data: bytes) -> np.ndarray | None:
    codec = _FASTER_CODECS.get((image.format, image.mode))
    if not codec or "transparency" in image.info:
        return None
    header = image
    if image.format == "PNG":  # Asked for its EXIF data, it would decode its pixels.
        header = Image.Image()
        header.info = image.info
    if header.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        return None
    return codec(data)


def _on_white(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[2] == 3:
        return pixels
    colours = Image.fromarray(pixels)
    if pixels.view("<u4").min() >> 24 < 255:
        return np.asarray(_to_rgb(colours))
    return np.frombuffer(colours.tobytes("raw", "RGB"), np.uint8).reshape(*pixels.shape[:2], 3)


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise InvalidRequest("image", f"is {width}x{height} pixels; the limit is {max_pixels}")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InvalidRequest(
            "image", f"is {width}x{height}; the limit on aspect ratio is {MAX_ASPECT_RATIO}"
        )


def _check_header(image: Image.Image, max_pixels: int) -> None:
    _check_size(*image.size, max_pixels)
    # A camera's JPEG may carry previews as further frames. The first is the picture.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        raise InvalidRequest("image", "has several frames; send one")
    if image.mode in ("I", "F"):
        raise InvalidRequest("image", "has signed or 32-bit samples, whose white is not defined")


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # `convert` would clip these to white.
        samples = np.asarray(image)
        grey = (samples >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[samples == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        colours = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(colours, mask=colours)
    return image if image.mode == "RGB" else image.convert("RGB")


def _what_it_is(data: bytes) -> str:
    if _BASE64.match(data):
        return "holds base64 text; send the file's own bytes"
    if _PATH.fullmatch(data):
        return "holds a file name; send the file's own bytes"
    return f"is damaged, or in none of the formats {', '.join(_FORMATS)}"
