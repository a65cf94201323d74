"""One module for each subcommand of `visual-depth`."""
