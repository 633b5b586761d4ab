"""Holds a request to the limits on tokens, and does so early where tokenizing would take seconds.

The early count goes through the text in slices, tokenizes a repeated slice once, and stops at the
first limit that is passed. It errs low, so it refuses nothing that an exact count would accept.
"""

import functools
from collections.abc import Iterator, Sequence

from s1.v1 import decision_pb2 as pb
from s1_engine.core.errors import OverLimit
from s1_engine.core.messages import Request
from s1_engine.inputs.parts import Prompt, plain_texts
from s1_engine.inputs.tokenizer import PlainTokenizer

EARLY_COUNT_CHARACTERS = 1 << 18  # Fewer are tokenized within half a second, whatever they are.
_CUT_TOKENS = 16  # A cut adds fewer than this, since it touches only the tokens beside it.
_SHORT_CHARACTERS = 32  # A shorter text would count for next to nothing, once that is taken off.
_REPEATED_CHARACTERS = 1 << 9  # A shorter field is not worth the two cuts.


def check_prompt(
    request: Request, index: int, tokens: int, limits: pb.Limits, about: str = ""
) -> None:
    if tokens > limits.max_prompt_tokens:
        fields, amount = f"{request.modality}, questions[{index}]", f"{about}{tokens} tokens"
        limit = limits.max_prompt_tokens
        raise OverLimit(fields, f"make a prompt of {amount}", "max_prompt_tokens", limit)


def check_state(request: Request, tokens: int, limits: pb.Limits, about: str = "") -> None:
    if tokens > limits.max_state_tokens > 0:
        amount = f"makes a state of {about}{tokens} tokens"
        raise OverLimit(request.text_field, amount, "max_state_tokens", limits.max_state_tokens)


def check_total(request: Request, tokens: int, limits: pb.Limits, about: str = "") -> None:
    if tokens > limits.max_request_tokens:
        fields, amount = f"{request.modality}, questions", f"make {about}{tokens} tokens to compute"
        raise OverLimit(fields, amount, "max_request_tokens", limits.max_request_tokens)


def check_early(
    request: Request,
    prompts: Sequence[Prompt],
    tokenizer: PlainTokenizer,
    limits: pb.Limits,
    slice_characters: int = 1 << 15,
) -> None:
    fields = request.text, request.app, request.task_family
    repeated = [field for field in fields if len(field) >= _REPEATED_CHARACTERS]
    slices_of = functools.cache(lambda text: list(_slices(text, repeated, slice_characters)))

    @functools.cache
    def least_tokens(text: str) -> int:
        [encoded] = tokenizer.encode([(text,)], tenant=request.tenant)
        return max(0, len(encoded.ids) - _CUT_TOKENS)

    total, counted = 0, set()
    for index, prompt in enumerate(prompts):
        for segment in prompt.question_segments:
            in_prompt = 0
            texts = plain_texts(prompt.state + segment)
            for text in (text for text in texts if len(text) > _SHORT_CHARACTERS):
                for tokens in map(least_tokens, slices_of(text)):
                    in_prompt += tokens
                    total += 0 if text in counted else tokens
                    check_prompt(request, index, in_prompt, limits, "at least ")
                    check_total(request, total, limits, "at least ")
                counted.add(text)


def _slices(text: str, repeated: list[str], length: int) -> Iterator[str]:
    """Cuts a repeated field alike wherever it stands, so that its slices are counted once."""
    if field := max((field for field in repeated if field in text), key=len, default=""):
        others = [other for other in repeated if other != field]
        for part in text.partition(field):
            yield from _slices(part, [] if part == field else others, length)
    else:
        yield from (text[start : start + length] for start in range(0, len(text), length))
