"""Keeps the ports of a Ray that we start on the loopback interface."""

import os
from typing import Any

from ray._common.network_utils import build_address, get_localhost_ip
from ray._private import ray_constants


def confine() -> dict[str, Any]:
    """Call this before Ray is started. It returns the runtime environment for `ray.init`."""
    # Despite its name, this is the switch for a single machine on Linux too. Ray reads it on
    # import, so the variable is for the processes to come, and the constant for this one.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    return {"worker_process_setup_hook": f"{__name__}.{_confine_replica.__name__}"}


def _confine_replica() -> None:
    """Ray Serve binds a replica's gRPC port to every interface, and has no setting against that."""
    from ray.serve._private import replica

    add_port, address = replica.add_port_to_grpc_server, build_address(get_localhost_ip(), 0)
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)
