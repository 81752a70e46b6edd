"""Atomic writes, and archives of named arrays."""
