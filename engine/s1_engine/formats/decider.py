"""decider: the state first, and then each question in a prompt of its own, read by label.

The chat layout puts the same words in a user's turn, and `Answer: (` in the assistant's.
Its maker tokenizes the state and the question apart, which is not how the whole would be.
"""

import functools
import itertools
import re
import string
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from s1_engine.core.content import content_of
from s1_engine.core.errors import LoadError
from s1_engine.core.files import read_json
from s1_engine.core.messages import Question, Request
from s1_engine.core.settings import MODALITIES, Modality
from s1_engine.core.strict_json import dumps
from s1_engine.formats.base import DecisionFormat, Folders, HeadWeights
from s1_engine.formats.config import Config
from s1_engine.formats.decider_config import CONFIG_FILE, DeciderConfig
from s1_engine.formats.heads import LinearHead, label_head
from s1_engine.inputs.chat_template import TEMPLATE_FILES, read_chat_turn
from s1_engine.inputs.mentions import image_names
from s1_engine.inputs.parts import Control, ImageSlot, Parts, Prompt, TemplateText
from s1_engine.inputs.tokenizer import PlainTokenizer
from s1_engine.scheduler.segments import Segment

_CONTEXT, _QUESTION, _ANSWER = "Context:\n", "\n\nQuestion:", "Answer: ("
_IMAGE = Control("<|vision_start|>"), ImageSlot("<|image_pad|>"), Control("<|vision_end|>")
_DEFAULT_QUESTION = "Which answer fits the context?"
_SIDES = ("no", "yes")
_MAX_INLINE_OPTIONS = 10  # With more, each label is a part of its own, so that it is one token.
_MIN_NUMBERED_ITEMS = 8
_LEVEL_NUMBER = re.compile(r"\A\s*-?\d+\s*:\s*")
_NONE = re.compile(r"(none|n/a|none of these)\Z|none of the above")
_FENCE = "\0"  # JSON never holds this raw, so it can enclose what is inserted into a state.


