"""Whole jobs, each of which is one function in one file. The commands only call these."""
