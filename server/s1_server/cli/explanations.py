"""What `s1 explain` shows about one question, worked out from its records."""

import re
import sys
from typing import NamedTuple

import numpy as np

from s1.v1 import decision_pb2 as pb
from s1_client import to_numpy
from s1_engine.inputs import images
from s1_server.cli.terminal import approximation, shortened

CAVEAT = "Attention shows where the model looked. It does not prove why it answered."
TOP_LINES = 10


class Line(NamedTuple):
    number: int  # From 1.
    text: str
    share: float  # Of the answer row's attention.


class Explanation(NamedTuple):
    source: str  # The model, and whether it approximated.
    question: pb.Question
    answer: pb.Answer
    by_layer: np.ndarray  # [layers, options]: the lens's probabilities
    maps: dict[int, np.ndarray]  # By layer.
    characters: np.ndarray  # [2, tokens] for a text: starts and ends

    @property
    def attention(self) -> np.ndarray:
        return np.mean(list(self.maps.values()), axis=0)

    def top_lines(self, text: str) -> list[Line]:
        """A token that runs over several lines counts for the first that it has a non-blank of."""
        line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        lines, shares = text.split("\n"), np.zeros(len(line_starts))
        for start, end, weight in zip(*self.characters.tolist(), self.attention, strict=True):
            if end > start:
                anchor = end - len(text[start:end].lstrip() or text[start:end])
                shares[np.searchsorted(line_starts, anchor, "right") - 1] += weight
        ranked = (n for n in np.argsort(-shares, kind="stable").tolist() if shares[n] > 0)
        listed = [Line(n + 1, lines[n].strip(), shares[n]) for n in ranked if lines[n].strip()]
        return listed[:TOP_LINES]


def screen_of(image: bytes | None, text: str) -> np.ndarray | str:
    """An image comes upright and flattened, as the server read it, within its own limit."""
    return images.decode(image, sys.maxsize) if image else text


def explain(
    question: pb.Question, answer: pb.Answer, response: pb.PredictResponse, records: list[pb.Record]
) -> Explanation:
    own = [record for record in records if record.question_id == question.id]
    lenses = (record.logit_lens.probabilities for record in own if record.HasField("logit_lens"))
    maps = [record for record in own if record.HasField("tensor")]
    return Explanation(
        f"{shortened(response.model, 100)}. {approximation(response)}".strip(),
        question,
        answer,
        np.array([[lens[option.id] for option in question.options] for lens in lenses]),
        {record.layer: to_numpy(record.tensor) for record in maps},
        np.array([maps[0].char_starts, maps[0].char_ends]),
    )
