"""Turns a request into a job. It runs on the event loop, and hands what is heavy to a worker."""

import asyncio
import secrets
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from s1_engine.core.messages import Image, Request, Sparsity
from s1_engine.core.settings import Modality
from s1_engine.core.workers import Workers
from s1_engine.image_loading import ImageLoader
from s1_engine.inputs import token_limits
from s1_engine.inputs.alignment import text_offsets
from s1_engine.inputs.hashing import digest
from s1_engine.inputs.parts import Parts, Prompt, plain_texts, spell
from s1_engine.inputs.patches import PlacedImage, ResizedImage
from s1_engine.inputs.tokenizer import Encoded
from s1_engine.loading.startup import Frontend
from s1_engine.scheduler.prefixes import Prefixes
from s1_engine.scheduler.segments import Job, Segment
from s1_kernels.tables import PAGE

_Result = TypeVar("_Result")

# Tokenizing or hashing this much takes about a millisecond, too little to wake a worker for.
_LIGHT_CHARACTERS = 4096
_LIGHT_BYTES = 1 << 20
_LIGHT_TOKENS = 1 << 15
_MAX_KNOWN_CHARACTERS = 1 << 18


@dataclass(frozen=True, eq=False)
class State:
    """A state's tokens and pixels. The prefix cache's keys refer to one, and keep it alive."""

    tokens: Sequence[int]
    images: Sequence[PlacedImage]
    image_keys: Sequence[bytes]
    _prefixes: dict[Hashable, Prefixes] = field(default_factory=dict)  # It has the latest scope's.

    @classmethod
    def of(cls, encoded: Encoded, images: Sequence[ResizedImage], keys: Sequence[bytes]) -> "State":
        if not images:
            return cls(encoded.ids, (), ())
        tokens, placed = list(encoded.ids), []
        for slot, image in zip(encoded.image_slots, images, strict=True):
            start = slot + len(tokens) - len(encoded.ids)
            tokens[start : start + 1] *= image.num_tokens
            placed.append(PlacedImage(start, image))
        return cls(tokens, placed, keys)

    def prefixes(self, scope: tuple[str, str, Modality, Sparsity | None]) -> Prefixes:
        """`scope` has the tenant, the weights' name, what picks the preamble, and the sparsity."""
        if not (own := self._prefixes.get(scope)):  # Another thread may clear it at any time.
            own = Prefixes.of(repr(scope).encode(), self.tokens, self.images, self.image_keys)
            self._prefixes.clear()
            self._prefixes[scope] = own
        return own


