"""Encodes a PIL image. This is imported only when given one, so Pillow stays optional."""

import contextlib
import io
import struct

import numpy as np
from PIL import ExifTags, Image

_PNG_MODES = ("1", "L", "LA", "I;16", "I;16B", "P", "RGB", "RGBA")


def as_png(image: Image.Image) -> bytes:
    if image.mode in ("I", "F"):
        raise ValueError(f"image has mode {image.mode}, whose white is not defined; convert it")
    image.load()  # This turns a TIFF upright, and finds EXIF data that follows a PNG's pixels.
    exif = Image.Exif()
    # Broken EXIF data is ignored, as it is by the server.
    with contextlib.suppress(SyntaxError, ValueError, TypeError, struct.error):
        if (orientation := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(2, 9):
            exif[ExifTags.Base.Orientation] = int(orientation)
    if image.mode in ("I;16L", "I;16N"):  # `convert` would clip these to white.
        image = Image.fromarray(np.asarray(image).astype(np.uint16))
    elif image.mode == "La":
        image = image.convert("LA")
    elif image.mode not in _PNG_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1, exif=exif or None, icc_profile=None)
    return file.getvalue()
