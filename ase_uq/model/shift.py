"""An estimate of the errors outside the calibration data, from each atom's surroundings.

`Growth` turns `Strangeness` into errors, which are small for structures like the calibration set.
A default bar is the larger of this estimate and the conformal bar, so it keeps its promise there.
The constants were fitted on the seen cases of benchmarks/shift.py, and rounded.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np
from ase import Atoms

from ase_uq.model.surroundings import Strangeness
from ase_uq.potentials.base import REACH
from ase_uq.runtime.compiling import compiled
from ase_uq.storage.arrays import ELEMENTS, checked
from ase_uq.structures.neighbors import Pairs

LARGER = 1.3
"""How many times more atoms make a larger cell."""
NEW_CONTACT = 10.0
"""The least strangeness of an atom in a closer contact than its two elements ever were."""
ROUGH, ROUGH_POWER = 0.1, 0.2
"""Away from its data, a model with errors under this many eV/Å loses some of its lead."""
HUGE = 5.0
"""eV/Å. An error is seldom larger than the forces themselves, so from here on it grows slowly."""

# Each term is (size in usual errors, the strangeness where it sets in, power or steepness).
FORCE_LOCAL, FORCE_SHARED, FORCE_ODD_ATOM = (1.5, 0.55, 1.6), (4.2, 1.8, 2.7), (2.2, 1.0, 4.0)
ENERGY_LOCAL, ENERGY_SHARED = (4.0, 0.7, 0.2), (2.5, 1.6, 0.4)
FORCE_RISK, ENERGY_RISK, VIRIAL_LOCAL, VIRIAL_SHARED = 1.9, 0.24, 0.55, 40.0
"""Those of an energy or a virial are in usual errors times Å, for each atom."""
NOTICED, UNNOTICED = 3.6, 0.13
"""The novelty over 1 at which half of a local energy term counts, and its least share."""
ALONE = 1.4
"""An atom that is over this many times as strange as its neighbourhood is mostly a thermal move."""


class Estimates(NamedTuple):
    """Errors that about nine in ten stay under, for S structures with A atoms."""

    energies: np.ndarray
    """(S,) in eV."""
    forces: np.ndarray
    """(A,) in eV/Å."""
    virials: np.ndarray
    """(S,) in eV: a stress times the volume."""
    strangeness: np.ndarray
    """(A,): 1 for the atom at the edge of nine tenths of the calibration set."""
    shares: np.ndarray
    """(A,) in eV: each atom's part of ``energies``."""
    virial_shares: np.ndarray
    """(A,) in eV: and of ``virials``."""


