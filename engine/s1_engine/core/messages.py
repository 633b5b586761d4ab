"""A request as the engine holds it. `protos/s1/v1/decision.proto` documents the fields.

Only requests are copied out of the protocol's messages, since reading a message's field copies it
anew each time. Answers, records and counts are made as those messages in the first place.
"""

import copy
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from s1.v1 import decision_pb2 as pb
from s1_engine.core.content import EMPTY_STRING, JsonText, parse_json_field
from s1_engine.core.errors import InvalidRequest
from s1_engine.core.settings import Modality

QUESTION_TYPES = ("choice", "noul", "score")
NOUL_SIDES = ("false", "true")  # These are the ids of a noul's options, in order.


class Option(NamedTuple):
    id: str
    label: str = ""
    role: str = ""
    action: str = ""
    entity_id: str = ""
    element_id: str = ""


class Question(NamedTuple):
    """A noul has an option for each side. A score has one for each level, with it as the label."""

    id: str
    goal: str
    options: tuple[Option, ...]
    type: str = "choice"
    absent_sides: tuple[str, ...] = ()  # The request has left out these sides of a noul.

    @classmethod
    def of(cls, message: pb.Question, field: str) -> "Question":
        goal, type, options = message.goal, message.type or "choice", []
        if message.goal_json:
            goal = parse_json_field(goal, message.goal_json, f"{field}.goal", f"{field}.goal_json")
        for index, o in enumerate(message.options):
            if o.label_json:
                own = f"{field}.options[{index}].label"
                label = parse_json_field(o.label, o.label_json, own, f"{own}_json")
            else:
                label = o.label or (o.id if type == "score" else "")
            options.append(Option(o.id, label, o.role, o.action, o.entity_id, o.element_id))
        if type != "noul":
            return cls(message.id, goal, tuple(options), type)
        absent = tuple(sorted(set(NOUL_SIDES).difference(option.id for option in options)))
        return cls(message.id, goal, tuple(sorted([*options, *map(Option, absent)])), type, absent)

    def message(self) -> pb.Question:
        message = pb.Question(id=self.id, type=self.type, **_text_or_json("goal", self.goal))
        for option in (option for option in self.options if option.id not in self.absent_sides):
            fields = option._asdict()
            label = fields.pop("label") or (EMPTY_STRING if self.type == "score" else "")
            message.options.add(**fields, **_text_or_json("label", label))
        return message

    def texts(self) -> list[str]:
        return [self.id, self.goal, *chain.from_iterable(self.options)]


class Sparsity(NamedTuple):
    page_budget: int
    page_scorer: pb.PageScorer
    dense_questions: bool


class Size(NamedTuple):
    width: int
    height: int


class Image(NamedTuple):
    data: bytes
    rgb_size: Size | None = None
    reference: str = ""
    field: str = "image"  # Errors call it this.
    number: int = 0  # This is its index among the images as they were sent.


@dataclass(frozen=True)
class Request:
    questions: tuple[Question, ...]
    images: tuple[Image, ...] = ()  # Once the request is accepted, they are in the prompt's order.
    text: str = ""
    app: str = ""
    task_family: str = ""
    id: str = ""
    capture: pb.Capture | None = None
    sparsity: Sparsity | None = None
    skip_cache: bool = False
    tags: Mapping[str, str] = field(default_factory=dict)
    tenant: str = ""  # Tenants share no cached work.
    caller: str = ""  # Callers share the engine equally.
    timeout: float = math.inf  # The caller waits this many seconds from when an engine gets it.
    is_only_mentions: bool = False  # The text says nothing but that there are images.

    @classmethod
    def of(cls, message: pb.PredictRequest) -> "Request":
        """Keeps no part of `message`, since any part would keep all of its memory."""
        return cls(
            tuple(Question.of(each, f"questions[{n}]") for n, each in enumerate(message.questions)),
            _images(message),
            _state(message),
            message.app,
            message.task_family,
            message.request_id,
            copy.deepcopy(message.capture) if message.HasField("capture") else None,
            _sparsity(message),
            message.skip_cache,
            dict(message.tags),
        )

    def message(self) -> pb.PredictRequest:
        """Returns a message that `of` reads as this request."""
        message = pb.PredictRequest(
            request_id=self.id,
            questions=[question.message() for question in self.questions],
            app=self.app,
            task_family=self.task_family,
            capture=self.capture,
            skip_cache=self.skip_cache,
            tags=self.tags,
            **(self.sparsity._asdict() if self.sparsity else {}),
        )
        setattr(message, self.text_field, self.text)
        for data, size, reference, *_ in self.images:
            message.images.add(data=data, rgb_size=size and size._asdict(), reference=reference)
        return message

    @property
    def modality(self) -> Modality:
        return "image" if self.images else "text"

    @property
    def is_json(self) -> bool:
        return isinstance(self.text, JsonText)

    @property
    def text_field(self) -> str:
        return "state_json" if self.is_json else "text"

    @property
    def is_state_empty(self) -> bool:
        return self.is_json and self.text in ('""', "{}", "[]")

    @property
    def own_text(self) -> str:
        """Returns what the state says besides its images."""
        return "" if self.is_only_mentions else self.text

    @functools.cached_property
    def json_texts(self) -> list[JsonText]:
        """Lists the state, instructions and descriptions that are structured."""
        texts = [self.text, *(question.goal for question in self.questions)]
        texts += [option.label for question in self.questions for option in question.options]
        return [text for text in texts if isinstance(text, JsonText)]


def _text_or_json(name: str, text: str) -> dict[str, Any]:
    return {f"{name}_json" if isinstance(text, JsonText) else name: text}


def _state(message: pb.PredictRequest) -> str:
    if not message.state_json:
        return message.text
    return parse_json_field(message.text, message.state_json, "text", "state_json") or EMPTY_STRING


def _sparsity(message: pb.PredictRequest) -> Sparsity | None:
    if not (message.page_budget or message.page_scorer or message.dense_questions):
        return None
    dense_questions = message.dense_questions or not message.HasField("dense_questions")
    return Sparsity(message.page_budget, message.page_scorer, dense_questions)


def _images(message: pb.PredictRequest) -> tuple[Image, ...]:
    def size(holder: pb.PredictRequest | pb.Image) -> Size | None:
        rgb = holder.rgb_size
        return Size(rgb.width, rgb.height) if holder.HasField("rgb_size") else None

    images = [Image(data, size(message))] if (data := message.image) else []
    if size(message) and not images:
        raise InvalidRequest("rgb_size", "is set, but image is not")
    for index, each in enumerate(message.images):
        images.append(Image(each.data, size(each), each.reference, f"images[{index}]", len(images)))
    return tuple(images)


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
