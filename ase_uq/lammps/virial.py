"""A model's Pulay stress in the pressure of LAMMPS."""

from __future__ import annotations

from typing import Any

import numpy as np

from ase_uq.potentials.pulay import DIAGONAL, PulayStress

FIX = "ase_uq_pulay"


class PulayVirial:
    """A fix that adds to the virial. The pair style cannot, since its virial comes from forces."""

    def __init__(self, lmp: Any) -> None:
        self._lmp = lmp
        self._virial = 0.0
        lmp.command(f"fix {FIX} all external pf/callback 1 1")
        lmp.set_fix_external_callback(FIX, self._hand_over, lmp)

    def set(self, pulay: PulayStress) -> None:
        """Take the value for the forces that are being computed."""
        low, high, *_, periodic, _ = self._lmp.extract_box()
        volume = np.prod(np.subtract(high, low))
        # The virial of LAMMPS has the sign of a pressure.
        self._virial = -pulay.virial(self._lmp.get_natoms(), volume) if any(periodic) else 0.0

    def _hand_over(self, lmp: Any, step: int, count: int, ids: Any, x: Any, forces: Any) -> None:
        """Use the value once, so that none is left when another pair style takes over."""
        if count:
            forces[:] = 0.0
        lmp.fix_external_set_virial_global(FIX, (self._virial * DIAGONAL).tolist())
        self._virial = 0.0
