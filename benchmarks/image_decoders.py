"""Times image decoders from a screenshot's bytes to RGB: python benchmarks/image_decoders.py

A decoder that is not installed is left out, and one whose pixels are not Pillow's is marked.
"""

import contextlib
import importlib
import io
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from s1_engine.core.settings import Limits
from s1_engine.inputs import images
from s1_server import cases
from s1_server.cli.terminal import print_table

CALLS = 100
# Maps each decoder's name to its module, the file types that it reads, and a call of it.
DECODERS: dict[str, tuple[str, tuple[str, ...], Callable[[Any, bytes], Any]]] = {
    "Pillow": ("PIL.Image", ("PNG", "JPEG"), lambda m, data: m.open(io.BytesIO(data))),
    "torchvision": (
        "torchvision.io",
        ("PNG", "JPEG"),
        lambda m, data: m.decode_image(as_tensor(data)).permute(1, 2, 0),
    ),
    "OpenCV": (
        "cv2",
        ("PNG", "JPEG"),
        lambda m, data: m.imdecode(np.frombuffer(data, np.uint8), m.IMREAD_COLOR_RGB),
    ),
    "imagecodecs": (
        "imagecodecs",
        ("PNG", "JPEG"),
        lambda m, data: m.png_decode(data) if m.png_check(data) else m.jpeg8_decode(data),
    ),
    "pyspng": ("pyspng", ("PNG",), lambda m, data: m.load(data)),
    "s1serve": (
        images.__name__,
        ("PNG", "JPEG"),
        lambda m, data: m.decode(data, Limits.max_sent_pixels),
    ),
}


def as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def files() -> dict[tuple[str, str], bytes]:
    found = {}
    for size in ("320x240", "640x480", "1280x800", "1920x1080"):
        found["PNG", size] = (cases.FOLDER / f"delivery-{size}.png").read_bytes()
    for size in ("640x480", "1280x800"):
        Image.open(io.BytesIO(found["PNG", size])).save(file := io.BytesIO(), "JPEG", quality=90)
        found["JPEG", size] = file.getvalue()
    return found


def least_cpu_ms(module: Any, decode: Callable[[Any, bytes], Any], data: bytes) -> str:
    seconds = []
    for _ in range(CALLS):
        started = time.process_time()
        pixels = np.asarray(decode(module, data))
        seconds.append(time.process_time() - started)
    is_same = np.array_equal(pixels, Image.open(io.BytesIO(data)))
    return f"{1000 * min(seconds):.2f}{'' if is_same else ' (differs)'}"


def main() -> None:
    by_name, rows = files(), []
    for name, (module_name, formats, decode) in DECODERS.items():
        with contextlib.suppress(ImportError):
            module = importlib.import_module(module_name)
            cells = (
                least_cpu_ms(module, decode, data) if format in formats else "-"
                for (format, _), data in by_name.items()
            )
            rows.append([name, *cells])
    print_table(["least CPU ms", *map(" ".join, by_name)], rows)


if __name__ == "__main__":
    main()
