"""What a decision format writes its prompts in. Each part is tokenized by itself."""

from dataclasses import dataclass
from typing import NamedTuple


class Control(NamedTuple):
    """A control token. A plain string never becomes one, whatever it spells."""

    text: str
    is_read: bool = False


class MarkedText(NamedTuple):
    """Plain text. For each of `marks`, the last token that ends by that character is read."""

    text: str
    marks: tuple[int, ...]


@dataclass(frozen=True)
class TemplateText:
    """A checkpoint's own text, in which control tokens count as such. It is never a user's."""

    text: str


@dataclass(frozen=True)
class ImageSlot:
    """Stands for the request's next image: this control token, repeated for each of its tokens."""

    text: str


Parts = tuple[str | Control | MarkedText | TemplateText | ImageSlot, ...]


class Prompt(NamedTuple):
    """What the model is given for one question, after the format's preamble.

    Each question segment continues from the state by itself. The head reads its last token, and
    any others that its parts mark. Equal states, and equal segments after them, are computed once.
    Only the state may hold images, and neither it nor a segment may be empty.
    """

    state: Parts
    question_segments: tuple[Parts, ...]
    text_start: int = 0  # The request's text begins at this character of the state, spelled out.
    # The format has added these characters of the state within the request's text, in order.
    insertions: tuple[range, ...] = ()


def spell(parts: Parts) -> str:
    return "".join([part if isinstance(part, str) else part.text for part in parts])


def plain_texts(parts: Parts) -> list[str]:
    return [spell((part,)) for part in parts if isinstance(part, str | MarkedText)]
