"""The subcommands of `inferd`."""
