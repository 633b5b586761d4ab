"""JPEG. A camera's may carry previews after its end, as MPO does; the first is the picture."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image

from s1_engine.inputs import codecs
from s1_engine.inputs.formats import exif, stored
from s1_engine.inputs.formats.stored import SizeCheck, Stored, damaged, too_many, unsupported

_MAX_SEGMENTS = 1 << 14
# A scan of a few bytes is a pass over the whole picture. Encoders write up to about twenty.
_MAX_SCANS = 32
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # Not a restart, which lies within a scan.
_END, _SCAN, _APP1 = 0xD9, 0xDA, 0xE1
_SEQUENTIAL_FRAMES = (0xC0, 0xC1, 0xC9)
_FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
# Tables, the restart interval, and the JFIF and Adobe segments, which name the colour space.
_NEEDED = {*_FRAMES, 0xC4, 0xCC, 0xDB, 0xDD, 0xE0, 0xEE}
_MODES = {1: ("L", "L"), 3: ("RGB", "RGB"), 4: ("CMYK", "CMYK;I")}  # Inks are stored inverted.
_EXIF, _XMP = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"


class _Head(NamedTuple):
    """All that precedes the first scan."""

    segments: list[tuple[int, bytes]]  # By marker. Each begins with four bytes of its own.
    end: int
    width: int
    height: int
    depth: int
    components: int
    is_one_scan: bool


def read(data: bytes, check_size: SizeCheck) -> Stored:
    segments = stored.at_most(_MAX_SEGMENTS, "segments", _segments(data))
    head = _head(data, segments)
    check_size(head.width, head.height)
    if head.depth != 8 or head.components not in _MODES:
        raise unsupported(f"a JPEG of {head.components} components at {head.depth} bits")
    if not head.is_one_scan and 1 + sum(marker == _SCAN for marker, *_ in segments) > _MAX_SCANS:
        raise too_many(_MAX_SCANS, "scans")
    orientation = exif.orientation(_metadata(head, _EXIF), _metadata(head, _XMP))
    needed = (segment for marker, segment in head.segments if marker in _NEEDED)
    bare = b"".join([data[:2], *needed, memoryview(data)[head.end :]])
    if head.components == 3 and (pixels := codecs.jpeg(bare)) is not None:
        return Stored(pixels, orientation)
    mode, raw_mode = _MODES[head.components]
    image = Image.frombytes(mode, (head.width, head.height), bare, "jpeg", raw_mode, "")
    return Stored(image, orientation)


def _head(data: bytes, segments: Iterator[tuple[int, int, int]]) -> _Head:
    """Takes `segments` up to the first scan."""
    found = []
    for marker, start, end in segments:
        if marker == _SCAN:
            break
        found.append((marker, data[start:end]))
    else:
        raise damaged("it ends before its pixels")
    frames = [(marker, segment) for marker, segment in found if marker in _FRAMES]
    if len(frames) != 1:
        raise damaged(f"it has {len(frames)} headers")
    [(process, frame)] = frames
    depth, height, width, components = struct.unpack_from(">BHHB", frame, 4)
    holds_all = process in _SEQUENTIAL_FRAMES and data[start + 4] == components
    return _Head(found, start, width, height, depth, components, holds_all)


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each one's marker, start and end."""
    end = 2
    while (found := _MARKER.search(data, end)) and (marker := found[0][1]) != _END:
        length = int.from_bytes(data[found.end() : found.end() + 2])
        end = found.end() + max(length, 2)  # It counts itself, but some encoders forget that.
        yield marker, found.start(), end


def _metadata(head: _Head, name: bytes) -> bytes:
    named = (part for marker, part in head.segments if marker == _APP1 and part.startswith(name, 4))
    return next(named, b"")[4 + len(name) :]
