"""Stopping a simulation when its error bars grow."""
