"""Potentials: one small protocol (`base`) and its backends."""

BACKENDS = {"gmp": ("ase_uq.potentials.gmp", "GMPPotential")}
"""The only classes that a model file can name, as (module, class)."""
