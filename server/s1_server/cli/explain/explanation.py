"""Gathers one question's records into the data that `s1 explain` shows."""

import re
from typing import NamedTuple

import numpy as np

from s1.v1 import decision_pb2 as pb
from s1_client import to_numpy
from s1_server.cli.terminal import shortened, sparse_warning

CAVEAT = "Attention shows where the model looked. It does not prove why it answered."
TOP_LINES = 10


class Line(NamedTuple):
    number: int  # Lines count from 1.
    text: str
    share: float  # This fraction of the answer position's attention goes to the line.


class Explanation(NamedTuple):
    caption: str  # This names the model, and warns if attention was sparse.
    question: pb.Question
    answer: pb.Answer
    by_layer: np.ndarray  # [layers, options]: the logit lens's probabilities
    maps: dict[int, np.ndarray]  # Each attention layer has one map.
    char_spans: np.ndarray  # [2, tokens]: where each token starts and ends in a text screen

    @property
    def attention(self) -> np.ndarray:
        return np.mean(list(self.maps.values()), axis=0)

    def top_lines(self, text: str) -> list[Line]:
        """Ranks lines by attention. A token belongs to the line of its first visible character."""
        line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        lines, shares = text.split("\n"), np.zeros(len(line_starts))
        for start, end, weight in zip(*self.char_spans.tolist(), self.attention, strict=True):
            if end > start:
                anchor = end - len(text[start:end].lstrip() or text[start:end])
                shares[np.searchsorted(line_starts, anchor, "right") - 1] += weight
        ranked = (n for n in np.argsort(-shares, kind="stable").tolist() if shares[n] > 0)
        listed = [Line(n + 1, lines[n].strip(), shares[n]) for n in ranked if lines[n].strip()]
        return listed[:TOP_LINES]


def explain(
    question: pb.Question, answer: pb.Answer, response: pb.PredictResponse, records: list[pb.Record]
) -> Explanation:
    selected = [record for record in records if record.question_id == question.id]
    lenses = (
        record.logit_lens.probabilities for record in selected if record.HasField("logit_lens")
    )
    maps = [record for record in selected if record.HasField("tensor")]
    return Explanation(
        f"{shortened(response.model, 100)}. {sparse_warning(response)}".strip(),
        question,
        answer,
        np.array([[lens[option.id] for option in question.options] for lens in lenses]),
        {record.layer: to_numpy(record.tensor) for record in maps},
        np.array([maps[0].char_starts, maps[0].char_ends]),
    )
