"""Distances from the latents of a training set. Arrays in, arrays out."""
