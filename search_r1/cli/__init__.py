"""The `search-r1` command."""
