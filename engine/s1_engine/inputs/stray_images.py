"""Finds images that were written into text. A model would read them as noise, and still answer."""

import base64
import re
import string

from s1_engine.core.errors import InvalidRequest
from s1_engine.core.messages import Request
from s1_engine.inputs.images import looks_like_image

WHERE_IMAGES_GO = (
    "an image goes in `images` or `assets`, or over HTTP in a state that is only "
    '{"image": "data:image/png;base64,..."}'
)
STRAY_IMAGE = f"holds an image, which would be read as text or lost; {WHERE_IMAGES_GO}"
# Every image file is longer than these 24 bytes. One that ends in an ellipsis is only a label now.
_BASE64 = re.compile(r"(?<![\w+/-])([\w+/-]{32})[\w+/-]*+(?!\.\.\.|…)", re.ASCII)
_ALPHABET = f"{string.ascii_letters}{string.digits}+/-_".encode()
_ALPHABET_AS_A = bytes.maketrans(_ALPHABET, b"A" * len(_ALPHABET))
_DATA_URL = re.compile(r"data:image/[^,\s]{1,99},\Z", re.IGNORECASE)
_BYTE_ARRAY = re.compile(r"\[((?:(?:1?\d?\d|2[0-4]\d|25[0-5]), ){24})", re.ASCII)
# These are the image parts of chat messages, which may hold just a URL or a file's id.
_CHAT_PART = re.compile(r'"type": "(?:image_url"|input_image"|image", "(?:source|image)": )')
_SDK_REFERENCE = re.compile(r"<image:[0-9a-f]{32}>")  # TypeSafe's SDKs write an image so.


def check(request: Request, max_characters: int) -> None:
    """A request with more text than this is about to be refused anyway, so no more is searched."""
    sent = {image.reference for image in request.images}

    def is_in(text: str) -> bool:
        return holds_image(text) or not sent.issuperset(_SDK_REFERENCE.findall(text))

    texts = {request.text_field: request.text}
    texts |= {"app": request.app, "task_family": request.task_family}
    for index, question in enumerate(request.questions):
        texts[f"questions[{index}]"] = " ".join(question.texts())
    if is_in(" ".join(texts.values())[:max_characters]):
        for field, text in texts.items():
            if is_in(text[:max_characters]):
                raise InvalidRequest(field, STRAY_IMAGE)


def holds_image(text: str) -> bool:
    """`text` is plain, or JSON as `strict_json.dumps` writes it."""
    text = text.replace("\\n", " ")  # In JSON, a line's end would join the run that follows it.
    # Few texts have such a run at all, and this shows that ten times sooner than the pattern does.
    has_run = b"A" * 32 in text.encode().translate(_ALPHABET_AS_A)
    for run in _BASE64.finditer(text) if has_run else ():
        is_declared = _DATA_URL.search(text, max(0, run.start() - 120), run.start())
        if is_declared or looks_like_image(base64.urlsafe_b64decode(run[1])):
            return True
    arrays = (bytes(map(int, found.split(", ")[:-1])) for found in _BYTE_ARRAY.findall(text))
    return any(map(looks_like_image, arrays)) or bool(_CHAT_PART.search(text))
