"""The flags that tell a client command how to reach a running server."""

from dataclasses import dataclass
from pathlib import Path

from cyclopts import Parameter

from s1_client import Client
from s1_client.clients import DEFAULT_ADDRESS
from s1_server.cli.files import read_tokens
from s1_server.cli.terminal import CommandError

RETRY_SECONDS = 0.25  # A command that waits for its server tries this often.
PROBE_SECONDS = 5  # A server that takes longer to describe itself may be out of reach.


@Parameter(name="*", group="Connection")
@dataclass(frozen=True, kw_only=True)
class ConnectionFlags:
    address: str = DEFAULT_ADDRESS
    """The server's HOST:PORT."""
    tls: bool = False
    """Use TLS, and trust the public certificate authorities."""
    tls_ca: Path | None = None
    """Use TLS, and trust the certificate authorities in this PEM file."""
    tls_cert: Path | None = None
    """This client's certificate, for mutual TLS."""
    tls_key: Path | None = None
    """The private key of --tls-cert."""
    token_file: Path | None = None
    """A file that holds the bearer token. By default, the token is $S1_TOKEN if that is set."""

    def connect(self) -> Client:
        if len(tokens := read_tokens(self.token_file, "S1_TOKEN")) > 1:
            raise CommandError(f"{self.token_file or 'S1_TOKEN'} holds several tokens; give one")
        tls = {name: value for name, value in vars(self).items() if name.startswith("tls")}
        try:
            return Client(self.address, token=tokens[0] if tokens else None, **tls)
        except ValueError as error:
            raise CommandError(str(error)) from None
