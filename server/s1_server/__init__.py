"""The server, and the `s1` command."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from s1_server.access import Access
    from s1_server.local import LocalServer

__all__ = ["Access", "LocalServer"]

_MODULES = {"Access": "s1_server.access", "LocalServer": "s1_server.local"}


def __getattr__(name: str) -> Any:
    """Imports lazily, since every command imports this package and most need no server."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
