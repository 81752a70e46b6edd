"""A model file as the pair style of LAMMPS, with its force bars and the guard.

The bars are error bars. The guard stops a run when the expected errors exceed their limits.
"""

from ase_uq.lammps.pair_style import PairStyle, attach

__all__ = ["PairStyle", "attach"]
