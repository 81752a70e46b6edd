"""Finding which proposed structure a returned result belongs to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from ase_uq.data.labels import checked_labels, with_results
from ase_uq.learning.storage.folder import Job
from ase_uq.structures.neighbors import find_pairs

MATCHING_RANGE, TOLERANCE = 3.5, 2e-3
"""Å. Interatomic distances up to this range must agree within the tolerance."""
RADII = 2.5
"""The range is at least this many covalent radii, or atoms like potassium would have no pairs."""


class Matcher:
    """Compares by distances, since DFT codes drop keys, sort atoms, wrap them and add boxes."""

    def __init__(self, jobs: Iterable[Job]) -> None:
        self._jobs = defaultdict(list)
        for job in jobs:
            self._jobs[job.atoms.get_chemical_formula()].append(
                (job, _distances(job.atoms, _range(job.atoms)))
            )

    def __call__(self, atoms: Atoms) -> list[Job]:
        """Return the jobs that this structure can be, the likeliest first."""
        reach, matches = _range(atoms), []
        found = _distances(atoms, reach + 2 * TOLERANCE)
        for job, wanted in self._jobs[atoms.get_chemical_formula()]:
            gaps = [
                _gap(wanted.get(pair, np.empty(0)), found.get(pair, np.empty(0)), reach)
                for pair in {*wanted, *found}
            ]
            if (gap := max(gaps, default=0.0)) < TOLERANCE:
                matches.append((atoms.info.get("job") != job.number, gap, job.number, job))
        return [match[-1] for match in sorted(matches)]


def in_proposed_order(result: Atoms, proposed: Atoms) -> Atoms:
    """Return the result's geometry and labels, in the proposal's order and with its tags."""
    costs = cdist(_surroundings(proposed), _surroundings(result))
    # Among atoms with equal surroundings, the nearest in space.
    costs += 1e-3 * cdist(proposed.positions, result.positions)
    order = linear_sum_assignment(costs + 1e6 * (proposed.numbers[:, None] != result.numbers))[1]
    own, labels = proposed.copy(), checked_labels(result.calc.results, len(result))
    own.positions, own.cell, own.pbc = result.positions[order], result.cell, result.pbc
    return with_results(
        own, labels | ({"forces": labels["forces"][order]} if "forces" in labels else {})
    )


def _range(atoms: Atoms) -> float:
    return max(MATCHING_RANGE, RADII * covalent_radii[atoms.numbers].max())


def _surroundings(atoms: Atoms) -> np.ndarray:
    """Return a few smooth sums (N, 4) over each atom's neighbours."""
    pairs, sums = find_pairs(atoms, _range(atoms)), np.zeros((len(atoms), 4))
    terms = (_range(atoms) - pairs.distances())[:, None] ** np.arange(1, 5)
    for own, other in (pairs.ends.T, pairs.ends.T[::-1]):
        np.add.at(sums, own, terms * np.sqrt(atoms.numbers[other])[:, None])
    return sums


def _distances(atoms: Atoms, reach: float) -> dict[tuple[int, int], np.ndarray]:
    """Return the sorted distances between each two elements."""
    pairs = find_pairs(atoms, reach)
    elements, distances = np.sort(atoms.numbers[pairs.ends], axis=1), pairs.distances()
    return {
        (a, b): np.sort(distances[(elements == (a, b)).all(axis=1)])
        for a, b in np.unique(elements, axis=0).tolist()
    }


def _gap(wanted: np.ndarray, found: np.ndarray, reach: float) -> float:
    if len(found) < len(wanted) or (found[len(wanted) :] < reach - TOLERANCE).any():
        return np.inf
    return float(abs(found[: len(wanted)] - wanted).max(initial=0))
