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


@dataclass(frozen=True, kw_only=True)
class Access:
    """TLS files, in PEM, and tokens. Once there are tokens, every call but health needs one."""

    tls_cert: str | Path | None = None
    tls_key: str | Path | None = None
    tls_client_ca: str | Path | None = None  # Clients need a certificate that this CA has signed.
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
            # A bare string would make a token of each character.
            if isinstance(tokens := getattr(self, name), str):
                raise LoadError(f"{name} must be a list of tokens, not a string")
            # The check below would exhaust an iterator, which would leave the server open.
            object.__setattr__(self, name, tokens := tuple(tokens))
            if not all(map(TOKEN.fullmatch, tokens)):
                raise LoadError(f"{name}: {TOKEN_RULE}")
        if self.watch_tokens and not self.predict_tokens:
            raise LoadError("there are tokens to watch and none to predict, so nobody could")


class Authenticator:
    def __init__(self, access: Access) -> None:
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
        if not self._rights:
            return hashlib.sha256(certificate()).hexdigest() if self._has_client_certs else ""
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


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
