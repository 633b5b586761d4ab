"""Reads tokens from files and the environment, never from arguments, which any user can list."""

import os
from pathlib import Path

from s1_client.credentials import TOKEN, TOKEN_RULE
from s1_server.cli.terminal import CommandError
from s1_server.cli.text_files import read_text

PREDICT_VARIABLE, WATCH_VARIABLE = "S1_PREDICT_TOKENS", "S1_WATCH_TOKENS"


def read_tokens(file: Path | None, variable: str) -> tuple[str, ...]:
    """From the file if there is one. A source that is there but empty must not pass for none."""
    if not file and variable not in os.environ:
        return ()
    source, text = (file, read_text(file)) if file else (variable, os.environ[variable])
    tokens = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line.startswith("#"):
            listed = list(filter(None, map(str.strip, line.split(","))))
            if not all(map(TOKEN.fullmatch, listed)):
                raise CommandError(f"{source}, line {number}: {TOKEN_RULE}")
            tokens += listed
    if not tokens:
        raise CommandError(f"{source} holds no token")
    return tuple(tokens)
