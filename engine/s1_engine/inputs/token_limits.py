"""Holds a request to the limits on tokens, and does so early where tokenizing would take seconds.

An early count goes through the text in slices, takes what prompts repeat only once, and stops at
the first limit that is passed. It errs low, so it refuses nothing that an exact count would accept.
"""

import functools
from collections.abc import Iterator, Sequence

from s1_engine.core.errors import OverLimit
from s1_engine.core.messages import Request
from s1_engine.core.settings import Limits
from s1_engine.inputs.tokenizer import Parts, PlainTokenizer

EARLY_COUNT_CHARACTERS = 1 << 18  # Fewer are tokenized within half a second, whatever they are.
_SLICE_CHARACTERS = 1 << 15
_SLICES_AT_ONCE = 4
_CUT_TOKENS = 16  # More than a cut adds: it touches only the tokens beside it.
_REPEATED_CHARACTERS = 1 << 9  # A shorter field is not worth the two cuts.


def check_prompt(
    request: Request, index: int, tokens: int, limits: Limits, about: str = ""
) -> None:
    if tokens > limits.max_prompt_tokens:
        raise OverLimit(
            f"{request.modality}, questions[{index}]",
            f"make a prompt of {about}{tokens} tokens",
            "max_prompt_tokens",
            limits.max_prompt_tokens,
        )


def check_total(request: Request, tokens: int, limits: Limits, about: str = "") -> None:
    if tokens > limits.max_request_tokens:
        raise OverLimit(
            f"{request.modality}, questions",
            f"make {about}{tokens} tokens to compute",
            "max_request_tokens",
            limits.max_request_tokens,
        )


def check_early(
    request: Request, prompts: Sequence[Parts], tokenizer: PlainTokenizer, limits: Limits
) -> None:
    """`prompts` has each question's, without its preamble and image."""
    fields = request.text, request.app, request.task_family
    repeated = [field for field in fields if len(field) >= _REPEATED_CHARACTERS]
    slices_of = functools.cache(lambda text: list(_slices(text, repeated)))
    texts = [[part for part in prompt if isinstance(part, str)] for prompt in prompts]
    in_order = dict.fromkeys(piece for own in texts for text in own for piece in slices_of(text))
    coming = _least_tokens(list(in_order), tokenizer, request.tenant)
    least: dict[str, int] = {}
    total, counted = 0, set()
    for index, own in enumerate(texts):
        in_prompt = 0
        for text in own:
            for piece in slices_of(text):
                if piece not in least:
                    least[piece] = next(coming)
                in_prompt += least[piece]
                total += 0 if text in counted else least[piece]
                check_prompt(request, index, in_prompt, limits, "at least ")
                check_total(request, total, limits, "at least ")
            counted.add(text)


def _slices(text: str, repeated: list[str]) -> Iterator[str]:
    """A repeated field is sliced alike wherever it stands."""
    if field := max((field for field in repeated if field in text), key=len, default=""):
        before, _, after = text.partition(field)
        others = [other for other in repeated if other != field]
        yield from (*_slices(before, others), *_slices(field, []), *_slices(after, others))
    else:
        starts = range(0, len(text), _SLICE_CHARACTERS)
        yield from (text[start : start + _SLICE_CHARACTERS] for start in starts)


def _least_tokens(slices: list[str], tokenizer: PlainTokenizer, tenant: str) -> Iterator[int]:
    for start in range(0, len(slices), _SLICES_AT_ONCE):
        batch: list[Parts] = [(text,) for text in slices[start : start + _SLICES_AT_ONCE]]
        yield from (max(0, len(ids) - _CUT_TOKENS) for ids in tokenizer.encode(batch, True, tenant))
