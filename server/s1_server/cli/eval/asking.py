"""Asks the server about one labelled example."""

import functools
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from s1.v1 import decision_pb2 as pb
from s1_engine.core.messages import Question, Request
from s1_engine.inputs.images import FILE_SUFFIX
from s1_engine.inputs.stray_images import holds_image
from s1_server.cli.batch import jsonl
from s1_server.cli.batch.sender import Sender
from s1_server.cli.eval import table
from s1_server.cli.eval.labels import LabelReader

Source = jsonl.Line | table.Row

_IMAGE_NAME = re.compile(f"{FILE_SUFFIX}['\"]", re.IGNORECASE)


class Reordered(NamedTuple):
    """Compares the answer with that to the same question once every option has moved."""

    has_changed: bool
    has_same_position: bool


class Outcome(NamedTuple):
    """One answer beside its label. This is all that is kept of an example."""

    row: int
    names: tuple[str, ...]  # These are the options' ids, or a score's levels.
    label: int  # This and the choice are indices of `names`.
    choice: int
    logits: np.ndarray
    confidence: float
    reordered: Reordered | None = None


class Answered(NamedTuple):
    request: Request
    response: pb.PredictResponse
    outcomes: dict[Question, Outcome]


@dataclass(frozen=True)
class Asker:
    sender: Sender
    folder: Path
    defaults: dict[str, Any]
    questions: Sequence[pb.Question]  # These are for the examples that have none of their own.
    shuffles: bool
    labels: LabelReader

    def ask(self, source: Source) -> Answered | None:
        """Returns None for an example without a label, which is not sent."""
        fields = _without_notes(source.fields())
        if not isinstance(given := fields.get("labels", {}), dict):
            raise ValueError('labels must be a JSON object, such as {"team": "billing"}')
        given = {
            name: label for name, label in given.items() if label is not None and str(label).strip()
        }
        if not given:
            return None
        message = jsonl.to_request(fields, self.defaults, self.folder)
        if not message.questions:
            message.questions.extend(self.questions)
        request = Request.of(message)
        if not request.questions:
            raise ValueError("it has no questions; add them, or give --questions")
        if unknown := given.keys() - {question.id for question in request.questions}:
            raise ValueError(f"it has a label for {min(unknown)!r}, and no such question")
        labelled = (question for question in request.questions if question.id in given)
        truths = {each: self.labels.index_of(given[each.id], each) for each in labelled}
        response = self.sender.send(message)
        outcomes = {
            question: _outcome(source.number, question, truths[question], answer)
            for question, answer in zip(request.questions, response.answers, strict=True)
            if question in truths
        }
        if self.shuffles:
            self._ask_reordered(message, outcomes, random.Random(source.number))
        return Answered(request, response, outcomes)

    def _ask_reordered(
        self, message: pb.PredictRequest, outcomes: dict[Question, Outcome], draws: random.Random
    ) -> None:
        """A noul's sides and a score's levels have an order of their own, so they are left out."""
        choices = [q for q in outcomes if q.type == "choice" and len(q.options) > 1]
        if not choices:
            return
        moved = [_with_every_option_moved(question, draws) for question in choices]
        del message.questions[:]
        message.questions.extend(question.message() for question in moved)
        answers = self.sender.send(message).answers
        for question, own, answer in zip(choices, moved, answers, strict=True):
            first = outcomes[question]
            has_changed = answer.choice != first.names[first.choice]
            reordered = Reordered(has_changed, answer.choice == own.options[first.choice].id)
            outcomes[question] = first._replace(reordered=reordered)


def _without_notes(fields: dict[str, Any]) -> dict[str, Any]:
    """Data sets have keys of their own, such as an id. An image must not be lost as one of them."""
    known = jsonl.KEYS - {"tags"} if isinstance(fields.get("tags"), list) else jsonl.KEYS
    for key, value in fields.items():
        if key not in known and (holds_image(value) or _IMAGE_NAME.search(repr(value))):
            raise ValueError(f"the image under {key!r} would be lost; put its path in image_file")
    if "label" in fields and "labels" not in fields:
        raise ValueError('it has the key "label"; give "labels", by question name')
    return {key: value for key, value in fields.items() if key in known}


def _outcome(row: int, question: Question, label: int, answer: pb.Answer) -> Outcome:
    ids, by_id = [option.id for option in question.options], answer.logits
    logits, choice = np.array([by_id[id] for id in ids]), ids.index(answer.choice)
    return Outcome(row, _names(question), label, choice, logits, answer.confidence)


@functools.lru_cache(maxsize=256)  # The outcomes of a question that is repeated share one tuple.
def _names(question: Question) -> tuple[str, ...]:
    return tuple((question.type == "score" and o.label) or o.id for o in question.options)


def _with_every_option_moved(question: Question, draws: random.Random) -> Question:
    """Then a model that follows the position changes every answer, and a sound one changes none."""
    order = list(range(len(question.options)))
    while any(place == index for place, index in enumerate(order)):
        draws.shuffle(order)
    return question._replace(options=tuple(question.options[index] for index in order))
