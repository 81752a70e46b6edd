"""Learning from a pool of candidate structures."""
