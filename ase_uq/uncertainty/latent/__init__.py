"""Distances from the latent vectors of a training set. It works on arrays alone."""
