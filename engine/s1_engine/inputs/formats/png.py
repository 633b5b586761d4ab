"""PNG, and APNG of one frame."""

import contextlib
import zlib
from collections.abc import Iterator

import numpy as np
from PIL import Image

from s1_engine.inputs import codecs
from s1_engine.inputs.formats import exif, stored
from s1_engine.inputs.formats.stored import SizeCheck, Stored, damaged, several_frames, unsupported

_MAX_CHUNKS = 1 << 17  # Room for a chunk to each row, as some encoders write.
_MAX_TEXT_BYTES = 1 << 20
_PIECE_BYTES = 1 << 14  # Inflates to at most 17 MB.
_GREY, _RGB, _PALETTE, _GREY_ALPHA, _RGBA = 0, 2, 3, 4, 6
_CHANNELS = {_GREY: 1, _RGB: 3, _PALETTE: 1, _GREY_ALPHA: 2, _RGBA: 4}
# By colour type and depth: Pillow's mode and raw mode. Greys are read as a palette's indices.
_MODES = {
    **{(kind, depth): ("P", f"P;{depth}") for kind in (_GREY, _PALETTE) for depth in (1, 2, 4)},
    (_GREY, 8): ("P", "P"),
    (_GREY, 16): ("L", "L;16B"),
    (_RGB, 8): ("RGB", "RGB"),
    (_RGB, 16): ("RGB", "RGB;16B"),
    (_PALETTE, 8): ("P", "P"),
    (_GREY_ALPHA, 8): ("LA", "LA"),
    (_GREY_ALPHA, 16): ("RGBA", "LA;16B"),
    (_RGBA, 8): ("RGBA", "RGBA"),
    (_RGBA, 16): ("RGBA", "RGBA;16B"),
}
_LOW_BYTES = {"L": "L;16", "RGB": "RGB;16L"}  # Raw modes that keep each sample's second byte.
# Each pass's first column and row, and its steps across and down.
_ADAM7 = (
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
)
_XMP, _HEX_EXIF = b"XML:com.adobe.xmp", b"Raw profile type exif"  # ImageMagick writes the second.


def read(data: bytes, check_size: SizeCheck) -> Stored:
    chunks = stored.at_most(_MAX_CHUNKS, "chunks", _chunks(data))
    kind, header = next(chunks, (b"", memoryview(b"")))
    if kind == b"CgBI":
        raise unsupported("Apple's CgBI variant of PNG")
    if kind != b"IHDR":
        raise damaged("it has no header")
    width, height, depth, colour_type, *methods, interlace = codecs.PNG_HEADER.unpack(header)
    check_size(width, height)
    if (colour_type, depth) not in _MODES or any(methods) or interlace > 1:
        raise damaged("its header names no kind of PNG")
    packed, extras = _sorted_out(chunks)
    if b"acTL" in extras and (b"fdAT" in extras or int.from_bytes(extras[b"acTL"][:4]) > 1):
        raise several_frames()
    orientation, key = _orientation(extras), extras.get(b"tRNS", b"")
    is_plain = depth == 8 and colour_type in (_RGB, _RGBA) and not interlace and not key
    if is_plain and (pixels := codecs.png(packed, width, height, colour_type)) is not None:
        return Stored(pixels, orientation)

    _check_complete(packed, _num_bytes(width, height, depth * _CHANNELS[colour_type], interlace))
    mode, raw_mode = _MODES[colour_type, depth]
    image = Image.frombytes(mode, (width, height), packed, "zip", raw_mode, interlace)
    has_key = colour_type in (_GREY, _RGB) and len(key) == 2 * _CHANNELS[colour_type]
    if colour_type == _PALETTE:
        if not extras.get(b"PLTE"):
            raise damaged("it has no palette")
        _coloured(image, np.frombuffer(extras[b"PLTE"], np.uint8).reshape(-1, 3), key)
    elif mode == "P":
        alphas = b"\xff" * (key[1] % (1 << depth)) + b"\0" if has_key else b""
        _coloured(image, _greys(1 << depth), alphas)
    elif has_key and depth == 8:
        image.info["transparency"] = tuple(key[1::2])
    elif has_key:
        low = Image.frombytes(mode, image.size, packed, "zip", _LOW_BYTES[mode], interlace)
        image.paste("white", mask=Image.fromarray(_is(image, key[::2]) & _is(low, key[1::2])))
    return Stored(image, orientation)


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    view, start = memoryview(data), len(codecs.PNG_SIGNATURE)
    while start + 8 <= len(data) and (kind := data[start + 4 : start + 8]) != b"IEND":
        end = start + 8 + int.from_bytes(view[start : start + 4])
        # The pixels have a checksum of their own, and nothing else bears on them.
        is_checked = kind in (b"IHDR", b"PLTE", b"tRNS")
        if is_checked and zlib.crc32(view[start + 4 : end]).to_bytes(4) != data[end : end + 4]:
            raise damaged(f"its {kind.decode()} chunk has the wrong checksum")
        yield kind, view[start + 8 : end]
        start = end + 4


