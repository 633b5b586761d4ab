"""Triton kernels (`gpu`), each with a twin in plain PyTorch (`twins`). `ops` dispatches by device.

Only the indexer's operators are public, because the other kernels read the engine's step tables.
"""

import lazy_loader

# The names in __init__.pyi are imported on first use, so the scheduler gets `tables` without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
