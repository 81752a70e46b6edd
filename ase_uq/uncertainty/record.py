"""`Result`: one structure's properties, apart from any model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from ase import Atoms

from ase_uq.data.keys import without_labels
from ase_uq.data.labels import with_results
from ase_uq.data.properties import ASE_RESULTS, OWN_PROPERTIES, PER_ATOM


@dataclass(slots=True)
class Result:
    """One structure's properties, under the calculator's names. What there is not is None."""

    atoms: Atoms
    energy: float
    free_energy: float
    uncertainty: float
    latent_distance: float
    out_of_distribution: bool
    novelty: np.ndarray
    force_uncertainty: np.ndarray | None = None
    energies: np.ndarray | None = None
    forces: np.ndarray | None = None
    stress: np.ndarray | None = None
    energy_deviation: float | None = None
    force_deviation: np.ndarray | None = None
    confidence: np.ndarray | None = None
    stress_uncertainty: float | None = None

    def snapshot(self) -> Atoms:
        """Return a copy of the atoms with the results attached, and bars in info and arrays."""
        values = {name: getattr(self, name) for name in (*ASE_RESULTS, *OWN_PROPERTIES)}
        values = {name: value for name, value in values.items() if value is not None}
        usual = {name: values.pop(name) for name in ASE_RESULTS if name in values}
        copy = with_results(without_labels(self.atoms), usual)
        copy.info["predicted_energy"] = self.energy  # so that it is never taken for a label
        for name, value in values.items():
            if name in PER_ATOM:
                copy.arrays[name] = value.copy()
            else:
                copy.info[name] = value
        return copy
