"""Authenticates callers by bearer token or client certificate, for both transports."""

import hashlib
import hmac
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from s1_client.credentials import TOKEN, TOKEN_RULE
from s1_engine.core.errors import LoadError
from s1_server.errors import PermissionDenied, Unauthenticated

Right = Literal["predict", "watch"]

_BEARER = re.compile(r"bearer +(\S+) *", re.IGNORECASE)
_HOST = re.compile(r"[\w.-]+|\[[0-9a-fA-F:]+\]", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class Access:
    """TLS files, in PEM, and tokens. With tokens to predict, every call but health needs one."""

    tls_cert: str | Path | None = None
    tls_key: str | Path | None = None
    tls_client_ca: str | Path | None = None  # Clients need a certificate that this CA has signed.
    predict_tokens: Collection[str] = field(default=(), repr=False)
    watch_tokens: Collection[str] = field(default=(), repr=False)
    allowed_hosts: Collection[str] = ()  # HTTP takes these names as `Host` and in `Origin`.
    insecure: bool = False  # Whoever can connect may predict, even from beyond loopback.

    @property
    def guards_predictions(self) -> bool:
        return bool(self.predict_tokens or self.tls_client_ca)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value == "":  # An unset shell variable must not pass for "no TLS".
                raise LoadError(f"{name} is empty")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise LoadError("tls_cert and tls_key go together")
        if self.tls_client_ca and not self.tls_cert:
            raise LoadError("tls_client_ca needs tls_cert and tls_key")
        for name in ("predict_tokens", "watch_tokens"):
            # A bare string would make a token of each character.
            if isinstance(tokens := getattr(self, name), str):
                raise LoadError(f"{name} must be a list of tokens, not a string")
            # The check below would exhaust an iterator, which would leave the server open.
            object.__setattr__(self, name, tokens := tuple(tokens))
            if not all(map(TOKEN.fullmatch, tokens)):
                raise LoadError(f"{name}: {TOKEN_RULE}")
        if self.watch_tokens and not (self.guards_predictions or self.insecure):
            raise LoadError("there are tokens to watch and none to predict, so anybody could")
        if isinstance(self.allowed_hosts, str):
            raise LoadError("allowed_hosts must be a list of names, not a string")
        object.__setattr__(self, "allowed_hosts", tuple(map(_host_name, self.allowed_hosts)))


class Authenticator:
    def __init__(self, access: Access, is_exposed: bool) -> None:
        self._needs_token = bool(access.predict_tokens)
        self._needs_watch_token = is_exposed or bool(access.predict_tokens or access.watch_tokens)
        self._has_client_certs = bool(access.tls_client_ca)
        self._rights: dict[bytes, set[Right]] = {}
        for token in access.predict_tokens:
            self._rights.setdefault(_digest(token), set()).add("predict")
        for token in access.watch_tokens:
            self._rights.setdefault(_digest(token), set()).add("watch")

    def tenant_of(
        self, authorizations: Sequence[str], certificate: Callable[[], bytes], right: Right | None
    ) -> str:
        """Names the caller by a digest of its token or, without tokens, of its certificate.

        Tenants share no cached work. If `right` is None, any known token is accepted.
        """
        if not (self._needs_watch_token if right == "watch" else self._needs_token):
            return hashlib.sha256(certificate()).hexdigest() if self._has_client_certs else ""
        if not self._rights:
            raise PermissionDenied(
                "beyond loopback watching takes a token, and this server has none"
            )
        if len(authorizations) != 1 or not (bearer := _BEARER.fullmatch(authorizations[0])):
            raise Unauthenticated('this server needs a token, as "authorization: Bearer TOKEN"')
        # All digests have one length and all are compared, so the timing reveals no token.
        given = _digest(bearer[1])
        found = [own for known, own in self._rights.items() if hmac.compare_digest(known, given)]
        if not found:
            raise Unauthenticated("this server does not know that token")
        if right and right not in found[0]:
            raise PermissionDenied(f"that token has no right to {right}")
        return given.hex()


def _host_name(given: str) -> str:
    if not (found := _HOST.fullmatch(given)):
        raise LoadError(f"allowed_hosts: {given!r} must be a bare name, such as s1.example.com")
    return found[0].strip("[]").lower()


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
