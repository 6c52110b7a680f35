"""The `moejax` command."""
