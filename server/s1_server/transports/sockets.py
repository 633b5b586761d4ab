"""Binds ports and loads TLS files for both transports, with errors that name the cause."""

import ipaddress
import socket
import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn

from s1_engine.core.errors import LoadError
from s1_server.access import Access

HANDSHAKE_SECONDS = 10  # A connection that has not begun to speak by then is closed.


class Tls(NamedTuple):
    """gRPC takes the contents of the files, and aiohttp takes the context."""

    key: bytes
    cert: bytes
    client_ca: bytes | None
    context: ssl.SSLContext


def load_tls(access: Access) -> Tls | None:
    """Checks each file by itself, since gRPC would report a bad one as a failure to bind."""
    if not (access.tls_key and access.tls_cert):
        return None
    key, cert = _read(access.tls_key, "tls_key"), _read(access.tls_cert, "tls_cert")
    client_ca, context = None, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # The server's own certificate is checked in a spare context, so that it vouches for no client.
    _trust(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), access.tls_cert, "tls_cert")
    if access.tls_client_ca:
        client_ca = _read(access.tls_client_ca, "tls_client_ca")
        _trust(context, access.tls_client_ca, "tls_client_ca")
        context.verify_mode = ssl.CERT_REQUIRED

    def no_password() -> NoReturn:
        raise LoadError(f"tls_key: {access.tls_key} is encrypted; give it without a passphrase")

    try:
        context.load_cert_chain(access.tls_cert, access.tls_key, no_password)
    except ssl.SSLError as error:
        reason = f" ({error.reason})" if error.reason else ""
        raise LoadError(
            f"tls_key: {access.tls_key} holds no usable key in PEM for {access.tls_cert}{reason}"
        ) from None
    return Tls(key, cert, client_ca, context)


def bind(host: str, port: int) -> socket.socket:
    listener = None
    try:
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        return listener
    except OSError as error:
        if listener:
            listener.close()
        raise LoadError(f"cannot listen on {address_of(host, port)}: {error.strerror}") from None


def is_exposed(host: str) -> bool:
    return not ipaddress.ip_address(host).is_loopback


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _read(path: str | Path, name: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise LoadError(f"{name}: cannot read {path}: {error.strerror}") from None


def _trust(context: ssl.SSLContext, path: str | Path, name: str) -> None:
    try:
        context.load_verify_locations(path)
    except ssl.SSLError:
        raise LoadError(f"{name}: {path} holds no certificate in PEM") from None
