"""The three kinds of training that `ase_uq.train` does: from scratch, from a base, a student."""
