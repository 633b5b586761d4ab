"""Generated stubs of the s1 protocol."""
