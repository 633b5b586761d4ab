"""Builds requests from what callers have at hand."""

import contextlib
import io
import os
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from s1.v1.decision_pb2 import (
    Capture,
    PageScorer,
    PredictRequest,
    Question,
    RecordKind,
    Rows,
    StreamRecordsRequest,
)
from s1_client.enums import number_of

ImageLike = bytes | bytearray | memoryview | str | os.PathLike[str] | Image.Image | np.ndarray
Questions = Iterable[Question | Mapping[str, Any]]
CaptureLike = Capture | Mapping[str, Any]
Kinds = Iterable[int | str] | int | str
Layers = Iterable[int] | int

_PNG_MODES = ("1", "L", "LA", "I;16", "I;16B", "P", "RGB", "RGBA")


def build_request(
    questions: Questions, image: ImageLike | None, capture: CaptureLike | None, **fields: Any
) -> PredictRequest:
    if isinstance(image, np.ndarray):
        fields |= _bare_pixels(image)
    elif image is not None:
        fields["image"] = _file_bytes(image)
    if isinstance(capture, Mapping):
        capture = Capture(**_spelled_out(**capture))
    return PredictRequest(questions=questions, capture=capture, **fields)


def sparsity_fields(
    page_budget: int | None, page_scorer: int | str | None, dense_questions: bool
) -> dict[str, Any]:
    scorer = number_of(PageScorer, page_scorer or 0)
    return {"page_budget": page_budget, "page_scorer": scorer, "dense_questions": dense_questions}


def build_subscription(**fields: Any) -> StreamRecordsRequest:
    return StreamRecordsRequest(**_spelled_out(**fields))


def _spelled_out(
    kinds: Kinds = (), layers: Layers = (), rows: int | str = 0, **others: Any
) -> dict[str, Any]:
    listed = [kinds] if isinstance(kinds, int | str) else kinds
    numbers = [number_of(RecordKind, kind) for kind in listed]
    return {
        "kinds": numbers,
        "layers": [layers] if isinstance(layers, int) else layers,
        "rows": number_of(Rows, rows),
        **others,
    }


def _bare_pixels(image: np.ndarray) -> dict[str, Any]:
    if image.dtype != np.uint8 or image.shape[2:] != (3,):
        given = f"{image.dtype} {list(image.shape)}"
        raise ValueError(f"an image array must be uint8 [height, width, 3] in RGB, not {given}")
    height, width, _ = image.shape
    return {"image": image.tobytes(), "rgb_size": {"width": width, "height": height}}


def _file_bytes(image: ImageLike) -> bytes:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, str | os.PathLike):
        return Path(image).read_bytes()
    if not isinstance(image, Image.Image):
        kinds = "bytes, a path, a PIL image or an array"
        raise TypeError(f"image must be {kinds}, not {type(image).__name__}")
    if image.mode in ("I", "F"):
        raise ValueError(f"image has mode {image.mode}, whose white is not defined; convert it")
    image.load()  # This turns a TIFF upright, and finds EXIF data that follows a PNG's pixels.
    exif = Image.Exif()
    with contextlib.suppress(SyntaxError, ValueError, TypeError, struct.error):  # Broken EXIF.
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
