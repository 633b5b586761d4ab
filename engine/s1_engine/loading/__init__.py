"""From names and folders to tensors on the device. It runs once, at start-up."""
