"""Error scales."""
