"""Serve a model over gRPC and HTTP, on one device or on replicas."""

import argparse
import asyncio
import contextlib
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from s1_server.access import Access
from s1_server.backends import Backend, LocalEngine
from s1_server.cli import flags, replica_flags
from s1_server.cli.terminal import STOP_SIGNALS, CommandError, printable
from s1_server.cli.token_lists import PREDICT_VARIABLE, WATCH_VARIABLE, read_tokens
from s1_server.server import serving

logger = logging.getLogger(__name__)

READY_PREFIX = "Serving on "
_LINGER_SECONDS = 2  # After a failure, so that those who poll health can see it.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument(
        "--port", type=int, default=50051, help="0 takes a free one (default: %(default)s)"
    )
    parser.add_argument(
        "--http-port", type=int, help="also serve /v1/systemone, /health and /metrics on this one"
    )
    group = parser.add_argument_group("access")
    for flag, meaning in (
        ("--tls-cert", "serve TLS with this certificate chain, in PEM"),
        ("--tls-key", "its key"),
        ("--tls-client-ca", "let in only clients with a certificate from these authorities"),
        ("--predict-token-file", f"tokens that may predict (default: ${PREDICT_VARIABLE}, if set)"),
        ("--watch-token-file", f"tokens that may watch (default: ${WATCH_VARIABLE}, if set)"),
    ):
        group.add_argument(flag, type=Path, metavar="FILE", help=meaning)
    group.add_argument(
        "--insecure",
        action="store_true",
        help="allow a host beyond loopback with neither TLS nor tokens",
    )
    replica_flags.add_flags(parser)
    flags.add_model_flags(parser)
    flags.add_cache_flag(parser)
    flags.add_graph_flags(parser, with_mode=True)
    flags.add_telemetry_flags(parser)
    flags.add_limit_flags(parser)


def run(parsed: argparse.Namespace) -> int:
    import uvloop  # Windows lacks it, and can still run the other commands.

    from s1_engine.inputs.formats import by_pillow

    host = _one_address(parsed.host)
    for flag, port in (("--port", parsed.port), ("--http-port", parsed.http_port)):
        if port and not 0 < port <= 65535:
            raise CommandError(f"{flag} must be from 0 to 65535, not {port}")
    access = Access(
        tls_cert=parsed.tls_cert,
        tls_key=parsed.tls_key,
        tls_client_ca=parsed.tls_client_ca,
        predict_tokens=read_tokens(parsed.predict_token_file, PREDICT_VARIABLE),
        watch_tokens=read_tokens(parsed.watch_token_file, WATCH_VARIABLE),
    )
    if _is_exposed(host) and not (parsed.insecure or access.tls_cert or access.predict_tokens):
        raise CommandError(
            f"--host {host} would let other machines in unchecked; give TLS or tokens, "
            "or add --insecure"
        )
    make_backend = replica_flags.backend_factory(parsed, flags.settings_from(parsed))
    by_pillow.silence()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with contextlib.suppress(asyncio.CancelledError):
        uvloop.run(_serve(make_backend, access, host, parsed.port, parsed.http_port))
    return 0


async def _serve(
    make_backend: Callable[[], Backend], access: Access, host: str, port: int, http_port: int | None
) -> None:
    loop, stop, backend = asyncio.get_running_loop(), asyncio.Event(), make_backend()
    failure = backend.availability.failure
    failure.add_done_callback(lambda _: loop.call_later(_LINGER_SECONDS, stop.set))
    if isinstance(backend, LocalEngine):  # Its loading cannot be interrupted, nor lose anything.
        loop.add_signal_handler(signal.SIGTERM, os._exit, 0)
    elif task := asyncio.current_task():  # Replicas would stay on their cluster.
        _on_first_signal(task.cancel)
    async with serving(backend, access, host, port, http_port) as addresses:
        gc.collect()
        gc.freeze()  # Or each full collection would stop all threads to walk what loading left.
        _on_first_signal(stop.set)
        if _is_exposed(host):
            _warn_of_gaps(access)
        http = f"\nServing HTTP on {addresses.http_url}" if addresses.http_url else ""
        print(f"{READY_PREFIX}{addresses.grpc}{http}", flush=True)
        await stop.wait()
    if failure.done():
        print(f"s1 serve: {printable(failure.result())}", file=sys.stderr, flush=True)
        os._exit(1)  # An ordinary exit would wait for the engine's threads.


def _on_first_signal(react: Callable[[], object]) -> None:
    """A second one ends the process at once."""

    def handle() -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        react()

    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, handle)


def _is_exposed(host: str) -> bool:
    return not ipaddress.ip_address(host).is_loopback


def _warn_of_gaps(access: Access) -> None:
    if not access.tls_cert:
        logger.warning("without TLS, screens and any tokens cross the network in the clear")
    if not (access.predict_tokens or access.tls_client_ca):
        logger.warning("without tokens or mutual TLS, whoever can connect can predict and watch")


def _one_address(host: str) -> str:
    """Given a name, gRPC takes whichever of its addresses are free, and hides a taken port."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None)
    except (OSError, UnicodeError) as error:
        raise CommandError(f"--host {host} has no address: {error}") from None
    *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return str(address[0])
