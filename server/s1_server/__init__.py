"""The server, and the `s1` command."""

import lazy_loader

# The names in __init__.pyi are imported on first use, since most commands need no server.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
