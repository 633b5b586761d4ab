"""Serve a model over gRPC."""

import argparse
import asyncio
import gc
import ipaddress
import signal
import socket

from s1_engine.settings import Settings
from s1_server.commands import flags
from s1_server.commands.terminal import STOP_SIGNALS, CommandError
from s1_server.server import serving

READY_PREFIX = "Serving on "


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument(
        "--port", type=int, default=50051, help="0 takes a free one (default: %(default)s)"
    )
    parser.add_argument(
        "--insecure",
        action="store_true",
        help="allow a host beyond loopback, though there is no encryption or authentication",
    )
    flags.add_model_flags(parser)
    flags.add_cache_flag(parser)
    flags.add_graph_flags(parser, with_mode=True)
    flags.add_telemetry_flags(parser)


def run(parsed: argparse.Namespace) -> int:
    import uvloop  # Windows lacks it, and can still run the other commands.

    host = _one_address(parsed.host)
    if not 0 <= parsed.port <= 65535:
        raise CommandError(f"--port must be from 0 to 65535, not {parsed.port}")
    if not (parsed.insecure or ipaddress.ip_address(host).is_loopback):
        raise CommandError(f"--host {host} would let other machines in unchecked; add --insecure")
    # Loading cannot be interrupted from Python, and has nothing to lose.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    uvloop.run(_serve(flags.settings_from(parsed), host, parsed.port))
    return 0


async def _serve(settings: Settings, host: str, port: int) -> None:
    stop = asyncio.Event()
    async with serving(settings, host, port) as address:
        gc.collect()
        gc.freeze()  # Or each full collection would stop all threads to walk what loading left.
        for number in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        print(f"{READY_PREFIX}{address}", flush=True)
        await stop.wait()
        for number in STOP_SIGNALS:  # A second one ends the process at once.
            signal.signal(number, signal.SIG_DFL)


def _one_address(host: str) -> str:
    """Given a name, gRPC takes whichever of its addresses are free, and hides a taken port."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None)
    except (OSError, UnicodeError) as error:
        raise CommandError(f"--host {host} has no address: {error}") from None
    *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return str(address[0])
