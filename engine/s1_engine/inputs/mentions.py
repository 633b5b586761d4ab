"""Resolves references: the strings that stand for images inside a state.

Each mention in the state becomes "the image", or "image 1", "image 2" and so on, and a question
calls an image what the state first did. So nothing after this depends on a reference, which
TypeSafe's SDKs draw at random.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from s1.v1 import decision_pb2 as pb
from s1_engine.core.content import as_text, content_of
from s1_engine.core.errors import InvalidRequest
from s1_engine.core.messages import Image, Request
from s1_engine.core.validation import check_image_count
from s1_engine.inputs.stray_images import WHERE_IMAGES_GO

# JSON spells these characters as they are, so a reference is found in a structured question too.
_REFERENCE = re.compile(r'[^"\\\0-\x1f]{1,256}')


def image_names(count: int) -> list[str]:
    return ["the image"] if count == 1 else [f"image {n + 1}" for n in range(count)]


def resolve(request: Request, limits: pb.Limits) -> Request:
    """Returns the request with its mentions named, and its images in the order of the prompt."""
    if by_reference := _by_reference(request):
        request = _name_mentions(request, by_reference, limits)
    elif request.images and request.is_state_empty:
        request = dataclasses.replace(request, text="")
    # A client of Cua-S1's worker sends this when its capture has failed.
    is_suspect = request.is_json and request.text.startswith('{"image": ')
    if is_suspect and not by_reference and len(content_of(request.text)) == 1:
        cause = f'has only the key "image", and no image under it; {WHERE_IMAGES_GO}'
        raise InvalidRequest("state_json", cause)
    return request


def _by_reference(request: Request) -> dict[str, Image]:
    found: dict[str, Image] = {}
    for image in (image for image in request.images if image.reference):
        field, reference = f"{image.field}.reference", image.reference
        if reference.isspace() or not _REFERENCE.fullmatch(reference):
            cause = "must be up to 256 printable characters, not blank, with no quote or backslash"
            raise InvalidRequest(field, cause)
        if found.setdefault(reference, image) is not image:
            raise InvalidRequest(field, "is another image's too")
    return found


def _name_mentions(request: Request, by_reference: dict[str, Image], limits: pb.Limits) -> Request:
    longest_first = sorted(by_reference, key=len, reverse=True)
    pattern = re.compile("|".join(map(re.escape, longest_first)))
    state = content_of(request.text)
    mentioned: list[str] = []

    def note(text: str) -> str:
        mentioned.extend(pattern.findall(text))
        return text

    _map_strings(state, note)
    for reference in (reference for reference in by_reference if reference not in mentioned):
        cause = "is not mentioned in the state, which is where this model takes its images"
        raise InvalidRequest(by_reference[reference].field, cause)
    images = [image for image in request.images if not image.reference]
    check_image_count(count := len(images) + len(mentioned), limits, request.text_field)
    names = image_names(count)[len(images) :]
    unused = iter(names)
    named = _map_strings(state, lambda text: pattern.sub(lambda _: next(unused), text))

    def in_question(text: str) -> str:
        return type(text)(pattern.sub(lambda mention: names[mentioned.index(mention[0])], text))

    questions = []
    for index, question in enumerate(request.questions):
        if question.type == "choice" and any(pattern.search(o.id) for o in question.options):
            cause = "mention an image in a name; mention it in a description"
            raise InvalidRequest(f"questions[{index}].options", cause)
        options = tuple(o._replace(label=in_question(o.label)) for o in question.options)
        questions.append(question._replace(goal=in_question(question.goal), options=options))
    return dataclasses.replace(
        request,
        questions=tuple(questions),
        images=(*images, *map(by_reference.__getitem__, mentioned)),
        text=as_text(named, request.text_field),
        is_only_mentions=named in (names, {"image": names[0]}, {"image": names}, " ".join(names)),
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
