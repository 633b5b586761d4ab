"""Resolves references: the strings that stand for images inside a state.

Each mention becomes "the image", or "image 1", "image 2" and so on. So nothing after this depends
on a reference, which TypeSafe's SDKs draw at random.
"""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

from s1.v1 import decision_pb2 as pb
from s1_engine.core import strict_json
from s1_engine.core.errors import InvalidRequest
from s1_engine.core.messages import Image, Request
from s1_engine.core.validation import check_image_count
from s1_engine.inputs.stray_images import WHERE_IMAGES_GO


def image_names(count: int) -> list[str]:
    return ["the image"] if count == 1 else [f"image {n + 1}" for n in range(count)]


def resolve(request: Request, limits: pb.Limits) -> Request:
    """Returns the request with its mentions named, and its images in the order of the prompt."""
    if by_reference := _by_reference(request):
        request = _name_mentions(request, by_reference, limits)
    # A client of Cua-S1's worker sends this when its capture has failed.
    is_suspect = request.is_json and request.text.startswith('{"image": ')
    if is_suspect and not request.is_only_mentions and len(json.loads(request.text)) == 1:
        cause = f'has only the key "image", and no image under it; {WHERE_IMAGES_GO}'
        raise InvalidRequest("state_json", cause)
    return request


def _by_reference(request: Request) -> dict[str, Image]:
    found: dict[str, Image] = {}
    for image in (image for image in request.images if image.reference):
        if image.reference.isspace() or found.setdefault(image.reference, image) is not image:
            raise InvalidRequest(f"{image.field}.reference", "is blank, or is another image's too")
        for index, question in enumerate(request.questions):
            texts = question.goal, *(option.label for option in question.options)
            if any(image.reference in text for text in texts):
                cause = "mentions an image; this model takes images in the state only"
                raise InvalidRequest(f"questions[{index}]", cause)
    return found


def _name_mentions(request: Request, by_reference: dict[str, Image], limits: pb.Limits) -> Request:
    state = json.loads(request.text) if request.is_json else request.text
    unmentioned = [image for image in request.images if not image.reference]

    def rewrite(names: list[str]) -> tuple[Any, list[Image]]:
        images = list(unmentioned)

        def in_string(text: str) -> str:
            done = ""
            while hits := [(text.find(own), -len(own), own) for own in by_reference if own in text]:
                start, _, reference = min(hits)  # The longest wins where references overlap.
                images.append(by_reference[reference])
                check_image_count(len(images), limits, request.text_field)
                done += text[:start] + names[len(images) - 1]
                text = text[start + len(reference) :]
            return done + text

        return _map_strings(state, in_string), images

    _, images = rewrite(image_names(limits.max_images))
    for image in by_reference.values():
        if image not in images:
            raise InvalidRequest(image.field, f"is not mentioned in the state; {WHERE_IMAGES_GO}")
    named, _ = rewrite(names := image_names(len(images)))
    own = names[len(unmentioned) :]
    return dataclasses.replace(
        request,
        images=tuple(images),
        text=strict_json.dumps(named) if request.is_json else named,
        is_only_mentions=named in (own, {"image": own[0]}, {"image": own}, " ".join(own)),
    )


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    if isinstance(value, dict):
        changed = {change(key): _map_strings(item, change) for key, item in value.items()}
        if len(changed) < len(value):
            raise InvalidRequest("state_json", "has a key twice, once its images are named")
        return changed
    return change(value) if isinstance(value, str) else value
