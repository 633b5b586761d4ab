"""Builds a request's tree of segments, in which whatever its questions share stands once."""

import threading
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from s1_engine.errors import InvalidRequest
from s1_engine.inputs import images, patches
from s1_engine.inputs.patches import Patches
from s1_engine.inputs.tokens import PlainTokenizer, spell
from s1_engine.messages import Request, Size, Sparsity
from s1_engine.models.family import Family
from s1_engine.settings import Limits, Modality
from s1_engine.steps.scheduler import Segment


class Screenshot(NamedTuple):
    patches: Patches
    size_sent: Size


class PromptIds(NamedTuple):
    state: tuple[int, ...]  # Empty with an image, whose rows are known only once it is decoded.
    question: tuple[int, ...]


@dataclass(frozen=True)
class Job:
    modality: Modality
    segments: list[Segment]  # Each state, followed by its questions.
    answer_segments: list[Segment]  # One for each question of the request; equal ones repeat.
    abandoned: threading.Event = field(default_factory=threading.Event)  # Nobody waits for it.

    def exact_page_budget(self, sparsity: Sparsity) -> int:
        """The least that would leave no page out."""
        held_to_it = (s for s in self.segments if not (s.is_question and sparsity.dense_questions))
        return max(segment.prompt_pages for segment in held_to_it)


class JobBuilder:
    """`read_image` and `tokenize` are independent, so a request runs them side by side."""

    def __init__(
        self,
        family: Family,
        tokenizer: PlainTokenizer,
        preambles: dict[Modality, Segment],
        limits: Limits,
    ) -> None:
        self._family = family
        self._tokenizer = tokenizer
        self._preambles = preambles
        self._limits = limits
        prompt = family.prompt
        [[self._image_id, self._image_end_id]] = tokenizer.encode(
            [(prompt.image_token, prompt.image_end)]
        )

    def read_image(self, data: bytes) -> Screenshot:
        picture = images.decode(data, self._limits.max_sent_pixels)
        height, width, _ = picture.shape
        seen = patches.cut(self._family.resize(picture), self._family.patch, self._family.merge)
        return Screenshot(seen, Size(width, height))

    def tokenize(self, request: Request) -> list[PromptIds]:
        prompt = self._family.prompt
        pieces = []
        for question in request.questions:
            pieces.append(prompt.text_state(request, question) if request.text else ())
            pieces.append(prompt.question(request, question))
        distinct = list(dict.fromkeys(pieces))
        ids = dict(zip(distinct, map(tuple, self._tokenizer.encode(distinct)), strict=True))
        return [PromptIds(ids[s], ids[q]) for s, q in zip(pieces[::2], pieces[1::2], strict=True)]

    def characters(self, request: Request) -> dict[str, np.ndarray]:
        """By question id, the part of `request.text` in each token of its state: [tokens, 2]."""
        prompt, length = self._family.prompt, len(request.text)
        states = {q.id: spell(prompt.text_state(request, q)) for q in request.questions}
        distinct = list(set(states.values()))
        in_text = {
            state: (offsets - (len(state) - len(prompt.after_text) - length)).clip(0, length)
            for state, offsets in zip(distinct, self._tokenizer.offsets(distinct), strict=True)
        }
        return {question_id: in_text[state] for question_id, state in states.items()}

    def build(
        self, prompts: list[PromptIds], image: Patches | None, sparsity: Sparsity | None = None
    ) -> Job:
        modality: Modality = "image" if image else "text"
        image_ids = (self._image_id,) * image.num_tokens + (self._image_end_id,) if image else ()
        states: dict[tuple[int, ...], Segment] = {}
        questions: dict[Segment, dict[tuple[int, ...], Segment]] = {}
        answer_segments = []
        for index, ids in enumerate(prompts):
            fresh = Segment(image_ids or ids.state, self._preambles[modality], image=image)
            state = states.setdefault(ids.state, fresh)
            fresh = Segment(ids.question, state, is_question=True)
            question = questions.setdefault(state, {}).setdefault(ids.question, fresh)
            if question.prompt_tokens > self._limits.max_prompt_tokens:
                raise InvalidRequest(
                    f"{modality}, questions[{index}]",
                    f"make a prompt of {question.prompt_tokens} tokens; "
                    f"the limit is {self._limits.max_prompt_tokens}",
                )
            answer_segments.append(question)
        segments = [s for state, below in questions.items() for s in (state, *below.values())]
        job = Job(modality, segments, answer_segments)
        # A budget that covers every page gives dense attention's bits, which a graph gives sooner.
        if sparsity and sparsity.page_budget < job.exact_page_budget(sparsity):
            for segment in segments:
                segment.sparsity = sparsity
        return job
