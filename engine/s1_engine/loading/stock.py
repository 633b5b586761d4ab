"""Calls Transformers so that it runs no stranger's code, and keeps quiet."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils.logging import set_tqdm_hook

# This is Transformers' default. Left unsaid, a config could name a kernel on the hub to run.
STOCK_ATTENTION = "sdpa"
LM_HEAD = "lm_head.weight"
EMBEDDING = "embed_tokens.weight"


def stock_model(config: Any, **options: Any) -> Any:
    """Builds Transformers' model for a config, on the default device and without its weights."""
    has_tower = hasattr(config, "vision_config")
    return (AutoModelForImageTextToText if has_tower else AutoModelForCausalLM).from_config(
        config, attn_implementation=STOCK_ATTENTION, trust_remote_code=False, **options
    )


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silences warnings that would bury a refusal, and would quote the files unescaped."""
    with contextlib.ExitStack() as undo, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, ("transformers", "huggingface_hub")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        hook = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": None}))
        undo.callback(set_tqdm_hook, hook)
        yield
