"""A rough physical model: Morse-like pairs and a Gupta embedding, fitted to forces.

All its coefficients are at least zero, so it repels at short range and binds at long range.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations_with_replacement

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from ase.stress import full_3x3_to_voigt_6_stress
from scipy.optimize import nnls

from ase_uq import Potential, Prediction
from ase_uq.structures.neighbors import find_pairs, forces_and_virials

CUTOFF = 5.0
TERMS = ((1, 10.0), (1, 5.0), (-1, 5.0), (-1, 2.5))
"""The sign and the steepness of each exponential, in units of the pair's covalent length."""
DENSITY_RATE = 4.5


class RoughModel(Potential):
    properties = ("energy", "energies", "forces", "stress")

    def __init__(self, frames: Sequence[Atoms]) -> None:
        self._elements = np.unique(np.concatenate([atoms.numbers for atoms in frames]))
        rows = []
        targets = []
        for atoms in frames[:: 1 + len(frames) // 20]:
            _, forces, virials = self._basis(atoms)
            rows.append(forces.reshape(len(forces), -1).T)
            targets.append(atoms.get_forces().ravel())
            if atoms.pbc.all():  # the data's own pressure where they state one, and else none
                stress = atoms.calc.results.get("stress", np.zeros(6))
                weight = 0.3 / np.sqrt(len(atoms))
                rows.append(weight * np.trace(virials, axis1=1, axis2=2)[None])
                targets.append([weight * atoms.cell.volume * stress[:3].sum()])
        design = np.vstack(rows)
        ridge = 0.01 * np.sqrt(len(design)) * np.eye(design.shape[1])
        targets.append(np.zeros(len(ridge)))
        self._coefficients = nnls(np.vstack([design, 0.1 * ridge]), np.concatenate(targets))[0]

    def predict(self, atoms: Atoms) -> Prediction:
        energies, forces, virial = (
            np.tensordot(self._coefficients, v, 1) for v in self._basis(atoms)
        )
        stress = full_3x3_to_voigt_6_stress(virial) / atoms.cell.volume if atoms.pbc.all() else None
        return Prediction(energies.sum(), energies[:, None], forces, energies, stress)

    def _basis(self, atoms: Atoms) -> tuple[np.ndarray, ...]:
        """Return each term's atomic energies (K, N), forces (K, N, 3) and virial (K, 3, 3)."""
        pairs = find_pairs(atoms, CUTOFF)
        count = len(atoms)
        r = pairs.distances()
        ends = np.sort(atoms.numbers[pairs.ends], axis=1)
        length = covalent_radii[ends].sum(axis=1)
        envelope = (1 - (r / CUTOFF) ** 4) ** 2
        falling = -8 * r**3 / CUTOFF**4 * (1 - (r / CUTOFF) ** 4)

        def decay(rate: float) -> tuple[np.ndarray, np.ndarray]:
            values = np.exp(-rate * (r / length - 1))
            return values * envelope, values * (falling - envelope * rate / length)

        def by_atom(values: np.ndarray) -> np.ndarray:
            return np.bincount(pairs.ends.ravel(), np.repeat(values, 2), count)

        terms = []
        for sign, rate in TERMS:
            values, slopes = decay(rate)
            for kind in combinations_with_replacement(self._elements, 2):
                chosen = sign * (ends == kind).all(axis=1)
                terms.append((by_atom(chosen * values) / 2, chosen * slopes))
        values, slopes = decay(DENSITY_RATE)
        roots = np.sqrt(by_atom(values) + 1e-4)
        for element in self._elements:
            chosen = atoms.numbers == element
            terms.append((-roots * chosen, -slopes * (chosen / roots / 2)[pairs.ends].sum(axis=1)))
        derivatives = [
            forces_and_virials(*pairs, (slopes / r)[:, None] * pairs.vectors, count)
            for _, slopes in terms
        ]
        forces, virials = map(np.array, zip(*derivatives, strict=True))
        return np.array([energies for energies, _ in terms]), forces, virials.sum(axis=1)
