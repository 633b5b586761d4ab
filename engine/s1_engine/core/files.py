"""Reads a checkpoint's files, and says which one is at fault when they cannot be used."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from s1_engine.core.errors import LoadError

_LFS_POINTER = b"version https://git-lfs."


def check_file(path: Path) -> None:
    """Refuses what a failed download, clone or copy leaves behind, which parsers misname."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    if not start:
        raise LoadError(f"{path} is empty")
    if start == _LFS_POINTER:
        raise LoadError(f"{path} is only a Git LFS pointer; `git lfs pull` fetches the file")


def read_json(path: Path) -> dict[str, Any]:
    check_file(path)
    try:
        content = json.loads(path.read_bytes())  # Given bytes, it honours a byte-order mark.
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is cut short, or is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise LoadError(f"{path} does not hold a JSON object")
    return content


@contextlib.contextmanager
def reading_tensors(path: Path) -> Iterator[None]:
    check_file(path)
    try:
        yield
    except SafetensorError as error:
        raise LoadError(f"{path} is cut short, or unreadable: {error}") from error
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error}") from error


@contextlib.contextmanager
def blaming(path: Path, *companions: Path) -> Iterator[None]:
    """Turns any exception into a `LoadError` that names the JSON files being acted on.

    Transformers and PEFT check little of what they read, so a wrong value can raise anything.
    """
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        present = [path, *filter(Path.exists, companions)]
        for file in present:
            read_json(file)
            if not file.read_bytes().lstrip().startswith(b"{"):
                advice = "save it as UTF-8 without a byte-order mark, as Transformers needs"
                raise LoadError(f"cannot use {file}: {advice}") from error
        where = " or ".join([str(path), *(file.name for file in present[1:])])
        raise LoadError(f"cannot use {where}: {type(error).__name__}: {one_line(error)}") from error


def one_line(error: Exception) -> str:
    """Shortens a library's message, since some go on to list every model that they know."""
    words = " ".join(str(error).split())
    return words if len(words) <= 400 else f"{words[:400]}..."
