"""A faster way to Qwen3.5's token ids, for ordinary text. Any thread may use it.

Its tokenizer cuts a text into words by a pattern, and merges each word's bytes by themselves.
Nearly all of its time goes to the cutting, which keeps track of offsets that ids do not need.
"""

import itertools
import re
import unicodedata
from typing import Any, Self

from tokenizers import Tokenizer, pre_tokenizers

# NFC leaves these Latin characters alone, and every Unicode release agrees on their categories.
ORDINARY = "\t\n\r" + "".join(map(chr, [*range(32, 127), *range(160, 383), *range(0x2010, 0x2028)]))
_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Transformers may save Qwen2's in its place. It differs only on marks, and none is ordinary.
_QWEN2_PATTERN = _PATTERN.replace(r"[\p{L}\p{M}]", r"\p{L}").replace(r"\p{M}", "")
_MAX_TEXT_CHARACTERS = 1 << 18  # `re` holds the interpreter's lock, for about 15 ms on this many.
_MAX_KNOWN_CHARACTERS = 1 << 18


def _members(category: re.Match[str]) -> str:
    """Lists the ordinary characters of a Unicode category, which `re` cannot name."""
    return "".join(c for c in ORDINARY if unicodedata.category(c).startswith(category[1]))


_IS_ORDINARY = re.compile(f"[{re.escape(ORDINARY)}]*")
_WORD = re.compile(re.sub(r"\\p\{(.)\}", _members, _PATTERN.replace(r"|\p{N}|", r"|[\p{N}]|")))


def ids_by_text(tokenizer: Tokenizer, texts: list[str], in_parallel: bool) -> dict[str, list[int]]:
    """Uses the library's thread pool only if `in_parallel`, since another caller may fill it."""
    batches = [texts] if in_parallel else [[text] for text in texts]
    encoded = (tokenizer.encode_batch_fast(batch, add_special_tokens=False) for batch in batches)
    ids = (encoding.ids for encoding in itertools.chain.from_iterable(encoded))
    return dict(zip(texts, ids, strict=True))


class WordTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._merger = Tokenizer(tokenizer.model)
        self._merger.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
        # Each tenant has its own words, or timing would show what another tenant had sent.
        self._known: dict[str, dict[str, list[int]]] = {}
        self._known_characters = 0

    @classmethod
    def like(cls, tokenizer: Tokenizer, definition: dict[str, Any]) -> Self | None:
        """Returns None unless the tokenizer cuts its words as Qwen3.5's does."""
        match definition:
            case {
                "normalizer": None | {"type": "NFC"},
                "pre_tokenizer": {
                    "pretokenizers": [
                        {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
                        {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
                    ]
                },
                "model": {"type": "BPE", "dropout": None},
            } if pattern in (_PATTERN, _QWEN2_PATTERN):
                return cls(tokenizer)
        return None

    def encode(self, text: str, in_parallel: bool, tenant: str = "") -> list[int] | None:
        """Returns None for a text that is not ordinary."""
        if len(text) > _MAX_TEXT_CHARACTERS or not _IS_ORDINARY.fullmatch(text):
            return None
        if self._known_characters > _MAX_KNOWN_CHARACTERS:
            self._known, self._known_characters = {}, 0
        words, known = _WORD.findall(text), self._known.setdefault(tenant, {})
        if new := list(set(words).difference(known)):
            known.update(ids_by_text(self._merger, new, in_parallel))
            self._known_characters += sum(map(len, new))
        return list(itertools.chain.from_iterable(map(known.__getitem__, words)))
