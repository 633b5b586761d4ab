"""Places a state's characters in the request's text, for attention maps."""

import itertools
import re

import numpy as np

from s1_engine.inputs.parts import Prompt, spell

# A format may respell or drop JSON's escapes and literals, but it keeps every other word.
_WORD = re.compile(r"\\u....|\\.|\b(?:null|true|false)\b|(\w+)")


def text_offsets(prompt: Prompt, text: str) -> np.ndarray:
    """Returns the offset in `text` of each character of the state spelled out, and of its end."""
    state = spell(prompt.state)
    is_own = np.ones(len(state), bool)
    for added in (range(prompt.text_start), *prompt.insertions):
        is_own[added.start : added.stop] = False
    own, offsets = "".join(itertools.compress(state, is_own.tolist())), np.r_[0, is_own.cumsum()]
    if not own.startswith(text):
        offsets = np.interp(offsets, *_anchors(own, text))
    return offsets.clip(0, len(text)).astype(np.int32)


def _anchors(rendered: str, text: str) -> tuple[list[int], list[int]]:
    """Pairs the ends of each word in both texts. After the last, the two run side by side."""
    ours, theirs = [0], [0]
    for word in _WORD.finditer(text):
        if word[1] and (start := rendered.find(word[1], ours[-1])) >= 0:
            ours += start, start + len(word[1])
            theirs += word.span()
    return [*ours, ours[-1] + len(rendered)], [*theirs, theirs[-1] + len(rendered)]
