"""A model file as the pair style of LAMMPS, with its force bars and the guard."""

from ase_uq.lammps.pair_style import PairStyle, attach

__all__ = ["PairStyle", "attach"]