@dataclass(frozen=True)
class Growth:
    """Where the calibration set ends, and how large its errors are."""

    usual: np.ndarray
    """(119,): the force error in eV/Å that nine in ten atoms of each element stay under."""
    edges: np.ndarray
    """(119, 3): the same for the two distances of `Strangeness`, and for the latent distance."""
    limits: np.ndarray
    """(4,): the highest strangeness of an atom, and the highest three measures of a structure."""
    sizes: np.ndarray
    """The atom counts that occur."""
    size_risks: np.ndarray
    """(2,) from 0 to 1: how much it matters if a molecule, or a cell, has another size."""
    volumes: np.ndarray
    """(2,): the least and most Å³ an atom; NaN if no stress is defined."""

    def estimates(
        self, found: Strangeness, latent: np.ndarray, frames: Sequence[Atoms], pairs: Pairs
    ) -> Estimates:
        """Return the estimates for structures whose atoms have these ``latent`` distances (A,)."""
        risks, sizes, stop = np.zeros((len(frames), 2)), [len(atoms) for atoms in frames], 0
        for row, (size, atoms) in enumerate(zip(sizes, frames, strict=True)):
            stop += size
            if not any(atoms.pbc.tolist()):
                risks[row, 0] = self.size_risks[0] * (size not in self._sizes)
            elif size > LARGER * self.sizes[-1] and self.size_risks[1]:
                # A cell that is only repeated has no more different atoms than before.
                steps = np.diff(np.sort(np.log(found.atoms[stop - size : stop, 1])))
                risks[row, 1] = self.size_risks[1] * (np.sum(steps > 1e-7) > self.sizes[-1])
        numbers = np.concatenate([atoms.arrays["numbers"] for atoms in frames])
        own = self.usual, self.edges, self.limits
        return Estimates(*_estimates(*found, latent, risks, numbers, np.array(sizes), *pairs, *own))

    @cached_property
    def _sizes(self) -> frozenset[int]:
        return frozenset(self.sizes.tolist())

    def arrays(self) -> dict[str, np.ndarray]:
        return {own.name: getattr(self, own.name) for own in fields(self)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Growth:
        return cls(
            checked(arrays, "usual", (ELEMENTS,)),
            checked(arrays, "edges", (ELEMENTS, 3)),
            checked(arrays, "limits", (4,)),
            checked(arrays, "sizes", (None,), "i"),
            checked(arrays, "size_risks", (2,)),
            checked(arrays, "volumes", (2,), finite=False),
        )


@compiled
def _estimates(
    found: np.ndarray,
    wholes: np.ndarray,
    latent: np.ndarray,
    risks: np.ndarray,
    numbers: np.ndarray,
    sizes: np.ndarray,
    ends: np.ndarray,
    vectors: np.ndarray,
    usual: np.ndarray,
    edges: np.ndarray,
    limits: np.ndarray,
) -> tuple[np.ndarray, ...]:
    shares, virial_shares = np.empty(len(numbers)), np.empty(len(numbers))
    own, forces = np.empty(len(numbers)), np.empty(len(numbers))
    for atom in range(len(own)):
        edge, contact = edges[numbers[atom]], NEW_CONTACT * found[atom, 2]
        own[atom] = max(found[atom, 0] / edge[0], found[atom, 1] / edge[1], contact)
    around = _of_neighborhoods(own, ends, vectors)
    energies, virials, stop = np.zeros(len(sizes)), np.zeros(len(sizes)), 0
    for index in range(len(sizes)):
        start, stop = stop, stop + sizes[index]
        drift, spread, fragments = wholes[index]
        novel, larger = max(risks[index, 0], 1.0 * (fragments > limits[3])), risks[index, 1]
        shared = max(_step(spread / limits[2], FORCE_SHARED), larger)
        odd = FORCE_ODD_ATOM[0] * _step(own[start:stop].max() / limits[0], FORCE_ODD_ATOM)
        least = max(FORCE_SHARED[0] * shared, odd, FORCE_RISK * novel)
        for atom in range(start, stop):
            unit, edge = usual[numbers[atom]], edges[numbers[atom]]
            unit += shared * max(ROUGH**ROUGH_POWER * unit ** (1 - ROUGH_POWER) - unit, 0.0)
            # A force comes from the energies of the atoms around, so their strangeness counts too.
            near = max(own[atom], around[atom])
            local = FORCE_LOCAL[0] * max(near - FORCE_LOCAL[1], 0.0) ** FORCE_LOCAL[2]
            forces[atom] = unit * (local + least)
            if forces[atom] > HUGE:
                forces[atom] = HUGE * (1 + np.log(forces[atom] / HUGE))
            # An odd atom whose latent is familiar is mostly a rare thermal move, and does no harm.
            noticed = max(latent[atom] / edge[2] - 1, 0.0) ** 3
            noticed = UNNOTICED + noticed / (noticed + NOTICED**3)
            noticed *= min(ALONE * around[atom] / own[atom], 1.0) ** 3
            energy = noticed * _grown(own[atom] - ENERGY_LOCAL[1] * limits[0], ENERGY_LOCAL)
            moved = max(drift - ENERGY_SHARED[1] * limits[1], 0.0) / edge[0]
            energy += _grown(moved, ENERGY_SHARED) + ENERGY_RISK * max(novel, larger)
            shares[atom] = unit * energy
            energies[index] += shares[atom]
            virial = VIRIAL_SHARED * moved / np.sqrt(1 + moved)
            virial_shares[atom] = unit * (virial + VIRIAL_LOCAL * (local * shared + larger))
            virials[index] += virial_shares[atom]
    return energies, forces, virials, own, shares, virial_shares


@compiled
def _of_neighborhoods(own: np.ndarray, ends: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return the root mean square over each atom and its neighbours."""
    around, weights = own**2, np.ones(len(own))
    for pair in range(len(ends)):
        weight = (
            1 - (vectors[pair, 0] ** 2 + vectors[pair, 1] ** 2 + vectors[pair, 2] ** 2) / REACH**2
        )
        if weight > 0:
            for side in range(2):
                around[ends[pair, side]] += weight * own[ends[pair, 1 - side]] ** 2
                weights[ends[pair, side]] += weight
    return np.sqrt(around / weights)


@compiled
def _step(value: float, term: tuple[float, float, float]) -> float:
    return np.tanh(term[2] * max(value - term[1], 0.0))


@compiled
def _grown(excess: float, term: tuple[float, float, float]) -> float:
    """Rise from zero as a square, and go over to the term's power."""
    if excess <= 0:
        return 0.0
    return term[0] * excess**2 / (excess + 0.3) * (1 + excess) ** (term[2] - 1)
