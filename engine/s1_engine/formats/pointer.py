"""What Kev and Strands Decider share: a pointer head, and structured content that is indented.

An option's logit is the key of its last token times the query of the prompt's last token.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch

from s1.v1 import decision_pb2 as pb
from s1_engine.core import strict_json
from s1_engine.core.content import content_of
from s1_engine.core.errors import LoadError, OverLimit
from s1_engine.core.messages import Question, Request
from s1_engine.formats.base import DecisionFormat, HeadWeights
from s1_engine.formats.heads import PointerHead
from s1_engine.scheduler.segments import Segment

INDENT = "  "


class PointerFormat(DecisionFormat):
    max_options = 255
    max_step_reads = max_options + 1
    has_layer_norm: ClassVar[bool] = False
    pointer_dim: int
    temperatures: dict[str, float]  # The key is a question's type.

    def marker(self) -> Path:
        """`--adapter` may hold it too, and then `--model` stands in for the base that it names."""
        if not (path := self.folders.find(*self.markers)):
            raise LoadError(f"{self.folders.model} lacks {self.markers[0]}")
        return path

    def check(self, request: Request, limits: pb.Limits) -> None:
        """Deeply nested JSON grows a hundredfold when it is indented."""
        super().check(request, limits)
        size = 0
        for text in request.json_texts:
            for depth, level in enumerate(strict_json.levels(content_of(text)), 1):
                size += depth * len(INDENT) * (len(level) + sum(map(len, level)))
        if size > (limit := limits.max_expanded_text_bytes):
            fields, amount = f"{request.text_field}, questions", f"are indented by {size} bytes"
            raise OverLimit(fields, amount, "max_expanded_text_bytes", limit)

    def head_shapes(self, width: int) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for name in "qk":
            shapes[f"{name}.weight"] = self.pointer_dim, width
            shapes[f"{name}.bias"] = (self.pointer_dim,)
        if self.has_layer_norm:
            shapes["norm.weight"] = shapes["norm.bias"] = (width,)
        return shapes

    def head(self, weights: HeadWeights) -> PointerHead:
        own = weights.own
        weight = torch.cat([own["q.weight"], own["k.weight"]])
        bias = torch.cat([own["q.bias"], own["k.bias"]])
        layer_norm = (own["norm.weight"], own["norm.bias"]) if self.has_layer_norm else None
        return PointerHead(weight, bias, layer_norm)

    def logits(self, question: Question, outputs: Sequence[np.ndarray]) -> np.ndarray:
        [rows], dim = outputs, self.pointer_dim
        # Unlike a matmul, this sums in one order however the rows lie in memory.
        products = (rows[..., :-1, dim:] * rows[..., -1:, :dim]).sum(-1)
        return products / (math.sqrt(dim) * self.temperatures[question.type])

    def input_tokens(self, question_segments: Sequence[Segment]) -> int:
        """The state counts once."""
        state = question_segments[0].state
        return state.prompt_tokens + sum(len(segment.tokens) for segment in question_segments)
