"""Builds protobuf requests from the forms that the clients' methods accept."""

import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypedDict

from s1.enums import number_of
from s1.v1.decision_pb2 import (
    Capture,
    Image,
    ImageSize,
    PageScorer,
    PredictRequest,
    Question,
    RecordKind,
    Rows,
    StreamRecordsRequest,
)

if TYPE_CHECKING:
    import numpy as np


class Pixels(Protocol):
    """Matches a PIL image or a numpy array, even where Pillow's types are not installed."""

    @property
    def __array_interface__(self) -> Mapping[str, Any]: ...


ImageLike = bytes | bytearray | memoryview | str | os.PathLike[str] | Pixels
Questions = Iterable[Question | Mapping[str, Any]]
Kinds = Iterable[int | str] | int | str
Layers = Iterable[int] | int


class RequestFields(TypedDict, total=False):
    """The keywords of `predict`. `PredictRequest` documents the fields of the same names."""

    image: ImageLike | None  # An array is uint8 [height, width, 3] of RGB, and is sent as it is.
    images: Iterable[ImageLike] | Mapping[str, ImageLike] | None  # A key is an image's reference.
    text: str
    state: str | Mapping[str, Any] | Sequence[Any] | None  # It is sent as `state_json`.
    app: str
    task_family: str
    request_id: str
    capture: Capture | Mapping[str, Any] | None  # A dict may have `kinds`, `layers` and `rows`.
    page_budget: int | None
    page_scorer: int | str | None  # The short names are "mean_key" and "quest".
    dense_questions: bool | None  # None leaves it to the server, whose default is true.
    skip_cache: bool
    tags: Mapping[str, str] | None


def build_request(questions: Questions, given: RequestFields) -> PredictRequest:
    if unknown := given.keys() - RequestFields.__annotations__:
        raise TypeError(f"predict() got an unexpected keyword argument {min(unknown)!r}")
    fields: dict[str, Any] = dict(given)
    fields["page_scorer"] = number_of(PageScorer, given.get("page_scorer") or 0)
    if (image := given.get("image")) is not None:
        fields["image"], fields["rgb_size"] = _encode(image)
    if (images := given.get("images")) is not None:
        fields["images"] = _images(images)
    if (state := fields.pop("state", None)) is not None:
        fields["state_json"] = json.dumps(state, ensure_ascii=False, separators=(",", ":"))
    if isinstance(capture := given.get("capture"), Mapping):
        fields["capture"] = _selection_fields(**capture)
    return PredictRequest(questions=questions, **fields)


def build_subscription(
    kinds: Kinds, layers: Layers, rows: int | str, request_id_prefix: str, sample_rate: float
) -> StreamRecordsRequest:
    selection = _selection_fields(kinds, layers, rows)
    return StreamRecordsRequest(
        **selection, request_id_prefix=request_id_prefix, sample_rate=sample_rate
    )


def _selection_fields(
    kinds: Kinds = (), layers: Layers = (), rows: int | str = 0, **others: Any
) -> dict[str, Any]:
    listed = [kinds] if isinstance(kinds, int | str) else kinds
    return {
        "kinds": [number_of(RecordKind, kind) for kind in listed],
        "layers": [layers] if isinstance(layers, int) else layers,
        "rows": number_of(Rows, rows),
        **others,
    }


def _images(images: Any) -> list[Image]:
    if isinstance(images, str | bytes | os.PathLike) or _is_instance(images, "PIL.Image", "Image"):
        raise TypeError("images must be a list or a dict of images; a single one goes in image")
    pairs = images.items() if isinstance(images, Mapping) else (("", image) for image in images)
    encoded = ((reference, *_encode(image)) for reference, image in pairs)
    return [Image(data=data, rgb_size=size, reference=own) for own, data, size in encoded]


def _encode(image: Any) -> tuple[bytes, ImageSize | None]:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image), None
    if isinstance(image, str | os.PathLike):
        return Path(image).read_bytes(), None
    if _is_instance(image, "numpy", "ndarray"):
        return _bare_pixels(image)
    if _is_instance(image, "PIL.Image", "Image"):
        from s1_client.pil_images import as_png

        return as_png(image), None
    kinds = "bytes, a path, a PIL image or an array"
    raise TypeError(f"image must be {kinds}, not {type(image).__name__}")


def _is_instance(value: object, module: str, class_name: str) -> bool:
    """Avoids an import: a class whose module is not loaded can have no instances."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def _bare_pixels(image: "np.ndarray") -> tuple[bytes, ImageSize]:
    if image.dtype != "uint8" or image.shape[2:] != (3,):
        given = f"{image.dtype} {list(image.shape)}"
        raise ValueError(f"an image array must be uint8 [height, width, 3] in RGB, not {given}")
    height, width, _ = image.shape
    return image.tobytes(), ImageSize(width=width, height=height)
