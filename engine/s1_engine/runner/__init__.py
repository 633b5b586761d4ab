"""The step loop, and all that turns a scheduled step into launches on the device."""
