"""The forward passes, and how each family of checkpoints maps onto them."""
