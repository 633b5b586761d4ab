"""Cua-S1: the exact bytes that its adapters were trained on.

Every cut falls where the tokenizer starts a new word whatever the user's text, so tokenizing the
parts apart gives the ids of the whole prompt.
"""

import math
from collections.abc import Sequence

from s1.v1 import decision_pb2 as pb
from s1_engine.core import strict_json
from s1_engine.core.errors import InvalidRequest, OverLimit
from s1_engine.core.messages import Option, Question, Request
from s1_engine.core.settings import Modality
from s1_engine.formats.base import Folders
from s1_engine.formats.lettered import ADAPTER_FOLDERS, LetteredFormat, lettered
from s1_engine.inputs.parts import Control, ImageSlot, Parts, Prompt

_SYSTEM = (
    "You are a one-pass computer-use decision model. You are shown the current state of a "
    "screen and a fixed, closed list of candidate (element, action) options, each given a "
    "single letter. Choose exactly one option: the single best next action to take. Answer "
    "with ONLY that option's letter -- no words, no punctuation, no explanation."
)
_START, _END = Control("<|im_start|>"), Control("<|im_end|>")
_IMAGE_STATE = ImageSlot("<|image_pad|>"), Control("<|vision_end|>")
_CLOSING = _END, "\n", _START, "assistant\n", Control("<think>"), "\n"


class Cua(LetteredFormat):
    alias = "cua-s1-4b-0.2"

    @classmethod
    def recognises(cls, folders: Folders) -> bool:
        root = folders.adapter
        return any(root and (root / name).is_dir() for name in ADAPTER_FOLDERS.values())

    def preamble(self, modality: Modality) -> Parts:
        opening = (_START, f"system\n{_SYSTEM}", _END, "\n", _START, "user\n")
        return (*opening, Control("<|vision_start|>")) if modality == "image" else opening

    def check(self, request: Request, limits: pb.Limits) -> None:
        super().check(request, limits)
        if request.images and request.own_text:
            cause = "both are set, and Cua-S1 takes no text beside an image"
            cause += '; let the state be just the image, or {"image": IMAGE}'
            raise InvalidRequest(f"{request.images[0].field}, {request.text_field}", cause)
        # A small request can spell out to huge prompts, since the goal precedes these fields.
        copies = len(request.questions if request.images else {q.goal for q in request.questions})
        expanded = copies * len((request.own_text + request.app + request.task_family).encode())
        if expanded > limits.max_expanded_text_bytes:
            raise OverLimit(
                "text, app, task_family",
                f"come to {expanded} bytes in the {copies} prompts that do not share them",
                "max_expanded_text_bytes",
                limits.max_expanded_text_bytes,
            )

    def prompts(self, request: Request) -> list[Prompt]:
        tasks = {goal: _task(request, goal) for goal in {q.goal for q in request.questions}}
        if request.images:
            attached = "The current screenshot is attached.\n\n"
            return [
                Prompt(_IMAGE_STATE, ((tasks[q.goal] + attached + _options(q), *_CLOSING),))
                for q in request.questions
            ]
        openings = {goal: f"{task}Accessibility tree:\n" for goal, task in tasks.items()}
        states = {goal: (f"{opening}{request.text}\n\n",) for goal, opening in openings.items()}
        return [
            Prompt(states[q.goal], ((_options(q), *_CLOSING),), len(openings[q.goal]))
            for q in request.questions
        ]

    def confidence(self, question: Question, probabilities: Sequence[float]) -> float:
        """A choice's is that of Cua-S1's own worker, for which its users have set thresholds."""
        if question.type != "choice":
            return super().confidence(question, probabilities)
        entropy = -math.fsum(p * math.log(p) for p in probabilities if p)
        return max(0.0, 1 - entropy / math.log(len(probabilities)))


def _task(request: Request, goal: str) -> str:
    app = request.app or "Cua Driver"
    task_family = request.task_family or "closed-candidate decision"
    opening = f"Goal: {goal}\n\n" if goal else ""
    return f"{opening}App: {app}\nTask family: {task_family}\n\n"


def _options(question: Question) -> str:
    lines = "\n".join(_option_line(letter, option) for letter, option in lettered(question))
    return f"Options:\n{lines}\n\nAnswer with a single letter."


def _option_line(letter: str, option: Option) -> str:
    label = strict_json.dumps(option.label)
    line = f"{letter}. {option.role or 'Decision'} {label} -> {option.action or 'select'}"
    if option.action == "fill" and option.entity_id:
        line += f" (with entity '{option.entity_id}')"
    return line
