"""One file for each decision format, and the heads that they share."""
