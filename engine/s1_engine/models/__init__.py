"""The forward passes, and how each architecture's tensors become their layers."""
