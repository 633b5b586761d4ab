"""Calls Transformers so that it runs no stranger's code, and keeps quiet."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils.logging import set_tqdm_hook

from s1_engine.core.files import check_file

# This attention is Transformers' default. Left unsaid, a config could name a kernel on the hub.
STOCK_OPTIONS = {"attn_implementation": "sdpa", "trust_remote_code": False}
LM_HEAD = "lm_head.weight"
EMBEDDING = "embed_tokens.weight"


def stock_config(folder: Path, vision_folder: Path | None) -> Any:
    """Reads a model's config, and joins it to that of a tower that lies in a folder apart."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if vision_folder:
        whole = {"text_config": config, "tie_word_embeddings": config.tie_word_embeddings}
        check_file(vision_folder / "config.json")
        config = AutoConfig.from_pretrained(vision_folder, trust_remote_code=False)
        config.update(whole)
    return config


def auto_class(config: Any) -> Any:
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def stock_model(config: Any, **options: Any) -> Any:
    """Builds Transformers' model for a config, on the default device and without its weights."""
    return auto_class(config).from_config(config, **STOCK_OPTIONS, **options)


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
