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


class Explanation:
    def __init__(
        self, response: pb.PredictResponse, question: pb.Question, records: list[pb.Record]
    ) -> None:
        self.caption = f"{shortened(response.model, 100)}. {sparse_warning(response)}".strip()
        self.question = question
        [self.answer] = (each for each in response.answers if each.question_id == question.id)
        own = [record for record in records if record.question_id == question.id]
        lenses = [r.logit_lens.probabilities for r in own if r.HasField("logit_lens")]
        # This holds the logit lens's probabilities, as [layers, options].
        self.by_layer = np.array([[lens[o.id] for o in question.options] for lens in lenses])
        maps = [record for record in own if record.HasField("tensor")]
        self.maps = {record.layer: to_numpy(record.tensor) for record in maps}
        self.attention = np.mean(list(self.maps.values()), axis=0)
        self._char_spans = maps[0].char_starts, maps[0].char_ends

    def top_lines(self, text: str) -> list[Line]:
        """Ranks lines by attention. A token belongs to the line of its first visible character."""
        line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        lines, shares = text.split("\n"), np.zeros(len(line_starts))
        for start, end, weight in zip(*self._char_spans, self.attention, strict=True):
            if end > start:
                anchor = end - len(text[start:end].lstrip() or text[start:end])
                shares[np.searchsorted(line_starts, anchor, "right") - 1] += weight
        ranked = (n for n in np.argsort(-shares, kind="stable").tolist() if shares[n] > 0)
        listed = [Line(n + 1, lines[n].strip(), shares[n]) for n in ranked if lines[n].strip()]
        return listed[:TOP_LINES]
