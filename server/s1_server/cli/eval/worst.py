"""Keeps each question's worst mistakes, with as much of their states as the report shows."""

import bisect
import io
from collections import defaultdict
from typing import NamedTuple

from PIL import Image

from s1_engine.core import messages
from s1_engine.inputs import images
from s1_server.cli.eval.asking import Answered
from s1_server.cli.terminal import option_labels

_NUM_KEPT = 10
_MAX_CHARACTERS = 2000
_MAX_SIDE_PIXELS = 640


class Mistake(NamedTuple):
    label_probability: float
    row: int
    label: str
    answer: str
    answer_probability: float
    goal: str
    text: str
    jpegs: list[bytes]


class WorstMistakes:
    """The worst is the one whose label got the least probability."""

    def __init__(self) -> None:
        self.by_question: dict[str, list[Mistake]] = defaultdict(list)

    def add(self, answered: Answered) -> None:
        request, answers = answered.request, {a.question_id: a for a in answered.response.answers}
        for question, outcome in answered.outcomes.items():
            kept, answer = self.by_question[question.id], answers[question.id]
            label = question.options[outcome.label].id
            rank = answer.probabilities[label], outcome.row
            if label == answer.choice or (len(kept) == _NUM_KEPT and rank > kept[-1][:2]):
                continue
            mistake = Mistake(
                *rank,
                _named(label, question),
                _named(answer.choice, question),
                answer.probabilities[answer.choice],
                _excerpt(question.goal),
                "" if request.is_state_empty else _excerpt(request.text),
                list(map(_thumbnail, request.images)),
            )
            bisect.insort(kept, mistake)
            del kept[_NUM_KEPT:]


def _named(id: str, question: messages.Question) -> str:
    label = option_labels(question)[id]
    return _excerpt(label if question.type == "noul" or label == id else f"{id}: {label}")


def _excerpt(text: str) -> str:
    more = len(text) - _MAX_CHARACTERS
    return f"{text[:_MAX_CHARACTERS]}… ({more} more characters)" if more > 0 else text


def _thumbnail(sent: messages.Image) -> bytes:
    picture = Image.fromarray(images.accepted_pixels(sent))
    picture.thumbnail((_MAX_SIDE_PIXELS, _MAX_SIDE_PIXELS))
    picture.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()