class Preprocessor:
    def __init__(self, frontend: Frontend, workers: Workers, image_workers: Workers) -> None:
        self._frontend, self._workers = frontend, workers
        self._images = ImageLoader(frontend, image_workers)
        # A state is found here for as long as a request or the prefix cache refers to it.
        # So finding one pins nothing: if its cache entry is evicted, it is computed anew.
        self._states: WeakValueDictionary[Hashable, State] = WeakValueDictionary()
        # A program asks the same questions of every state, so each tenant's are tokenized once.
        self._questions: dict[tuple[str, Parts], Encoded] = {}
        self._question_characters = 0

    async def build(self, request: Request) -> Job:
        format = self._frontend.format
        is_light = sum(map(len, request.json_texts)) <= _LIGHT_CHARACTERS
        await self._call(is_light, format.check, request, self._frontend.limits)
        keys = [await self._image_key(request, image) for image in request.images]
        # Two requests must have this in common to share a state.
        scope = object() if request.skip_cache else (request.tenant, *keys)
        resized = {key: found for key in keys if (found := self._images.loaded.get(key))}
        new = {
            key: sent for key, sent in zip(keys, request.images, strict=True) if key not in resized
        }
        decoding = {key: self._images.start(sent, key) for key, sent in new.items()}
        try:  # Workers decode the images while the text is tokenized.
            if new and self._images.workers.is_backed_up:  # A refusal must not wait for others.
                for sent in new.values():
                    await self._call(False, self._images.check_header, sent)
            prompts = await self._call(is_light, format.prompts, request)
            known = {prompt.state: self._states.get((scope, prompt.state)) for prompt in prompts}
            encoded = await self._tokenize(request, prompts, [p for p in known if not known[p]])
            for key, future in decoding.items():
                resized[key] = await asyncio.wrap_future(future)
        finally:
            for future in decoding.values():
                future.cancel()
        in_order = [resized[key] for key in keys]
        states = {
            parts: found
            or self._states.setdefault((scope, parts), State.of(encoded[parts], in_order, keys))
            for parts, found in known.items()
        }
        is_light = sum(len(state.tokens) for state in states.values()) <= _LIGHT_TOKENS
        return await self._call(is_light, self._tree, request, prompts, states, encoded)

    def characters(self, request: Request) -> dict[str, np.ndarray]:
        """Maps each question's id to where its state's tokens lie in the text, [tokens, 2]."""
        prompts, tokenizer = self._frontend.format.prompts(request), self._frontend.format.tokenizer
        in_text = {
            state: text_offsets(prompt, request.text)[tokenizer.offsets(state)]
            for state, prompt in {prompt.state: prompt for prompt in prompts}.items()
        }
        return {q.id: in_text[p.state] for q, p in zip(request.questions, prompts, strict=True)}

    async def _image_key(self, request: Request, image: Image) -> bytes:
        if request.skip_cache:
            return secrets.token_bytes()
        is_light, kind = len(image.data) <= _LIGHT_BYTES, f"image {image.rgb_size}"
        return await self._call(is_light, digest, request.tenant, kind, image.data)

    async def _tokenize(
        self, request: Request, prompts: list[Prompt], new_states: list[Parts]
    ) -> dict[Parts, Encoded]:
        tokenizer, limits = self._frontend.format.tokenizer, self._frontend.limits
        asked = {segment for prompt in prompts for segment in prompt.question_segments}
        known = {} if request.skip_cache else self._questions
        encoded = {parts: own for parts in asked if (own := known.get((request.tenant, parts)))}
        lengths = {parts: len(spell(parts)) for parts in {*new_states, *asked.difference(encoded)}}
        if (characters := sum(lengths.values())) > token_limits.EARLY_COUNT_CHARACTERS:
            await self._call(False, token_limits.check_early, request, prompts, tokenizer, limits)
        is_light = characters <= _LIGHT_CHARACTERS
        options = not is_light, request.tenant, not request.skip_cache
        new = await self._call(is_light, tokenizer.encode, list(lengths), *options)
        for (parts, length), own in zip(lengths.items(), new, strict=True):
            encoded[parts] = own
            if parts in asked and not request.skip_cache:
                self._remember((request.tenant, parts), own, length)
        return encoded

    def _remember(self, key: tuple[str, Parts], question: Encoded, characters: int) -> None:
        if self._question_characters > _MAX_KNOWN_CHARACTERS:
            self._questions, self._question_characters = {}, 0
        self._questions[key] = question
        self._question_characters += characters

    async def _call(self, is_light: bool, function: Callable[..., _Result], *args: Any) -> _Result:
        if is_light:
            return function(*args)
        return await asyncio.wrap_future(self._workers.submit(function, *args))

    def _tree(
        self,
        request: Request,
        prompts: list[Prompt],
        states: dict[Parts, State],
        encoded: dict[Parts, Encoded],
    ) -> Job:
        limits, route = self._frontend.limits, self._frontend.routes[request.modality]
        for state in states.values():
            uncounted = sum(image.num_tokens for _, image in state.images)
            uncounted += self._frontend.format.question_tokens_in_state
            token_limits.check_state(request, len(state.tokens) - uncounted, limits)
        parents = {s: Segment(s.tokens, route.preamble, s.images) for s in states.values()}
        children: dict[State, dict[Encoded, Segment]] = {state: {} for state in parents}
        by_question: list[list[Segment]] = [[] for _ in prompts]
        for index, prompt in enumerate(prompts):
            state = states[prompt.state]
            for own in map(encoded.__getitem__, prompt.question_segments):
                fresh = Segment(own.ids, parents[state], reads=own.reads)
                token_limits.check_prompt(request, index, fresh.prompt_tokens, limits)
                by_question[index].append(children[state].setdefault(own, fresh))
        segments = [s for state in parents for s in (parents[state], *children[state].values())]
        token_limits.check_total(request, sum(len(s.tokens) for s in segments), limits)
        job, sparsity = Job(route.weights, segments, by_question), request.sparsity

        # A budget that covers every page gives dense attention's bits, which a graph gives sooner.
        if sparsity and sparsity.page_budget >= job.exact_page_budget(sparsity):
            sparsity = None
        for segment in segments:
            segment.sparsity = sparsity
        if not request.skip_cache:
            # How its questions attend makes no difference to a state.
            own_sparsity = sparsity and sparsity._replace(dense_questions=False)
            scope = request.tenant, route.weights, request.modality, own_sparsity
            for parts, state in states.items():
                parents[state].key = route.weights, state, own_sparsity
                # A state that is only a screenshot is found whole or not at all.
                if len(state.tokens) > PAGE and (len(state.images) != 1 or plain_texts(parts)):
                    parents[state].prefixes = state.prefixes(scope)
        return job
