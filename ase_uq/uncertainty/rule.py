"""The rule that turns signals into the error to expect outside the calibration data.

That estimate is small for structures like the calibration set. A default bar is the larger of it
and the conformal bar. The constants were fitted on the seen cases of benchmarks/shift.py.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from ase import Atoms

from ase_uq.runtime.compiling import compiled
from ase_uq.storage.arrays import ELEMENTS, NamedArrays, checked
from ase_uq.structures.geometry import has_stress
from ase_uq.uncertainty.conformal.scores import CalibrationErrors
from ase_uq.uncertainty.signals import Signals
from ase_uq.uncertainty.signals.neighborhood import around

WIDE_CELL = 10.5
"""Å from which a cell is wide enough to show what a larger one is like."""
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


class Inputs(NamedTuple):
    """The signals whose usual range the rule needs."""

    atoms: np.ndarray
    """(A, 3): `SurroundingsDistance.atoms`."""
    structures: np.ndarray
    """(S, 3): `SurroundingsDistance.structures`, and the number of fragments."""

    @classmethod
    def of(cls, signals: Signals) -> Inputs:
        atoms, distances = signals.surroundings
        structures = np.empty((len(distances), 3))
        structures[:, :2] = distances
        structures[:, 2] = signals.totals(signals.fragments == np.arange(len(atoms)))
        return cls(atoms, structures)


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


@dataclass(frozen=True)
class Rule(NamedArrays):
    """Where the calibration set ends, and how large its errors are."""

    usual: np.ndarray
    """(119,): the force error in eV/Å that nine in ten atoms of each element stay under."""
    edges: np.ndarray
    """(119, 3): the same for the two distances of the surroundings, and the latent one."""
    limits: np.ndarray
    """(4,): the highest strangeness of an atom, and the highest three measures of a structure."""
    sizes: np.ndarray
    """The atom counts that occur."""
    size_risks: np.ndarray
    """(2,) from 0 to 1: how much it matters if a molecule, or a cell, has another size."""
    volumes: np.ndarray
    """(2,): the least and most Å³ an atom; NaN if no stress is defined."""

    @classmethod
    def of(cls, errors: CalibrationErrors, found: Inputs, frames: Sequence[Atoms]) -> Rule:
        """Describe the calibration structures."""

        def by_element(values: np.ndarray) -> np.ndarray:
            known = ~np.isnan(values)
            table = np.full(ELEMENTS, np.quantile(values[known], 0.9))
            for number in np.flatnonzero(np.bincount(errors.numbers[known]) >= 10):
                table[number] = np.quantile(values[known & (errors.numbers == number)], 0.9)
            return table

        forces = errors.force_errors
        if np.isnan(forces).all():  # then the energy errors set the size, over a third of an Å
            forces = (3 * errors.energy_errors / errors.sizes)[errors.owners]
        edges = np.column_stack(list(map(by_element, (*found.atoms.T[:2], errors.atom_distances))))
        atoms = (found.atoms[:, :2] / edges[errors.numbers, :2]).max(axis=1)
        worst = np.maximum.reduceat(atoms, np.cumsum(errors.sizes) - errors.sizes)
        limits = [np.quantile(own, 0.99, method="higher") for own in (worst, *found.structures.T)]
        # Where every size recurs, a molecule of another size is something new. In a narrow cell, an
        # atom's far neighbours are images of each other, and a model never sees them move apart.
        sizes = np.unique([len(atoms) for atoms in frames])
        widest = max(_width(atoms) for atoms in frames)
        risks = 10 * len(sizes) <= len(frames), np.clip((WIDE_CELL - widest) / 2.5, 0, 1)
        volumes = [a.cell.volume / len(a) for a in frames if has_stress(a)] or [np.nan]
        rest = np.array(risks, dtype=float), np.array([min(volumes), max(volumes)])
        return cls(by_element(forces), edges, np.array(limits), sizes, *rest)

    def estimates(self, signals: Signals) -> Estimates:
        """Return the errors that are to be expected this far outside the calibration data."""
        found, numbers, sizes = Inputs.of(signals), signals.numbers, signals.sizes
        risks, stop = np.zeros((len(sizes), 2)), 0
        for row, (size, atoms) in enumerate(zip(sizes, signals.frames, strict=True)):
            stop += size
            if not any(atoms.pbc.tolist()):
                risks[row, 0] = self.size_risks[0] * (size not in self.sizes)
            elif size > LARGER * self.sizes[-1] and self.size_risks[1]:
                # A cell that is only repeated has no more different atoms than before.
                steps = np.diff(np.sort(np.log(found.atoms[stop - size : stop, 1])))
                risks[row, 1] = self.size_risks[1] * (np.sum(steps > 1e-7) > self.sizes[-1])
        strangeness = _strangeness(found.atoms, numbers, self.edges)
        nearby = around(signals, strangeness[:, None], power=1)[:, 0]
        measured = strangeness, nearby, found.structures, signals.atom_nearest, risks
        estimates = Estimates(
            *_estimates(*measured, numbers, sizes, self.usual, self.edges, self.limits)
        )
        if not any(least := [prediction.least_bar for prediction in signals.predictions]):
            return estimates
        more = np.maximum(least - estimates.energies, 0)
        shares = estimates.shares + np.repeat(more / sizes, sizes)
        return estimates._replace(energies=estimates.energies + more, shares=shares)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Rule:
        return cls(
            checked(arrays, "usual", (ELEMENTS,)),
            checked(arrays, "edges", (ELEMENTS, 3)),
            checked(arrays, "limits", (4,)),
            checked(arrays, "sizes", (None,), "i"),
            checked(arrays, "size_risks", (2,)),
            checked(arrays, "volumes", (2,), finite=False),
        )


def _width(atoms: Atoms) -> float:
    """Return the least distance in Å between opposite faces of a cell; zero for a molecule."""
    if not atoms.pbc.any():
        return 0.0
    return float(1 / np.linalg.norm(np.linalg.pinv(atoms.cell[atoms.pbc]), axis=0).max())


@compiled
def _strangeness(found: np.ndarray, numbers: np.ndarray, edges: np.ndarray) -> np.ndarray:
    strangeness = np.empty(len(numbers))
    for atom in range(len(numbers)):
        edge, contact = edges[numbers[atom]], NEW_CONTACT * found[atom, 2]
        strangeness[atom] = max(found[atom, 0] / edge[0], found[atom, 1] / edge[1], contact)
    return strangeness


@compiled
def _estimates(
    own: np.ndarray,
    around: np.ndarray,
    wholes: np.ndarray,
    latent: np.ndarray,
    risks: np.ndarray,
    numbers: np.ndarray,
    sizes: np.ndarray,
    usual: np.ndarray,
    edges: np.ndarray,
    limits: np.ndarray,
) -> tuple[np.ndarray, ...]:
    shares, forces = np.empty(len(numbers)), np.empty(len(numbers))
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
            virials[index] += unit * (virial + VIRIAL_LOCAL * (local * shared + larger))
    return energies, forces, virials, own, shares


@compiled
def _step(value: float, term: tuple[float, float, float]) -> float:
    return np.tanh(term[2] * max(value - term[1], 0.0))


@compiled
def _grown(excess: float, term: tuple[float, float, float]) -> float:
    """Rise from zero as a square, and go over to the term's power."""
    if excess <= 0:
        return 0.0
    return term[0] * excess**2 / (excess + 0.3) * (1 + excess) ** (term[2] - 1)
