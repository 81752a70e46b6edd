"""Selecting among many candidate structures, with few labels and a bounded share of false picks.

`screen` is the entry point. `candidates` describes each structure by the model, `regression` learns
the model's errors from the labels, `strategies` decides what to label and to select, `rounds` gets
the labels, and `result` reports the outcome.
"""
