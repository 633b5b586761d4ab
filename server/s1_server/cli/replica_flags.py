"""The flags of `s1 serve` that choose between one engine and replicas."""

import argparse
import functools
import socket
import uuid
from collections.abc import Callable

from s1_engine.core.settings import Settings
from s1_server.backends import Backend, LocalEngine
from s1_server.cli import flags
from s1_server.cli.terminal import CommandError


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("replicas, with the ray extra")
    group.add_argument(
        "--replicas", type=flags.positive_int, metavar="N", help="run N engines on Ray Serve"
    )
    group.add_argument(
        "--ray-address",
        metavar="ADDRESS",
        help="join this cluster, as HOST:PORT or auto (default: start a Ray on this machine)",
    )
    group.add_argument(
        "--gpus-per-replica",
        type=flags.positive_float,
        metavar="SHARE",
        help="0.5 puts two replicas on one card (default: 1)",
    )


def backend_factory(parsed: argparse.Namespace, settings: Settings) -> Callable[[], Backend]:
    """To be called on the event loop."""
    if not parsed.replicas:
        if parsed.ray_address is not None or parsed.gpus_per_replica:
            raise CommandError("--ray-address and --gpus-per-replica need --replicas")
        return functools.partial(LocalEngine, settings)
    _check(parsed)
    try:
        from s1_server.replicas.cluster import Placement
        from s1_server.replicas.pool import ReplicaPool
    except ModuleNotFoundError as error:
        raise CommandError(
            f"--replicas needs s1serve's ray extra, and {error.name} is missing; "
            'in the checkout, pip install ".[ray]"'
        ) from None
    name = f"s1serve-{socket.gethostname()}-{parsed.port or uuid.uuid4().hex[:8]}"
    placement = Placement(name, parsed.replicas, parsed.gpus_per_replica, parsed.ray_address)
    return functools.partial(ReplicaPool, settings, placement)


def _check(parsed: argparse.Namespace) -> None:
    if (parsed.gpus_per_replica or 1) > 1:
        raise CommandError("--gpus-per-replica is at most 1: a replica uses one card")
    if parsed.gpus_per_replica and parsed.device == "cpu":
        raise CommandError("--gpus-per-replica does not go with --device cpu")
    if parsed.device not in (None, "cpu", "cuda"):
        raise CommandError(
            f"--device must be cpu or cuda with --replicas, not {parsed.device}: "
            "Ray gives each its card, out of CUDA_VISIBLE_DEVICES"
        )
    if parsed.ray_address == "" or (parsed.ray_address or "").startswith("ray://"):
        raise CommandError("--ray-address must be the head's HOST:PORT or auto, not Ray Client's")
