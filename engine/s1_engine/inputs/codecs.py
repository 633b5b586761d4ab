"""Faster ways to Pillow's pixels, for the files that screenshots usually are.

Each gives None for a file that it does not vouch for, a damaged one too, and leaves it to Pillow.
"""

import itertools
import struct
from collections.abc import Iterator

import deflate
import numpy as np
import pyspng
import simplejpeg

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER = struct.Struct(">IIBBBBB")
_CHANNELS = {2: 3, 6: 4}  # By colour type: RGB and RGBA.
_MAX_CHUNKS = 1 << 14  # At libpng's usual 8 KiB each, more than a request can hold.
_STRIP_BYTES = 1 << 18  # pyspng holds the interpreter's lock, for about 0.15 ms on this much.


def bare_png_size(data: bytes) -> tuple[int, int] | None:
    """Of a PNG that has nothing between its header and its pixels, so no other reading of them."""
    header = data[(start := len(_SIGNATURE) + 8) : start + _HEADER.size]
    opening = b"".join([_SIGNATURE, *_chunk(b"IHDR", header)])
    if not data.startswith(opening) or not data.startswith(b"IDAT", len(opening) + 4):
        return None
    width, height, *_ = _HEADER.unpack(header)
    return (width, height) if width and height else None


def png(data: bytes) -> np.ndarray | None:
    """uint8 [height, width, 3 or 4]. Ignores what stands between the header and the pixels.

    Most of a decoder's time goes to zlib, which libdeflate outruns many times over. So libdeflate
    inflates, and libspng is left only the rows' filters to undo.
    """
    chunks = list(itertools.islice(_chunks(data), _MAX_CHUNKS))
    kinds, parts = [kind for kind, _ in chunks], [body for kind, body in chunks if kind == b"IDAT"]
    # What follows the pixels may turn the picture, and Pillow has not read that far.
    if kinds[0] != b"IHDR" or kinds[-1 - len(parts) :] != [b"IDAT"] * len(parts) + [b"IEND"]:
        return None
    width, height, depth, colour_type, *methods = _HEADER.unpack_from(chunks[0][1])
    is_reframed = b"IHDR" in kinds[1:] or b"fcTL" in kinds
    if depth != 8 or colour_type not in _CHANNELS or any(methods) or is_reframed:
        return None
    row_bytes = 1 + width * _CHANNELS[colour_type]  # The first names the row's filter.
    try:
        inflated = deflate.zlib_decompress(b"".join(parts), height * row_bytes)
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
        header = _chunk(b"IHDR", _HEADER.pack(width, len(strip), 8, colour_type, 0, 0, 0))
        stored = _chunk(b"IDAT", deflate.zlib_compress(strip.data, 0))
        file = b"".join([_SIGNATURE, *header, *stored, *_chunk(b"IEND", b"")])
        pixels[start : start + len(strip)] = pyspng.load(file)
    return pixels


def _chunk(kind: bytes, body: bytes | bytearray) -> list[bytes | bytearray]:
    return [len(body).to_bytes(4), kind, body, deflate.crc32(body, deflate.crc32(kind)).to_bytes(4)]


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    view, start = memoryview(data), len(_SIGNATURE)
    while start + 12 <= len(data):
        end = start + 8 + int.from_bytes(view[start : start + 4])
        yield data[start + 4 : start + 8], view[start + 8 : end]
        start = end + 4
