"""Tokenizes prompts so that text stays text, even where it spells a control token."""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from s1_engine.core.errors import LoadError
from s1_engine.inputs.words import WordTokenizer, ids_by_text


class Control(NamedTuple):
    """A control token that the prompt's template puts in."""

    spelling: str


Parts = tuple[str | Control, ...]


def spell(parts: Parts) -> str:
    return "".join(part if isinstance(part, str) else part.spelling for part in parts)


class PlainTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        definition = json.loads(tokenizer.to_str())
        self._control_ids = {token["content"]: token["id"] for token in definition["added_tokens"]}
        # `split_special_tokens` would still match the added tokens that are not marked special.
        # A post-processor could trim blanks off a token's offsets.
        plain = definition | dict.fromkeys(("truncation", "padding", "post_processor"))
        self._plain = Tokenizer.from_str(json.dumps(plain | {"added_tokens": []}))
        self._words = WordTokenizer.like(self._plain, definition)

    def encode(
        self, prompts: Sequence[Parts], in_parallel: bool = False, tenant: str = ""
    ) -> list[tuple[int, ...]]:
        """Each prompt's ids. A text that several prompts hold is tokenized once."""
        texts = {part for parts in prompts for part in parts if isinstance(part, str)}
        text_ids = self._ids(texts, in_parallel, tenant)
        encoded = []
        for parts in prompts:
            ids: list[int] = []
            for part in parts:
                ids += text_ids[part] if isinstance(part, str) else [self._control_id(part)]
            encoded.append(tuple(ids))
        return encoded

    def offsets(self, texts: list[str]) -> list[np.ndarray]:
        """For each text, where its tokens start and end, in code points: [tokens, 2]."""
        encodings = self._plain.encode_batch(texts, add_special_tokens=False)
        all_offsets = [np.array(encoding.offsets, np.int32) for encoding in encodings]
        for text, (starts, ends) in zip(texts, map(np.transpose, all_offsets), strict=True):
            # Where normalising has composed several characters, the tokenizer names only the first.
            next_starts = np.append(starts, len(text))[np.searchsorted(starts, starts, "right")]
            ends[:] = np.maximum(ends, next_starts)
        return all_offsets

    def single_ids(self, texts: Iterable[str]) -> list[int]:
        """The id of each text, which must be one token."""
        encoded = self.encode([(text,) for text in texts])
        if any(len(ids) != 1 for ids in encoded):
            raise LoadError("the tokenizer does not have one token for each option letter")
        return [ids[0] for ids in encoded]

    def _ids(self, texts: set[str], in_parallel: bool, tenant: str) -> dict[str, list[int]]:
        words = self._words
        found = {t: ids for t in texts if words and (ids := words.encode(t, in_parallel, tenant))}
        return found | ids_by_text(self._plain, list(texts.difference(found)), in_parallel)

    def _control_id(self, control: Control) -> int:
        if control.spelling not in self._control_ids:
            raise LoadError(f"the tokenizer lacks the control token {control.spelling}")
        return self._control_ids[control.spelling]
