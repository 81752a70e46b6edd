"""Morse springs between a molecule's atoms, which stand in for a model that does not know it.

A model far from its data has curvatures and anharmonicities of any size. These springs are crude,
but smooth, and their bonds have about the stiffness and the anharmonicity of real ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ase import Atoms
from ase.data import covalent_radii


@dataclass(frozen=True)
class SpringSettings:
    """The springs. The values are typical of bonds between light elements."""

    stiffness: float = 30.0
    """eV/Å². That of a single bond, whose length is the sum of the covalent radii."""
    decay: float = 5.0
    """The stiffness falls with this power of the distance, so a triple bond has three times it."""
    steepness: float = 2.0
    """1/Å. Morse's parameter, which sets the anharmonicity."""


SPRINGS = SpringSettings()


class Springs:
    """An `Evaluate` for the springs that are at rest in this molecule."""

    def __init__(self, atoms: Atoms) -> None:
        self._first, self._second = np.triu_indices(len(atoms), 1)
        self._lengths = atoms.get_all_distances()[self._first, self._second]
        radii = covalent_radii[atoms.numbers]
        bond_lengths = radii[self._first] + radii[self._second]
        stiffnesses = SPRINGS.stiffness * (bond_lengths / self._lengths) ** SPRINGS.decay
        self._depths = stiffnesses / (2 * SPRINGS.steepness**2)

    def __call__(self, frames: Sequence[Atoms]) -> tuple[np.ndarray, np.ndarray]:
        positions = np.array([atoms.positions for atoms in frames])
        vectors = positions[:, self._second] - positions[:, self._first]
        lengths = np.linalg.norm(vectors, axis=2)
        decays = np.exp(-SPRINGS.steepness * (lengths - self._lengths))
        slopes = 2 * SPRINGS.steepness * self._depths * (1 - decays) * decays
        pulls = (slopes / lengths)[..., None] * vectors
        gradients = np.zeros_like(positions)
        np.add.at(gradients.swapaxes(0, 1), self._second, pulls.swapaxes(0, 1))
        np.add.at(gradients.swapaxes(0, 1), self._first, -pulls.swapaxes(0, 1))
        return (1 - decays) ** 2 @ self._depths, gradients.reshape(len(frames), -1)
