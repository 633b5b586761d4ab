"""Runs a local Ray head, prints its address, and stops it when standard input closes.

It exits with status 1 if Ray breaks down. Start it in a session of its own, so that a signal to
its parent's process group leaves the replicas to finish their requests.
"""

import logging
import os
import select
import sys

import psutil
import ray
from ray._private.node import Node

_VITAL = ("gcs_server", "raylet")
_POLL_SECONDS = 0.5


def main() -> None:
    # Without a dashboard, this process only gathers usage statistics. Even with those off, it asks
    # the clouds' metadata addresses where it is, and Ray has no setting against that.
    Node.start_api_server = lambda *_, **__: None
    context = ray.init(
        "local", include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR
    )
    vital = [child for child in psutil.Process().children() if child.name() in _VITAL]
    print(context.address_info["gcs_address"], flush=True)
    while not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
        if any(not own.is_running() or own.status() == psutil.STATUS_ZOMBIE for own in vital):
            os._exit(1)  # The rest die with this process, and an orderly exit would wait for them.
    ray.shutdown()


if __name__ == "__main__":
    main()
