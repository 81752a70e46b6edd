"""Adding to the pressure in LAMMPS what the model's forces do not carry.

That is a Pulay stress, which is a nearly constant part of the stress of a plane-wave DFT code, and
the change of a Coulomb sum with the shape of the cell.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ase_uq.potentials.pulay import PulayStress

FIX_ID = "ase_uq_pulay"
"""The ID of the ``fix external`` in LAMMPS. The manual names it, so scripts may too."""
COMPONENTS = (0, 1, 2, 0, 0, 1), (0, 1, 2, 1, 2, 2)
"""The rows and the columns of a virial's six components, in the order of LAMMPS."""


class FurtherVirial:
    """A fix that adds to the virial. The pair style cannot, since its virial comes from forces."""

    def __init__(self, lmp: Any) -> None:
        self._lmp = lmp
        self._virial = np.zeros((3, 3))
        # The two numbers make LAMMPS call the callback, and apply its result, at every step.
        lmp.command(f"fix {FIX_ID} all external pf/callback 1 1")
        lmp.set_fix_external_callback(FIX_ID, self._fix_callback, lmp)

    def set(self, pulay: PulayStress, of_charges: np.ndarray | float) -> None:
        """Store the virial of the present cell, for the fix to add later in this step.

        ``of_charges`` (3, 3) is a derivative of the energy by the strain, in eV.
        """
        low, high, *_, periodic, _ = self._lmp.extract_box()
        volume = np.prod(np.subtract(high, low))
        of_pulay = pulay.virial(self._lmp.get_natoms(), volume) if any(periodic) else 0.0
        # The virial of LAMMPS has the sign of a pressure.
        self._virial = -(of_pulay * np.eye(3) + of_charges)

    def _fix_callback(self, lmp: Any, step: int, count: int, ids: Any, x: Any, forces: Any) -> None:
        """Give LAMMPS the virial and no forces.

        The value is used once, so that none is left when another pair style takes over.
        """
        if count:
            forces[:] = 0.0
        lmp.fix_external_set_virial_global(FIX_ID, self._virial[COMPONENTS].tolist())
        self._virial = np.zeros((3, 3))
