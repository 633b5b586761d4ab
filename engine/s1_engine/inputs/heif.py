"""Readers for HEIC and AVIF, which are two codecs in one container, HEIF.

The container says how to crop and turn its picture. EXIF and XMP only repeat that, and are ignored.
"""

import contextlib
import ctypes
import math
from ctypes import byref, c_int, c_size_t, c_uint8, c_void_p
from typing import IO

import _pillow_heif
import pillow_heif
from PIL import AvifImagePlugin, Image, ImageOps
from PIL.ImageFile import ImageFile

from s1_engine.core.errors import InvalidRequest

# The brands are a list of four-byte names at the start of the file. `mif1` and `msf1` name no
# codec, so an AVIF that leads with one matches both signatures, and must be tried first.
AVIF_SIGNATURE = rb".{4}ftyp(.{4}){0,16}avi[fs]"
HEIC_SIGNATURE = rb".{4}ftyp(he[iv][cxms]|m[is]f1)"
_SEQUENCE_BRAND = b"msf1"
_RGB, _INTERLEAVED = 1, 10  # These are libheif's numbers for a colour space and a channel.
_CHROMA = {"RGB": 10, "RGBA": 11, "RGBa": 11}


class _Error(ctypes.Structure):
    _fields_ = (("code", c_int), ("subcode", c_int), ("message", c_void_p))


class _DecodingOptions(ctypes.Structure):
    """The first fields of `heif_decoding_options`, which only ever grows at its end."""

    _fields_ = (
        ("version", c_uint8),
        ("ignore_transformations", c_uint8),
        ("progress_callbacks", c_void_p * 4),
        ("convert_hdr_to_8bit", c_uint8),
        ("strict_decoding", c_uint8),
    )


class HeifFile(ImageFile):
    """Reads the container with libheif. Its pixels come from `decode`, and not from `load`."""

    def _open(self) -> None:
        assert self.fp
        self._data = self.fp.read()
        # libheif does not count a sequence's frames, and would pass off its cover as the picture.
        is_sequence = _SEQUENCE_BRAND in self._data[: int.from_bytes(self._data[:4])]
        if is_sequence or len(pictures := pillow_heif.open_heif(self._data)) > 1:
            raise InvalidRequest("image", "has several frames; send one")
        _check_complete(self.fp, len(self._data))
        [self._picture] = pictures
        if not self._picture.info["primary"]:
            raise ValueError("the picture to be decoded is not the one whose size is checked")
        self._size, self._mode = self._picture.size, self._picture.mode
        # pillow-heif has no public name for these, and only they tell the size before a crop.
        self._transforms = self._picture._c_image.transformations
        sizes = [self.size, *(step[-2:] for step in self._transforms if step[0] == "clap")]
        if grid := self._picture.info.get("tiling"):
            width = grid["num_columns"] * grid["tile_width"]
            sizes.append((width, grid["num_rows"] * grid["tile_height"]))
        self.coded_size = max(sizes, key=math.prod)

    def decode(self) -> Image.Image:
        """Returns the picture, cropped and upright."""
        mode = "RGBA" if self._picture.has_alpha else "RGB"
        return _decode_strictly(self._data, "RGBa" if self._picture.premultiplied_alpha else mode)


class AvifFile(HeifFile):
    """Decodes with Pillow's libavif, since pillow-heif's wheels have no AV1 decoder.

    Pillow's `AvifImageFile` is avoided because it ignores crops, parses EXIF of any length, and
    starts a thread for every core.
    """

    def _open(self) -> None:
        super()._open()
        threads = pillow_heif.options.DECODE_THREADS
        self._decoder = AvifImagePlugin._avif.AvifDecoder(self._data, "auto", threads)
        self._stored_size, frames, self._mode, *_ = self._decoder.get_info()
        self.is_animated = frames > 1
        # The two libraries may read different sizes from a damaged header.
        self.coded_size = max(self.coded_size, self._stored_size, key=math.prod)

    def decode(self) -> Image.Image:
        image = Image.frombytes(self.mode, self._stored_size, self._decoder.get_frame(0)[0])
        for step in self._transforms:
            match step:
                case "clap", left, top, right, bottom, width, height:
                    image = image.crop((left, top, width - right, height - bottom))
                case "irot", degrees:
                    image = image.rotate(degrees, expand=True)
                case "imir", is_left_to_right:
                    image = ImageOps.mirror(image) if is_left_to_right else ImageOps.flip(image)
        if image.size != self.size:
            raise ValueError("the picture is not of the size that was checked")
        return image


def _decode_strictly(data: bytes, mode: str) -> Image.Image:
    """Calls libheif itself, since pillow-heif lets it leave a grid's undecodable tiles blank."""
    libheif = ctypes.CDLL(_pillow_heif.__file__)  # It is found through the module that links it.
    libheif.heif_context_alloc.restype = libheif.heif_image_get_plane_readonly.restype = c_void_p
    libheif.heif_decoding_options_alloc.restype = ctypes.POINTER(_DecodingOptions)

    def call(name: str, *arguments: object) -> None:
        function = libheif[name]
        function.restype = _Error
        if function(*arguments).code:
            raise ValueError(f"{name} failed")

    handle, image, stride = c_void_p(), c_void_p(), c_int()
    with contextlib.ExitStack() as stack:
        context = c_void_p(libheif.heif_context_alloc())
        stack.callback(libheif.heif_context_free, context)
        options = libheif.heif_decoding_options_alloc()
        stack.callback(libheif.heif_decoding_options_free, options)
        options.contents.strict_decoding = options.contents.convert_hdr_to_8bit = True
        call("heif_context_read_from_memory", context, data, c_size_t(len(data)), None)
        call("heif_context_get_primary_image_handle", context, byref(handle))
        stack.callback(libheif.heif_image_handle_release, handle)
        call("heif_decode_image", handle, byref(image), _RGB, _CHROMA[mode], options)
        stack.callback(libheif.heif_image_release, image)
        width = libheif.heif_image_get_width(image, _INTERLEAVED)
        height = libheif.heif_image_get_height(image, _INTERLEAVED)
        start = libheif.heif_image_get_plane_readonly(image, _INTERLEAVED, byref(stride))
        rows = (c_uint8 * (stride.value * height)).from_address(start)
        return Image.frombytes(mode, (width, height), memoryview(rows), "raw", mode, stride.value)


def _check_complete(file: IO[bytes], length: int) -> None:
    """Refuses a file that ends within its pixels, which libheif does not always notice."""
    end = 0
    while end < length:
        file.seek(end)
        header = file.read(16)
        size = int.from_bytes(header[:4]) or length - end  # Zero means the rest of the file.
        end += int.from_bytes(header[8:]) if size == 1 else size  # One means that 64 bits follow.
        if end > length and header[4:8] == b"mdat":
            raise EOFError("the pixels are cut short")
