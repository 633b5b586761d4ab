"""Takes a body's images from the three places where clients put them."""

import binascii
import contextlib
import re
from typing import Any

from s1.v1 import decision_pb2 as pb
from s1_engine.core.errors import InvalidRequest
from s1_engine.core.messages import Image
from s1_engine.core.validation import check_image_count
from s1_engine.inputs.images import looks_like_image
from s1_engine.inputs.stray_images import WHERE_IMAGES_GO

_DATA_URL = re.compile(r"data:[^,]{0,255};base64,", re.IGNORECASE)  # The bytes decide the type.


def take_images(body: dict[str, Any], parts: dict[str, bytes], limits: pb.Limits) -> list[Image]:
    """Removes them from `body`, along with a state that is nothing but an image."""
    listed, assets = body.pop("images", None), body.get("assets")
    if not isinstance(listed, list | None):
        raise InvalidRequest("images", "must be an array of base64 strings or data URLs")
    if not isinstance(assets, dict | None):
        raise InvalidRequest("assets", "must be an object, with an image under each reference")
    listed, assets = listed or [], assets or {}
    check_image_count(len(listed) + len(assets), limits, "assets" if assets else "images")

    found = [(_decode(text, f"images[{n}]"), "", f"images[{n}]") for n, text in enumerate(listed)]
    match body.get("state"):
        case {"image": str(text), **others} if not others and not any(r in text for r in assets):
            found.append((_capture(text), "", "state.image"))
            del body["state"]
    for n, (reference, asset) in enumerate(assets.items()):
        found.append((_asset(reference, asset, parts, f"assets[{n}]"), reference, f"assets[{n}]"))
    if parts:
        raise InvalidRequest("assets", 'must name each file of the body, as {"part": NAME}')
    return [Image(data, None, ref, field, n) for n, (data, ref, field) in enumerate(found)]


def _capture(text: str) -> bytes:
    """A word or a path can pass for base64, and is then no damaged image but none at all."""
    if _DATA_URL.match(text):
        return _decode(text, "state.image")
    with contextlib.suppress(InvalidRequest):
        if looks_like_image(data := _decode(text, "state.image")):
            return data
    raise InvalidRequest("state.image", f"is no image; {WHERE_IMAGES_GO}")


def _asset(reference: str, asset: object, parts: dict[str, bytes], field: str) -> bytes:
    if not reference:
        raise InvalidRequest(field, "has an empty reference")
    if not isinstance(asset, dict) or asset.get("type") not in (None, "image"):
        raise InvalidRequest(field, 'must be like {"type": "image", "data_base64": ...}')
    part, text = asset.pop("part", None), asset.pop("data_base64", None)
    if part is None:
        return _decode(text, f"{field}.data_base64")
    if not isinstance(part, str) or part not in parts:
        raise InvalidRequest(
            f"{field}.part", "must name a part of the body that no other asset does"
        )
    return parts.pop(part)


def _decode(text: object, field: str) -> bytes:
    if not isinstance(text, str):
        raise InvalidRequest(field, "must be a string: base64, or a data URL")
    if text.startswith(("http://", "https://", "file://")):
        raise InvalidRequest(field, "is a URL, and the server fetches none; send it as base64")
    start = header.end() if (header := _DATA_URL.match(text)) else 0
    try:
        unwrapped = text[start:].replace("\n", "").replace("\r", "")
        return binascii.a2b_base64(unwrapped, strict_mode=True)
    except ValueError as error:
        raise InvalidRequest(field, f"is not base64: {error}") from None
