"""The subcommands of `visual-depth`."""
