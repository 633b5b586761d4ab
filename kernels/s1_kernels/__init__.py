"""Triton kernels (`gpu`), each with a plain PyTorch twin (`twins`). `ops` picks by device.

These kernels read the engine's own step tables, so none of them is public.
"""

__all__: list[str] = []
