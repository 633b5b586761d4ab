"""Builds a client's bearer token metadata and its TLS credentials."""

import os
import re
from pathlib import Path

import grpc

File = str | os.PathLike[str]

TOKEN = re.compile(r"[!-+\--~]+")
TOKEN_RULE = "a token is one or more ASCII characters, with no blank, comma or control character"


def metadata_for(token: str | None) -> tuple[tuple[str, str], ...] | None:
    if token is None:
        return None
    if not TOKEN.fullmatch(token):  # gRPC would quote a bad token in its error message.
        raise ValueError(TOKEN_RULE)
    return (("authorization", f"Bearer {token}"),)


def tls_for(
    tls: bool, ca: File | None, cert: File | None, key: File | None
) -> grpc.ChannelCredentials | None:
    """Returns None if the connection should not use TLS."""
    if (cert is None) != (key is None):
        raise ValueError("tls_cert and tls_key go together")
    if not tls and ca is None and cert is None:
        return None
    return grpc.ssl_channel_credentials(
        _pem(ca, "CERTIFICATE"), _pem(key, "PRIVATE KEY"), _pem(cert, "CERTIFICATE")
    )


def _pem(file: File | None, label: str) -> bytes | None:
    if file is None:
        return None
    content = Path(file).read_bytes()
    if f"{label}-----".encode() not in content:  # gRPC would only say that it cannot connect.
        raise ValueError(f"{file} holds no {label.lower()} in PEM")
    return content
