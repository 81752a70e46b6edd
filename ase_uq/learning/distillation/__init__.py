"""Distillation: a slow model that was fitted to a few labels teaches a fast student potential."""
