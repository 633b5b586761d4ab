"""Gathers one question's records into the data that `s1 explain` shows."""

import bisect
import re
from typing import NamedTuple

import numpy as np

from s1.v1 import decision_pb2 as pb
from s1_client import to_numpy
from s1_engine.core.messages import Question
from s1_server.cli.terminal import option_labels, shortened, sparse_warning

CAVEAT = "Attention shows where the model looked. It does not prove why it answered."
TOP_LINES = 10
_LINE = re.compile(r"[^\n]*\n?")
# A structured state is one line, so it is cut after each comma that is outside a string.
_JSON_ITEM = re.compile(r'(?:"(?:[^"\\]|\\.)*+"|[^",])++,?')


class Line(NamedTuple):
    name: str  # This is "line 1", or in a structured state "item 1".
    text: str
    share: float  # This fraction of the answer position's attention goes to the line.


class Explanation:
    def __init__(
        self,
        response: pb.PredictResponse,
        question: Question,
        records: list[pb.Record],
        image: int,
    ) -> None:
        """`image` picks one of the request's images, and is 0 if it has none."""
        self.caption = f"{shortened(response.model, 100)}. {sparse_warning(response)}".strip()
        self.question, self.labels = question, option_labels(question)
        [self.answer] = (each for each in response.answers if each.question_id == question.id)
        own = [record for record in records if record.question_id == question.id]
        lenses = [r.logit_lens.probabilities for r in own if r.HasField("logit_lens")]
        # This holds the logit lens's probabilities, as [layers, options].
        self.by_layer = np.array([[lens[id] for id in self.labels] for lens in lenses])
        maps = [r for r in own if r.HasField("tensor") and r.image_index == image]
        # A question of several prompts has a map for each, and they are averaged.
        self.maps = {
            layer: np.mean([to_numpy(r.tensor) for r in maps if r.layer == layer], axis=0)
            for layer in sorted({record.layer for record in maps})
        }
        self.attention = np.mean(list(self.maps.values()), axis=0)
        self._char_spans = maps[0].char_starts, maps[0].char_ends

    def top_lines(self, text: str, is_json: bool) -> list[Line]:
        """Ranks lines by attention. A token belongs to the line of its first visible character."""
        found = list((_JSON_ITEM if is_json else _LINE).finditer(text))
        starts, shares = [match.start() for match in found], np.zeros(len(found))
        for start, end, weight in zip(*self._char_spans, self.attention, strict=True):
            if end > start:
                anchor = end - len(text[start:end].lstrip() or text[start:end])
                shares[bisect.bisect_right(starts, anchor) - 1] += weight
        ranked = (n for n in np.argsort(-shares, kind="stable").tolist() if shares[n] > 0)
        kind = "item" if is_json else "line"
        lines = (Line(f"{kind} {n + 1}", found[n][0].strip(), shares[n]) for n in ranked)
        return [line for line in lines if line.text][:TOP_LINES]
