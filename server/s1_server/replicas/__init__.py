"""Replicas on Ray Serve, behind the same service. This needs the `ray` extra.

The `s1 serve` process is their frontend: it keeps the ports, the tokens and the queue.
"""

from collections.abc import Callable
from typing import Any

# These are called with the router whenever its replicas change. Ray builds the router from a
# pickled copy of its module, so the frontend can reach it only through this other module.
router_listeners: list[Callable[[Any], None]] = []
