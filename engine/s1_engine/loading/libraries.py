"""Calls Transformers and the hub's client so that they run no stranger's code, and keep quiet."""

import contextlib
import json
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers.utils.logging import set_tqdm_hook

# Transformers' default. Left unsaid, a configuration could name a kernel on the hub to run instead.
STOCK_ATTENTION = "sdpa"


def from_folder(auto_class: Any, folder: Path, **options: Any) -> Any:
    """A configuration, tokenizer or processor, of a class that is Transformers' own."""
    with _in_plain_utf8(folder) as readable:
        return auto_class.from_pretrained(readable, trust_remote_code=False, **options)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Their warnings would bury a refusal, and quote names and values from the files unescaped."""
    with contextlib.ExitStack() as undo, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, ("transformers", "huggingface_hub")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        hook = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": None}))
        undo.callback(set_tqdm_hook, hook)
        yield


@contextlib.contextmanager
def _in_plain_utf8(folder: Path) -> Iterator[Path]:
    """The folder, or a stand-in if it has JSON that Transformers could not decode."""
    encodings = {path: _encoding(path) for path in folder.glob("*.json")}
    if set(encodings.values()) <= {"utf-8"}:
        yield folder
        return
    with tempfile.TemporaryDirectory() as stand_in:
        for path in folder.iterdir():
            twin = Path(stand_in, path.name)
            if (encoding := encodings.get(path, "utf-8")) == "utf-8":
                twin.symlink_to(path.absolute())
            else:
                twin.write_text(path.read_text(encoding, "replace"), "utf-8")
        yield Path(stand_in)


def _encoding(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return json.detect_encoding(file.read(4))
    except OSError:  # That matters only if Transformers needs the file.
        return "utf-8"