class Decider(DecisionFormat):
    markers: ClassVar[tuple[str, ...]] = (CONFIG_FILE,)
    subfolders = ("vision",)
    max_images = 4
    max_options = 255
    max_state_tokens = 32_768
    max_pixels = 768 * 768

    def __init__(self, folders: Folders) -> None:
        super().__init__(folders)
        self._config = DeciderConfig(self.read_config())
        if self._config.takes_images:
            self.modalities, self.vision_folder = MODALITIES, folders.model / "vision"
        self._turn = None
        if self._config.is_chat:  # An adapter that was saved with a template was trained on that.
            template = folders.find(*TEMPLATE_FILES)
            self._turn = read_chat_turn(template.parent if template else folders.model)
        self._opening = (self._turn.opening,) if self._turn else ()

    def read_config(self) -> Config:
        return Config(path := self.folders.model / CONFIG_FILE, read_json(path))

    def bind(self, tokenizer: PlainTokenizer) -> None:
        """A stock model must be asked in the tokens that it would write itself."""
        super().bind(tokenizer)
        # The state takes every question's first tokens, if the cut after them changes no id.
        self._state_end = (_QUESTION,) if tokenizer.cuts_before_spaces else ()
        self._question_start = "" if self._state_end else _QUESTION
        self.question_tokens_in_state = len(tokenizer.ids(*self._state_end))
        if not self._turn:
            return
        self._turn.check(tokenizer)
        ids, closing = tokenizer.ids, self._turn.closing
        if ids(TemplateText(closing.text + _ANSWER)) != ids(closing, _ANSWER):
            raise LoadError(f"the tokenizer merges the chat template's end with {_ANSWER!r}")
        for label in self._labels[:_MAX_INLINE_OPTIONS]:
            if ids(_ANSWER + label) != ids(_ANSWER, label):
                cause = f"gives the label {label} another token after {_ANSWER!r}"
                raise LoadError(f"the tokenizer {cause}")

    def model_name(self, checkpoint: str, modality: Modality) -> str:
        name = f"decider-{self._config.version}"
        return f"{name}+{checkpoint}" if self.folders.adapter else name

    def preamble(self, modality: Modality) -> Parts:
        return () if modality == "image" else self._opening

    def prompts(self, request: Request) -> list[Prompt]:
        text, insertions = _state(request)
        # Its maker's server puts images before all else, even a chat template.
        images = (*_IMAGE * len(request.images), *self._opening) if request.images else ()
        state = *images, text, *self._state_end
        return [
            Prompt(state, self._segments(question), len(_CONTEXT), insertions)
            for question in request.questions
        ]

    def head(self, weights: HeadWeights) -> LinearHead:
        return label_head(self._labels, self.tokenizer, weights)

    def logits(self, question: Question, outputs: Sequence[np.ndarray]) -> np.ndarray:
        if not self._is_isolated(question):
            count = len(question.options)
            return outputs[0][..., 0, :count] / self._config.temperature(question.type, count)
        # The softmax of each level's log-probability of yes is that probability over their sum.
        against = np.stack([output[..., 0, 0] - output[..., 0, 1] for output in outputs], axis=-1)
        return -np.logaddexp(0, against / self._config.temperature("score", len(_SIDES)))

    def input_tokens(self, question_segments: Sequence[Segment]) -> int:
        """The start that all prompts have in common counts once."""
        columns = zip(*(segment.tokens for segment in question_segments), strict=False)
        common = itertools.takewhile(lambda column: len(set(column)) == 1, columns)
        shared = question_segments[0].state.prompt_tokens + len(list(common))
        return super().input_tokens(question_segments) - shared * (len(question_segments) - 1)

    @functools.cached_property
    def _labels(self) -> list[str]:
        letters = string.ascii_uppercase
        names = [*letters, *map("".join, itertools.product(letters, letters))]
        labels = [name for name in names if len(self.tokenizer.ids(name)) == 1]
        if len(labels) < self.max_options:
            cause = f"only {len(labels)} of A to ZZ are one token"
            raise LoadError(f"the format needs {self.max_options} labels, and {cause}")
        return labels[: self.max_options]

    def _is_isolated(self, question: Question) -> bool:
        return question.type == "score" and self._config.has_isolated_levels

    def _segments(self, question: Question) -> tuple[Parts, ...]:
        asked, options = question.goal or _DEFAULT_QUESTION, question.options
        if self._is_isolated(question):
            levels = (_LEVEL_NUMBER.sub("", option.label) for option in options)
            proposals = (f"{asked}\nProposed answer: {level}" for level in levels)
            fits = (f"{proposal}\nDoes the proposed answer fit?" for proposal in proposals)
            return tuple(self._segment(each, _SIDES) for each in fits)
        if question.type == "score":
            return (self._segment(asked, [f"{n}: {o.label}" for n, o in enumerate(options)]),)
        names = _SIDES if question.type == "noul" else [option.id for option in options]
        texts = [f"{n}: {o.label}" if o.label else n for n, o in zip(names, options, strict=True)]
        if self._config.neutralizes_none:  # These models learned to abstain on seeing such words.
            texts = ["not listed here" if _NONE.match(t.strip().lower()) else t for t in texts]
        return (self._segment(asked, texts),)

    def _segment(self, asked: str, options: Sequence[str]) -> Parts:
        question = f"{self._question_start} {asked}\nOptions:"
        is_inline = len(options) <= _MAX_INLINE_OPTIONS
        lines: list[str] = []
        for label, text in zip(self._labels, options, strict=False):
            lines += "\n(", label, f") {text}"
        if self._turn:
            listed = ["".join(lines)] if is_inline else lines
            return question, *listed, self._turn.closing, _ANSWER
        parts = question, *lines, f"\n{_ANSWER}"
        return ("".join(parts),) if is_inline else parts


def _state(request: Request) -> tuple[str, tuple[range, ...]]:
    """Returns the state's text, and where it has more than the request's."""
    if not request.is_json:
        # Its maker's server takes only images that the state mentions, so it never has no text.
        return _CONTEXT + (request.text or " ".join(image_names(len(request.images)))), ()
    value = content_of(request.text)
    pieces = (_CONTEXT + (value if value == "" else _numbered(value))).split(_FENCE)
    ends = list(itertools.accumulate(map(len, pieces)))
    return "".join(pieces), tuple(map(range, ends[::2], ends[1::2]))


def _numbered(value: Any) -> str:
    """Writes JSON in which each item of a long array has its index, so that none is counted."""
    if isinstance(value, dict):
        members = (f"{dumps(key)}: {_numbered(item)}" for key, item in value.items())
        return "{" + ", ".join(members) + "}"
    if not isinstance(value, list):
        return dumps(value)
    is_long = len(value) >= _MIN_NUMBERED_ITEMS
    items = itertools.starmap(_indexed, enumerate(value)) if is_long else map(_numbered, value)
    return "[" + ", ".join(items) + "]"


def _indexed(index: int, item: Any) -> str:
    if not isinstance(item, dict):
        opening = f'{_FENCE}{{"_index": {index}, "value": {_FENCE}'
        return f"{opening}{_numbered(item)}{_FENCE}}}{_FENCE}"
    if "_index" in item:  # An item's own index stays, and moves to the front.
        return _numbered({"_index": None} | item)
    return f'{{{_FENCE}"_index": {index}{", " if item else ""}{_FENCE}{_numbered(item)[1:]}'
