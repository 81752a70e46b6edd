"""Keeping what a model knew, when it goes on learning without its training data.

Structures like those data are generated from the model file and labelled by the model itself. These
"recalled" structures then stand in for the data in each retraining.
"""
