"""Bounded, gated CUDA graphs with eager fallback. Runs on the engine thread."""