def _sorted_out(chunks: Iterator[tuple[bytes, memoryview]]) -> tuple[bytes, dict[bytes, bytes]]:
    """The compressed pixels, and the first of each other chunk that matters, by kind or keyword."""
    parts: list[memoryview] = []
    extras: dict[bytes, bytes] = {}
    for kind, body in chunks:
        if kind == b"IDAT":
            parts.append(body)
        elif kind in (b"PLTE", b"tRNS", b"eXIf", b"acTL", b"fdAT"):
            extras.setdefault(kind, bytes(body))
        elif kind in (b"tEXt", b"zTXt", b"iTXt"):
            keyword, _, rest = bytes(body).partition(b"\0")
            if keyword in (_XMP, _HEX_EXIF) and keyword not in extras:
                extras[keyword] = _text(kind, rest)
    return b"".join(parts), extras


def _text(kind: bytes, body: bytes) -> bytes:
    if kind == b"tEXt":
        return body
    is_packed = kind == b"zTXt" or body.startswith(b"\1")
    text = body[1:] if kind == b"zTXt" else body[2:].split(b"\0", 2)[-1]
    try:
        return zlib.decompressobj().decompress(text, _MAX_TEXT_BYTES) if is_packed else text
    except zlib.error:
        return b""


def _orientation(extras: dict[bytes, bytes]) -> int:
    tags = extras.get(b"eXIf", b"")
    if not tags and _HEX_EXIF in extras:
        with contextlib.suppress(ValueError):
            tags = bytes.fromhex(extras[_HEX_EXIF].split(b"\n", 3)[-1].decode())
    return exif.orientation(tags, extras.get(_XMP, b""))


def _num_bytes(width: int, height: int, pixel_bits: int, interlace: int) -> int:
    """Of the inflated rows, each with the byte that names its filter."""
    passes = _ADAM7 if interlace else ((0, 0, 1, 1),)
    sizes = ((len(range(x, width, dx)), len(range(y, height, dy))) for x, y, dx, dy in passes)
    return sum(rows * (1 + (columns * pixel_bits + 7) // 8) for columns, rows in sizes if columns)


def _check_complete(packed: bytes, num_bytes: int) -> None:
    """Pillow would leave missing rows black, and may stop short of the checksum."""
    inflater, found = zlib.decompressobj(), 0
    for start in range(0, len(packed), _PIECE_BYTES):
        found += len(inflater.decompress(packed[start : start + _PIECE_BYTES]))
        if inflater.eof or found > num_bytes:
            break
    if found < num_bytes:
        raise damaged("its pixels end early")


def _is(image: Image.Image, colour: bytes) -> np.ndarray:
    """bool [height, width]."""
    bands = (np.asarray(image.getchannel(band)) == value for band, value in enumerate(colour))
    return np.logical_and.reduce(list(bands))


def _coloured(indices: Image.Image, colours: np.ndarray, alphas: bytes) -> None:
    """`colours` is [count, 3]. An index past them is black, and one past `alphas` is opaque."""
    indices.putpalette(colours[:256].astype(np.uint8).tobytes().ljust(3 * 256, b"\0"))
    if alphas:
        indices.info["transparency"] = alphas[:256]


def _greys(count: int) -> np.ndarray:
    """[count, 3], evenly from black to white."""
    return np.arange(count).repeat(3).reshape(count, 3) * 255 // (count - 1)
