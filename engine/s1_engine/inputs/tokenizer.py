"""Tokenizes prompts so that text stays text, even where it spells a control token."""

import functools
import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from s1_engine.core.errors import LoadError
from s1_engine.inputs.parts import (
    Control,
    ImageSlot,
    MarkedText,
    Parts,
    TemplateText,
    plain_texts,
    spell,
)
from s1_engine.inputs.passages import PASSAGE_CHARACTERS, IdsByText, KnownPassages
from s1_engine.inputs.words import WordTokenizer, ids_by_text


class Encoded(NamedTuple):
    ids: tuple[int, ...]  # An image slot is one token here.
    reads: tuple[int, ...]  # These index the tokens that the parts mark, and the last token.
    image_slots: tuple[int, ...]


class PlainTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.whole, definition = tokenizer, json.loads(tokenizer.to_str())
        self._template_ids = functools.cache(
            lambda text: tokenizer.encode(text, add_special_tokens=False).ids
        )
        added = [each | {"special": _is_control(each)} for each in definition["added_tokens"]]
        self.control_ids = {token["content"]: token["id"] for token in added if token["special"]}
        # A post-processor could trim blanks off a token's offsets.
        plain = definition | {"added_tokens": added, "post_processor": None}
        self._plain = Tokenizer.from_str(json.dumps(plain))
        self._plain.encode_special_tokens = True  # That is, as the characters that spell them.
        has_added_words = len(added) > len(self.control_ids)
        self._words = None if has_added_words else WordTokenizer.like(self._plain, definition)
        # If so, cutting a text at a space after a visible ASCII character changes none of its ids.
        self.cuts_before_spaces = self._words is not None
        self._passages = KnownPassages()

    def encode(
        self,
        segments: Sequence[Parts],
        in_parallel: bool = False,
        tenant: str = "",
        use_cache: bool = False,
    ) -> list[Encoded]:
        """A text that several segments hold is tokenized once.

        With `use_cache`, so are the passages that the tenant's long texts have in common.
        """

        def encode(texts: Collection[str]) -> IdsByText:
            words = self._words
            ids = {t: own for t in texts if words and (own := words.encode(t, in_parallel, tenant))}
            return ids | ids_by_text(self._plain, [t for t in texts if t not in ids], in_parallel)

        texts = {text for parts in segments for text in plain_texts(parts)}
        may_cut = use_cache and self.cuts_before_spaces
        long = [text for text in texts if may_cut and len(text) > PASSAGE_CHARACTERS]
        ids = encode(texts.difference(long))
        for text in long:
            ids[text] = self._passages.encode(text, tenant, encode)
        return [self._join(parts, ids) for parts in segments]

    def ids(self, *parts: str | TemplateText) -> tuple[int, ...]:
        return self.encode([parts])[0].ids

    def offsets(self, parts: Parts) -> np.ndarray:
        """Returns where each token starts and ends in `spell(parts)`, as [tokens, 2]."""
        offsets, num_before = [], 0
        for part in parts:
            text = spell((part,))
            own = self._offsets(text) if plain_texts((part,)) else np.array([[0, len(text)]])
            offsets.append(own + num_before)
            num_before += len(text)
        return np.concatenate(offsets, dtype=np.int32)

    def _join(self, parts: Parts, text_ids: IdsByText) -> Encoded:
        ids: list[int] = []
        reads, image_slots = [], []
        for part in parts:
            match part:
                case str():
                    ids += text_ids[part]
                case Control(text, is_read):
                    reads += [len(ids)] * is_read
                    ids.append(self._control_id(text))
                case MarkedText(text, marks):
                    num_ended = np.searchsorted(self._offsets(text)[:, 1], marks, "right")
                    reads += (len(ids) + num_ended - 1).tolist()
                    ids += text_ids[text]
                case TemplateText(text):
                    ids += self._template_ids(text)
                case ImageSlot(text):
                    image_slots.append(len(ids))
                    ids.append(self._control_id(text))
        if len(ids) - 1 not in reads:
            reads.append(len(ids) - 1)
        if reads != sorted(set(reads)) or (ids and reads[0] < 0):
            raise ValueError("marks must fall on different tokens, in order")
        return Encoded(tuple(ids), tuple(reads), tuple(image_slots))

    def _offsets(self, text: str) -> np.ndarray:
        # Unlike `encode`, the batch call lets go of the interpreter's lock.
        [encoding] = self._plain.encode_batch([text], add_special_tokens=False)
        offsets = np.array(encoding.offsets, np.int32).reshape(-1, 2)
        starts, ends = offsets.T
        # Where normalising has composed several characters, the tokenizer names only the first.
        next_starts = np.append(starts, len(text))[np.searchsorted(starts, starts, "right")]
        ends[:] = np.maximum(ends, next_starts)
        return offsets

    def _control_id(self, text: str) -> int:
        if text not in self.control_ids:
            raise LoadError(f"the tokenizer lacks the control token {text}")
        return self.control_ids[text]


def _is_control(token: dict[str, Any]) -> bool:
    """Makers leave tags such as <think> unmarked. Their other added tokens are ordinary words."""
    return token["special"] or token["content"][:1] + token["content"][-1:] in ("<>", "[]")
