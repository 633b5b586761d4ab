"""Who may call, and what: TLS files and bearer tokens. No gRPC."""

import hashlib
import hmac
import re
import ssl
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NoReturn

from s1_client.credentials import TOKEN, TOKEN_RULE
from s1_engine.core.errors import CallError, LoadError

Right = Literal["predict", "watch"]

_BEARER = re.compile(r"bearer +(\S+) *", re.IGNORECASE)


class Unauthenticated(CallError):
    pass


class PermissionDenied(CallError):
    pass


@dataclass(frozen=True, kw_only=True)
class Access:
    """The files are PEM. With any token, every call but health needs one that has its right."""

    tls_cert: str | Path | None = None
    tls_key: str | Path | None = None
    tls_client_ca: str | Path | None = None  # Clients need a certificate that it has signed.
    predict_tokens: Collection[str] = field(default=(), repr=False)
    watch_tokens: Collection[str] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value == "":  # An unset shell variable must not pass for "no TLS".
                raise LoadError(f"{name} is empty")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise LoadError("tls_cert and tls_key go together")
        if self.tls_client_ca and not self.tls_cert:
            raise LoadError("tls_client_ca needs tls_cert and tls_key")
        for name in ("predict_tokens", "watch_tokens"):
            if isinstance(tokens := getattr(self, name), str):  # Each character would be one.
                raise LoadError(f"{name} must be a list of tokens, not a string")
            # An iterator would be used up by the check, and leave the server open.
            object.__setattr__(self, name, tokens := tuple(tokens))
            if not all(map(TOKEN.fullmatch, tokens)):
                raise LoadError(f"{name}: {TOKEN_RULE}")
        if self.watch_tokens and not self.predict_tokens:
            raise LoadError("there are tokens to watch and none to predict, so nobody could")


class Callers:
    def __init__(self, access: Access) -> None:
        self._has_client_certs = bool(access.tls_client_ca)
        self._rights: dict[bytes, set[Right]] = {}
        for token in access.predict_tokens:
            self._rights.setdefault(_digest(token), set()).add("predict")
        for token in access.watch_tokens:
            self._rights.setdefault(_digest(token), set()).add("watch")

    def let_in(
        self, authorizations: Sequence[str], certificate: Callable[[], bytes], right: Right | None
    ) -> str:
        """Gives the caller's tenant: by its token, or without tokens by its certificate, in PEM.

        A token must have the right. With None, any right will do.
        """
        if self._rights:
            return self._holder(authorizations[0] if len(authorizations) == 1 else "", right)
        return hashlib.sha256(certificate()).hexdigest() if self._has_client_certs else ""

    def _holder(self, authorization: str, right: Right | None) -> str:
        if not (bearer := _BEARER.fullmatch(authorization)):
            raise Unauthenticated('this server needs a token, as "authorization: Bearer TOKEN"')
        # Digests have one length, and all are compared, so the time tells nothing of any token.
        given = _digest(bearer[1])
        found = [own for known, own in self._rights.items() if hmac.compare_digest(known, given)]
        if not found:
            raise Unauthenticated("this server does not know that token")
        if right and right not in found[0]:
            raise PermissionDenied(f"that token has no right to {right}")
        return given.hex()


def read_tls(access: Access) -> tuple[bytes, bytes, bytes | None]:
    """The key, the certificate and the clients' CA. gRPC would blame their faults on the port."""
    assert access.tls_key and access.tls_cert
    key, cert = _read(access.tls_key, "tls_key"), _read(access.tls_cert, "tls_cert")
    client_ca = _read(access.tls_client_ca, "tls_client_ca") if access.tls_client_ca else None

    def no_password() -> NoReturn:
        raise LoadError(f"tls_key: {access.tls_key} is encrypted; give it without a passphrase")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    for name in ("tls_cert", "tls_client_ca"):
        try:
            if path := getattr(access, name):
                context.load_verify_locations(path)
        except ssl.SSLError:
            raise LoadError(f"{name}: {path} holds no certificate in PEM") from None
    try:
        context.load_cert_chain(access.tls_cert, access.tls_key, no_password)
    except ssl.SSLError as error:
        reason = f" ({error.reason})" if error.reason else ""
        raise LoadError(
            f"tls_key: {access.tls_key} holds no usable key in PEM for {access.tls_cert}{reason}"
        ) from None
    return key, cert, client_ca


def tls_context(access: Access) -> ssl.SSLContext:
    """For files that `read_tls` has accepted."""
    assert access.tls_cert
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(access.tls_cert, access.tls_key)
    if access.tls_client_ca:
        context.load_verify_locations(access.tls_client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def _read(path: str | Path, name: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise LoadError(f"{name}: cannot read {path}: {error.strerror}") from None


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
