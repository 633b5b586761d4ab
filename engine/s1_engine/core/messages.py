"""A request as the engine holds it. `protos/s1/v1/decision.proto` documents the fields.

Only requests are copied out of the protocol's messages, since reading a message's field copies it
anew each time. Answers, records and counts are made as those messages in the first place.
"""

import copy
import functools
from dataclasses import dataclass
from typing import NamedTuple

from s1.v1 import decision_pb2 as pb
from s1_engine.core.settings import Modality


class Option(NamedTuple):
    id: str
    label: str = ""
    role: str = ""
    action: str = ""
    entity_id: str = ""


class Question(NamedTuple):
    id: str
    goal: str
    options: tuple[Option, ...]

    @classmethod
    def of(cls, message: pb.Question) -> "Question":
        options = (Option(o.id, o.label, o.role, o.action, o.entity_id) for o in message.options)
        return cls(message.id, message.goal, tuple(options))

    def texts(self) -> list[str]:
        return [self.id, self.goal, *(text for option in self.options for text in option)]


class Sparsity(NamedTuple):
    page_budget: int
    page_scorer: pb.PageScorer
    dense_questions: bool = False


class Size(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True)
class Request:
    questions: tuple[Question, ...]
    image: bytes = b""
    text: str = ""
    app: str = ""
    task_family: str = ""
    id: str = ""
    capture: pb.Capture | None = None
    sparsity: Sparsity | None = None
    skip_cache: bool = False
    rgb_size: Size | None = None
    tenant: str = ""  # Tenants share no cached work.

    @classmethod
    def of(cls, message: pb.PredictRequest, tenant: str = "") -> "Request":
        """Keeps no part of `message`, since any part would keep all of its memory."""
        sparsity = Sparsity(message.page_budget, message.page_scorer, message.dense_questions)
        size = Size(message.rgb_size.width, message.rgb_size.height)
        return cls(
            tuple(map(Question.of, message.questions)),
            message.image,
            message.text,
            message.app,
            message.task_family,
            message.request_id,
            copy.deepcopy(message.capture) if message.HasField("capture") else None,
            sparsity if any(sparsity) else None,
            message.skip_cache,
            size if message.HasField("rgb_size") else None,
            tenant,
        )

    @property
    def modality(self) -> Modality:
        return "image" if self.image else "text"


@dataclass(frozen=True)
class ModelShape:
    layer_types: tuple[pb.LayerType, ...]
    width: int
    dtype: str
    row_bytes: int  # This is the size of one token's hidden state.

    @functools.cached_property
    def attention_layers(self) -> frozenset[int]:
        types = enumerate(self.layer_types)
        return frozenset(layer for layer, kind in types if kind == pb.LAYER_TYPE_ATTENTION)
