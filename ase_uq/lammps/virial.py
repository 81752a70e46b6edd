"""Adding a model's Pulay stress to the pressure that LAMMPS computes.

The stress of a plane-wave DFT code can have a nearly constant part that is not the slope of its
energy. A model that has learned it keeps it as a separate term, which no force carries.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ase_uq.potentials.pulay import DIAGONAL, PulayStress

FIX_ID = "ase_uq_pulay"
"""The ID of the ``fix external`` in LAMMPS."""


class PulayVirial:
    """A fix that adds to the virial. The pair style cannot, since its virial comes from forces."""

    def __init__(self, lmp: Any) -> None:
        self._lmp = lmp
        self._virial = 0.0
        # The two numbers make LAMMPS call the callback, and apply its result, at every step.
        lmp.command(f"fix {FIX_ID} all external pf/callback 1 1")
        lmp.set_fix_external_callback(FIX_ID, self._fix_callback, lmp)

    def set(self, pulay: PulayStress) -> None:
        """Store the Pulay virial of the present cell, for the fix to add later in this step."""
        low, high, *_, periodic, _ = self._lmp.extract_box()
        volume = np.prod(np.subtract(high, low))
        # The virial of LAMMPS has the sign of a pressure.
        self._virial = -pulay.virial(self._lmp.get_natoms(), volume) if any(periodic) else 0.0

    def _fix_callback(self, lmp: Any, step: int, count: int, ids: Any, x: Any, forces: Any) -> None:
        """Give LAMMPS the virial and no forces.

        The value is used once, so that none is left when another pair style takes over.
        """
        if count:
            forces[:] = 0.0
        # DIAGONAL is the unit tensor in Voigt form.
        lmp.fix_external_set_virial_global(FIX_ID, (self._virial * DIAGONAL).tolist())
        self._virial = 0.0
