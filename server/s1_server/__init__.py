"""The gRPC server, and the `s1` command."""

from s1_server.access import Access
from s1_server.local import LocalServer

__all__ = ["Access", "LocalServer"]
