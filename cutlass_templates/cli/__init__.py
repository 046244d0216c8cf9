"""The `cutlass-templates` command."""
