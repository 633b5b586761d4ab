"""From names and folders to tensors on the device. Runs once, at start-up."""
