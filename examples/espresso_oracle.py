"""Quantum ESPRESSO as the oracle. It needs pw.x on the PATH, and a folder of pseudopotentials.

export ESPRESSO_PSEUDO=~/pseudo
ase-uq learn run --relax start.xyz --oracle espresso_oracle:make --workers 2
"""

import os
from pathlib import Path

from ase.calculators.espresso import Espresso, EspressoProfile

PSEUDO = Path(os.environ.get("ESPRESSO_PSEUDO", "pseudo")).expanduser().absolute()


def make():
    """Return a new calculator. It is called for each job, which has a folder of its own."""
    return Espresso(
        profile=EspressoProfile("pw.x", PSEUDO),  # or "mpirun -np 8 pw.x"
        pseudopotentials={path.name.split(".")[0]: path.name for path in PSEUDO.glob("*.upf")},
        # A single point, which prints its forces and its stress.
        input_data={"tprnfor": True, "tstress": True, "ecutwfc": 25, "conv_thr": 1e-8},
        kpts=None,
    )
