"""A picture's orientation. Pillow would copy out every tag, and each may span the whole file."""

import re
import struct

_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_ORIENTATION = 0x0112
_INTEGERS = {1: "B", 3: "H", 4: "I"}  # By EXIF's type.
_ENTRY_BYTES = 12
_IN_XMP = re.compile(rb"tiff:Orientation(?:=[\"']|>)([1-8])")


def orientation(exif: bytes, xmp: bytes) -> int:
    """EXIF's, or else XMP's. Broken metadata gives none, and does not spoil the pixels."""
    try:
        if number := _in_exif(exif.removeprefix(b"Exif\0\0").removeprefix(b"Exif\0\0")):
            return number
    except (KeyError, struct.error):
        pass
    return int(found[1]) if (found := _IN_XMP.search(xmp)) else 1


def _in_exif(exif: bytes) -> int | None:
    order = _BYTE_ORDERS[exif[:2]]
    [directory] = struct.unpack_from(f"{order}I", exif, 4)
    [count] = struct.unpack_from(f"{order}H", exif, directory)
    for entry in range(directory + 2, directory + 2 + count * _ENTRY_BYTES, _ENTRY_BYTES):
        tag, kind, length = struct.unpack_from(f"{order}HHI", exif, entry)
        if tag == _ORIENTATION and length == 1:
            return struct.unpack_from(order + _INTEGERS[kind], exif, entry + 8)[0]
    return None
