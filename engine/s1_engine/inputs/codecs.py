"""Faster ways to Pillow's pixels, for the files that screenshots usually are.

Each gives None for a file that it does not vouch for, a damaged one too, and leaves it to Pillow.
"""

import struct

import deflate
import numpy as np
import pyspng
import simplejpeg

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_HEADER = struct.Struct(">IIBBBBB")
_CHANNELS = {2: 3, 6: 4}  # By colour type: RGB and RGBA.
_STRIP_BYTES = 1 << 18  # pyspng holds the interpreter's lock, for about 0.15 ms on this much.


def png(packed: bytes, width: int, height: int, colour_type: int) -> np.ndarray | None:
    """uint8 [height, width, 3 or 4], from the IDAT chunks of 8-bit RGB or RGBA, not interlaced.

    Most of a decoder's time goes to zlib, which libdeflate outruns many times over. So libdeflate
    inflates, and libspng is left only the rows' filters to undo.
    """
    row_bytes = 1 + width * _CHANNELS[colour_type]  # The first names the row's filter.
    try:
        inflated = deflate.zlib_decompress(packed, height * row_bytes)
        rows = np.frombuffer(inflated, np.uint8).reshape(height, row_bytes)
        return _unfilter(rows, width, colour_type)
    except (deflate.DeflateError, RuntimeError, ValueError):
        return None


def jpeg(data: bytes) -> np.ndarray | None:
    """uint8 [height, width, 3], for a file of three components."""
    try:
        return simplejpeg.decode_jpeg(data, fastdct=False, fastupsample=False, strict=True)
    except ValueError:
        return None


def _unfilter(rows: np.ndarray, width: int, colour_type: int) -> np.ndarray:
    """A strip at a time, each as an uncompressed PNG that begins with the row before it."""
    pixels = np.empty((len(rows), width, _CHANNELS[colour_type]), np.uint8)
    stride = max(1, _STRIP_BYTES // rows.shape[1])
    for start in range(0, max(1, len(rows) - 1), stride):
        strip = rows[start : start + stride + 1]
        if start:
            strip[0, 0], strip[0, 1:] = 0, pixels[start].ravel()
        header = _chunk(b"IHDR", PNG_HEADER.pack(width, len(strip), 8, colour_type, 0, 0, 0))
        stored = _chunk(b"IDAT", deflate.zlib_compress(strip.data, 0))
        file = b"".join([PNG_SIGNATURE, *header, *stored, *_chunk(b"IEND", b"")])
        pixels[start : start + len(strip)] = pyspng.load(file)
    return pixels


def _chunk(kind: bytes, body: bytes | bytearray) -> list[bytes | bytearray]:
    return [len(body).to_bytes(4), kind, body, deflate.crc32(body, deflate.crc32(kind)).to_bytes(4)]
