"""Replicas on Ray Serve, behind the same service. This needs the `ray` extra.

The process of `s1 serve` is their front: it keeps the ports, the tokens and the queue.
"""

from collections.abc import Callable
from typing import Any

# Each is given the router when its replicas change. Ray builds that router from a pickled copy of
# its module, so the front can reach it only through another.
router_listeners: list[Callable[[Any], None]] = []
