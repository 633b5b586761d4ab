"""The flags that say how to reach a running server."""

import argparse
from pathlib import Path

from s1_client import Client
from s1_client.clients import DEFAULT_ADDRESS
from s1_server.cli.terminal import CommandError
from s1_server.cli.token_lists import read_tokens

_VARIABLE = "S1_TOKEN"


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("connection")
    group.add_argument("--address", default=DEFAULT_ADDRESS, help="default: %(default)s")
    group.add_argument("--tls", action="store_true", help="use TLS, and trust public authorities")
    for flag, meaning in (
        ("--tls-ca", "use TLS, and trust the authorities in this PEM file"),
        ("--tls-cert", "this client's certificate, for mutual TLS"),
        ("--tls-key", "its key"),
        ("--token-file", f"holds the bearer token (default: ${_VARIABLE}, if set)"),
    ):
        group.add_argument(flag, type=Path, metavar="FILE", help=meaning)


def connect(parsed: argparse.Namespace) -> Client:
    if len(tokens := read_tokens(parsed.token_file, _VARIABLE)) > 1:
        raise CommandError(f"{parsed.token_file or _VARIABLE} holds several tokens; give one")
    tls = {name: getattr(parsed, name) for name in ("tls", "tls_ca", "tls_cert", "tls_key")}
    try:
        return Client(parsed.address, token=tokens[0] if tokens else None, **tls)
    except ValueError as error:
        raise CommandError(str(error)) from None
