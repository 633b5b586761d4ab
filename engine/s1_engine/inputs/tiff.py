"""Pillow's TIFF reader, made to refuse the damage that it would fill in."""

import contextlib
import ctypes
import os
import re
from ctypes import c_char_p, c_int, c_ssize_t, c_void_p

from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

from s1_engine.core.errors import InvalidRequest

YCBCR = 6  # This is a photometric interpretation.
# A tile takes two numbers, so this is enough for 64 million pixels in the smallest tiles, of 16x16.
_MAX_NUMBERS = 1 << 19
_LISTS = (Tag.StripOffsets, Tag.TileOffsets, Tag.ColorMap)
# These codecs fail unless they fill a strip. The others, such as fax and JPEG, only warn.
_STRICT_CODECS = ("tiff_lzw", "tiff_adobe_deflate", "tiff_deflate", "packbits", "lzma", "zstd")
_HARMLESS = re.compile(
    rb"JPEG strip size exceeds|encoded with progressive mode|troublesome old-style"
)
# The arguments are the file, a context, the function that complains, and its message's format.
_Handler = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_char_p, c_char_p)


class TiffFile(TiffImageFile):
    def _setup(self) -> None:
        """Counts the numbers in the tags before Pillow makes an object of each."""
        tags, count = self.tag_v2, 0
        for tag, values in tags._tagdata.items():
            value_bytes, _ = tags._load_dispatch[tags.tagtype[tag]]
            if value_bytes > 1 or tag in _LISTS:  # Other tags of bytes stay bytes.
                count += len(values) // value_bytes
        if count > _MAX_NUMBERS:
            cause = f"has more than {_MAX_NUMBERS} numbers in its tags, the limit"
            raise InvalidRequest("image", cause)
        super()._setup()

    def load_end(self) -> None:
        """Turns the picture upright as Pillow does, but leaves EXIF's own directories unread."""
        ImageOps.exif_transpose(self, in_place=True)


def check_decoded_whole(image: TiffFile, data: bytes) -> None:
    """Raises if libtiff decoded only a part of `image`, which Pillow has loaded from `data`.

    Pillow hides libtiff's warnings, and for YCbCr its errors too. The rows that are missing then
    hold an earlier strip's pixels, or zeros, or on Pillow 12.3 whatever was in that memory.
    """
    is_ycbcr = image.tag_v2.get(Tag.PhotometricInterpretation) == YCBCR
    may_hide_damage = is_ycbcr or image.info["compression"] not in _STRICT_CODECS
    if image.use_load_libtiff and may_hide_damage and not _decodes_cleanly(data):
        raise ValueError("libtiff complains of a strip or a tile")


def _decodes_cleanly(data: bytes) -> bool:
    """Has libtiff decode every strip or tile again, with handlers that serve this file alone."""
    complaints: set[bytes] = set()

    @_Handler
    def handler(_file: int, _context: int, _function: bytes, text: bytes) -> bool:
        complaints.add(text)
        return True  # The process's own handlers are not called.

    libtiff = ctypes.CDLL(Image.core.__file__)
    libtiff.TIFFOpenOptionsAlloc.restype = libtiff.TIFFFdOpenExt.restype = c_void_p
    with os.fdopen(os.memfd_create("tiff"), "w+b") as file, contextlib.ExitStack() as stack:
        file.write(data)
        file.seek(0)
        options = c_void_p(libtiff.TIFFOpenOptionsAlloc())
        stack.callback(libtiff.TIFFOpenOptionsFree, options)
        libtiff.TIFFOpenOptionsSetErrorHandlerExtR(options, handler, None)
        libtiff.TIFFOpenOptionsSetWarningHandlerExtR(options, handler, None)
        if not (tiff := c_void_p(libtiff.TIFFFdOpenExt(file.fileno(), b"", b"rC", options))):
            return False
        stack.callback(libtiff.TIFFCleanup, tiff)
        complaints.clear()  # Those so far are about tags, such as a scanner's private ones.
        piece = "Tile" if libtiff.TIFFIsTiled(tiff) else "Strip"
        get_size, read = libtiff[f"TIFF{piece}Size"], libtiff[f"TIFFReadEncoded{piece}"]
        get_size.restype = read.restype = c_ssize_t
        buffer = ctypes.create_string_buffer(get_size(tiff))
        return all(
            read(tiff, index, buffer, c_ssize_t(len(buffer))) >= 0
            and all(map(_HARMLESS.search, complaints))
            for index in range(libtiff[f"TIFFNumberOf{piece}s"](tiff))
        )
