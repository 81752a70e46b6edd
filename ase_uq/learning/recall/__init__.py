"""Keeping what a model knew, when it learns on without its training data."""
