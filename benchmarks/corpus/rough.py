"""A rough physical potential: Morse-like pairs and a Gupta embedding, fitted to forces.

`baseline.py` tests whether a network extrapolates better when it only corrects such a model. The
energy is linear in its coefficients. All of them are at least zero, so the model repels at short
range and binds at long range.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from ase.stress import full_3x3_to_voigt_6_stress
from scipy.optimize import nnls

from ase_uq import Potential, Prediction
from ase_uq.structures.neighbors import find_pairs, forces_and_virials


@dataclass(frozen=True)
class RoughModelSettings:
    """The form of the model and its fit. The values were set by hand.

    An exponential of steepness a is exp(-a (r/r₀ - 1)), where r₀ is the sum of the covalent radii.
    """

    cutoff: float = 5.0
    """Å."""
    pair_terms: tuple[tuple[int, float], ...] = ((1, 10.0), (1, 5.0), (-1, 5.0), (-1, 2.5))
    """The sign and the steepness of each exponential in the pair energy."""
    density_steepness: float = 4.5
    """The steepness of a neighbour's part in the density ρ. The embedding energy is -√ρ."""
    smallest_density: float = 1e-4
    """This is added to ρ, so that the slope of its root is finite for a lone atom."""
    most_frames: int = 20
    """At most so many training frames are fitted."""
    pressure_weight: float = 0.3
    """1/Å. Over the root of the number of atoms, it weighs the virial's trace against a force."""
    ridge: float = 0.01
    """Times the root of the number of rows in the fit, it is the scale of the ridge penalty."""
    ridge_share: float = 0.1
    """The share of that scale which is applied to each coefficient."""


ROUGH = RoughModelSettings()


class RoughModel(Potential):
    """The rough potential, fitted to these labelled frames by non-negative least squares."""

    properties = ("energy", "energies", "forces", "stress")

    def __init__(self, frames: Sequence[Atoms]) -> None:
        self._elements = np.unique(np.concatenate([atoms.numbers for atoms in frames]))
        rows = []
        targets = []
        for atoms in frames[:: 1 + len(frames) // ROUGH.most_frames]:
            _, forces, virials = self._basis(atoms)
            rows.append(forces.reshape(len(forces), -1).T)
            targets.append(atoms.get_forces().ravel())
            if atoms.pbc.all():  # fit the pressure too, taken as zero if there is no stress label
                stress = atoms.calc.results.get("stress", np.zeros(6))
                weight = ROUGH.pressure_weight / np.sqrt(len(atoms))
                rows.append(weight * np.trace(virials, axis1=1, axis2=2)[None])
                targets.append([weight * atoms.cell.volume * stress[:3].sum()])
        design = np.vstack(rows)
        ridge = ROUGH.ridge * np.sqrt(len(design)) * np.eye(design.shape[1])
        targets.append(np.zeros(len(ridge)))
        design = np.vstack([design, ROUGH.ridge_share * ridge])
        self._coefficients, _ = nnls(design, np.concatenate(targets))

    def predict(self, atoms: Atoms) -> Prediction:
        """Return the energies, the forces and, for a periodic cell, the stress."""
        energies, forces, virial = (
            np.tensordot(self._coefficients, by_term, 1) for by_term in self._basis(atoms)
        )
        stress = full_3x3_to_voigt_6_stress(virial) / atoms.cell.volume if atoms.pbc.all() else None
        return Prediction(energies.sum(), energies[:, None], forces, energies, stress)

    def _basis(self, atoms: Atoms) -> tuple[np.ndarray, ...]:
        """Return each term's atomic energies (K, N), forces (K, N, 3) and virial (K, 3, 3)."""
        pairs = find_pairs(atoms, ROUGH.cutoff)
        count = len(atoms)
        r = pairs.distances()
        pair_elements = np.sort(atoms.numbers[pairs.ends], axis=1)
        covalent_length = covalent_radii[pair_elements].sum(axis=1)
        envelope = (1 - (r / ROUGH.cutoff) ** 4) ** 2
        envelope_slope = -8 * r**3 / ROUGH.cutoff**4 * (1 - (r / ROUGH.cutoff) ** 4)

        def decay(steepness: float) -> tuple[np.ndarray, np.ndarray]:
            """Return each pair's exponential, faded towards the cutoff, and its slope by r."""
            values = np.exp(-steepness * (r / covalent_length - 1))
            return values * envelope, values * (
                envelope_slope - envelope * steepness / covalent_length
            )

        def sum_by_atom(values: np.ndarray) -> np.ndarray:
            return np.bincount(pairs.ends.ravel(), np.repeat(values, 2), count)

        terms = []  # each is its atomic energies (N,), and its derivative by each pair's distance
        for sign, steepness in ROUGH.pair_terms:
            values, slopes = decay(steepness)
            for element_pair in combinations_with_replacement(self._elements, 2):
                chosen = sign * (pair_elements == element_pair).all(axis=1)
                terms.append((sum_by_atom(chosen * values) / 2, chosen * slopes))
        values, slopes = decay(ROUGH.density_steepness)
        roots = np.sqrt(sum_by_atom(values) + ROUGH.smallest_density)
        for element in self._elements:
            chosen = atoms.numbers == element
            root_slopes = (chosen / roots / 2)[pairs.ends].sum(axis=1)
            terms.append((-roots * chosen, -slopes * root_slopes))
        derivatives = [
            forces_and_virials(*pairs, (slopes / r)[:, None] * pairs.vectors, count)
            for _, slopes in terms
        ]
        forces, virials = map(np.array, zip(*derivatives, strict=True))
        return np.array([energies for energies, _ in terms]), forces, virials.sum(axis=1)
