"""Version 1 of the s1 protocol."""
