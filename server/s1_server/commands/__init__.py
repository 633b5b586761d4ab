"""One module for each subcommand of `s1`, with `add_arguments` and `run`."""
