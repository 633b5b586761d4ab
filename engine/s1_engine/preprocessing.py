"""Turns a request into a job. Runs on the event loop, and hands what is heavy to a worker."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from s1_engine.core.messages import Request, Size
from s1_engine.core.settings import Limits, Modality
from s1_engine.core.workers import Workers
from s1_engine.inputs import images, token_limits
from s1_engine.inputs.pictures import Picture
from s1_engine.inputs.states import State, States, digest
from s1_engine.inputs.tokenizer import Parts, PlainTokenizer, spell
from s1_engine.models.architecture import Family
from s1_engine.scheduler.segments import Job, Segment

_Result = TypeVar("_Result")

# Either takes about a millisecond at most, of which waking a worker and being woken would be much.
_LIGHT_CHARACTERS = 4096  # To tokenize.
_LIGHT_BYTES = 1 << 20  # To hash.


class Preprocessor:
    def __init__(
        self,
        family: Family,
        tokenizer: PlainTokenizer,
        preambles: dict[Modality, Segment],
        limits: Limits,
        workers: Workers,
        decoders: Workers,
    ) -> None:
        self._family, self._tokenizer, self._preambles = family, tokenizer, preambles
        self._limits, self._workers, self._decoders = limits, workers, decoders
        self._states = States()
        prompt = family.prompt
        [[self._image_id, self._image_end_id]] = tokenizer.encode(
            [(prompt.image_token, prompt.image_end)]
        )

    async def build(self, request: Request) -> tuple[Job, Size | None]:
        """Also gives an image's size as sent."""
        states, questions = await (self._read_image if request.image else self._read_text)(request)
        job = self._tree(request, states, questions)
        sparsity = request.sparsity
        # A budget that covers every page gives dense attention's bits, which a graph gives sooner.
        if sparsity and sparsity.page_budget >= job.exact_page_budget(sparsity):
            sparsity = None
        for segment in job.segments:
            segment.sparsity = sparsity
        if not request.skip_cache:
            for state, question in zip(states, job.answer_segments, strict=True):
                # How its questions attend makes no difference to a state.
                question.state.key = state, sparsity and sparsity._replace(dense_questions=False)
        return job, states[0].size_sent

    def characters(self, request: Request) -> dict[str, np.ndarray]:
        """By question id, the part of `request.text` in each token of its state: [tokens, 2]."""
        prompt, length = self._family.prompt, len(request.text)
        states = self._text_states(request)
        distinct = list(set(states.values()))
        in_text = {
            state: (offsets - (len(state) - len(prompt.after_text) - length)).clip(0, length)
            for state, offsets in zip(distinct, self._tokenizer.offsets(distinct), strict=True)
        }
        return {question.id: in_text[states[question.goal]] for question in request.questions}

    async def _read_text(self, request: Request) -> tuple[list[State], list[tuple[int, ...]]]:
        texts = self._text_states(request)
        keys = {
            text: None if request.skip_cache else digest(request.tenant, "text", text.encode())
            for text in set(texts.values())
        }
        states = {text: state for text, key in keys.items() if (state := self._states.find(key))}
        new = [text for text in keys if text not in states]
        ids = await self._tokenize(request, new)
        for text, tokens in zip(new, ids, strict=False):
            states[text] = self._states.add(keys[text], State(tokens))
        return [states[texts[question.goal]] for question in request.questions], ids[len(new) :]

    async def _read_image(self, request: Request) -> tuple[list[State], list[tuple[int, ...]]]:
        """The questions are tokenized while a worker decodes."""
        key = None
        if not request.skip_cache:
            is_light, kind = len(request.image) <= _LIGHT_BYTES, f"image {request.rgb_size}"
            key = await self._call(is_light, digest, request.tenant, kind, request.image)
        if state := self._states.find(key):
            questions = await self._tokenize(request, [])
        else:
            decoding = self._decoders.submit(self._decode, key, request)
            try:
                if self._decoders.is_backed_up:
                    sent = request.image, self._limits.max_sent_pixels, request.rgb_size
                    await self._call(False, images.check_header, *sent)
                questions = await self._tokenize(request, [])
                state = await asyncio.wrap_future(decoding)
            finally:
                decoding.cancel()
        return [state] * len(questions), questions

    def _decode(self, key: bytes | None, request: Request) -> State:
        with self._states.reading(key):
            if state := self._states.find(key):
                return state
            sent = images.decode(request.image, self._limits.max_sent_pixels, request.rgb_size)
            pixels = np.ascontiguousarray(self._family.resize(sent))
            side = self._family.patch * self._family.merge
            image = Picture(pixels, Size(pixels.shape[1] // side, pixels.shape[0] // side))
            tokens = (self._image_id,) * image.num_tokens + (self._image_end_id,)
            return self._states.add(key, State(tokens, image, Size(*sent.shape[1::-1])))

    async def _tokenize(self, request: Request, states: list[str]) -> list[tuple[int, ...]]:
        """The ids of these states, and then of each question."""
        questions = [self._family.prompt.question(request, q) for q in request.questions]
        pieces = [*((text,) for text in states), *questions]
        characters = sum(len(spell(parts)) for parts in set(pieces))
        if characters > token_limits.EARLY_COUNT_CHARACTERS:
            await self._call(False, self._check_early, request, questions)
        is_light, encode = characters <= _LIGHT_CHARACTERS, self._tokenizer.encode
        return await self._call(is_light, encode, pieces, not is_light, request.tenant)

    def _check_early(self, request: Request, prompts: list[Parts]) -> None:
        if request.text:
            states = self._text_states(request)
            pairs = zip(request.questions, prompts, strict=True)
            prompts = [(states[question.goal], *parts) for question, parts in pairs]
        token_limits.check_early(request, prompts, self._tokenizer, self._limits)

    def _text_states(self, request: Request) -> dict[str, str]:
        """By goal."""
        prompt, by_goal = self._family.prompt, {q.goal: q for q in request.questions}
        return {goal: prompt.text_state(request, question) for goal, question in by_goal.items()}

    async def _call(self, is_light: bool, function: Callable[..., _Result], *args: Any) -> _Result:
        if is_light:
            return function(*args)
        return await asyncio.wrap_future(self._workers.submit(function, *args))

    def _tree(self, request: Request, states: list[State], questions: list[tuple[int, ...]]) -> Job:
        preamble = self._preambles[request.modality]
        parents = {s: Segment(s.tokens, preamble, s.image) for s in dict.fromkeys(states)}
        below: dict[State, dict[tuple[int, ...], Segment]] = {state: {} for state in parents}
        answer_segments = []
        for index, (state, tokens) in enumerate(zip(states, questions, strict=True)):
            fresh = Segment(tokens, parents[state], is_question=True)
            token_limits.check_prompt(request, index, fresh.prompt_tokens, self._limits)
            answer_segments.append(below[state].setdefault(tokens, fresh))
        segments = [s for state in parents for s in (parents[state], *below[state].values())]
        token_limits.check_total(request, sum(len(s.tokens) for s in segments), self._limits)
        return Job(request.modality, segments, answer_segments)
