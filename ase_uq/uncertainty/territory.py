"""Finding where the training and calibration data end, for `ase_uq.uncertainty.shift`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from ase_uq.potentials.chunks import in_chunks
from ase_uq.potentials.repulsion import shortest_distances
from ase_uq.runtime.threads import one_blas_thread
from ase_uq.storage.arrays import ELEMENTS
from ase_uq.structures.geometry import has_stress
from ase_uq.structures.neighbors import Pairs, all_pairs
from ase_uq.uncertainty.conformal.scores import CalibrationErrors
from ase_uq.uncertainty.shift import (
    CODES,
    ORDERS,
    Growth,
    Strangeness,
    Surroundings,
    described,
    radial_table,
)

RIDGE, MOST_ATOMS = 1e-8, 40_000
WIDE_CELL = 10.5
"""Å from which a cell is wide enough to show what a larger one is like."""


def surroundings_of(frames: Sequence[Atoms], reach: float) -> Surroundings:
    """Describe the training structures, out to ``reach`` in Å."""
    elements = np.unique(np.concatenate([atoms.numbers for atoms in frames]))
    width, groups = min(len(elements), CODES), np.full(ELEMENTS, len(elements))
    codes, groups[elements] = np.full((ELEMENTS, width), 1.5), np.arange(len(elements))
    drawn = np.linalg.qr(np.random.default_rng(0).normal(size=(len(elements), width)))[0]
    codes[elements] = drawn / np.linalg.norm(drawn, axis=1, keepdims=True)
    table, shortest = radial_table(codes, reach), np.full((ELEMENTS, ELEMENTS), np.inf)
    every, parts = 1 + sum(map(len, frames)) // MOST_ATOMS, list[tuple[np.ndarray, ...]]()
    for _, chunk in in_chunks(frames):
        numbers = np.concatenate([atoms.numbers for atoms in chunk])
        pairs = all_pairs(chunk, reach)
        shortest = np.minimum(shortest, shortest_distances(numbers, pairs))
        rare = np.bincount(numbers)[numbers] < 0.02 * len(numbers)
        kept = rare | (np.random.default_rng(len(parts)).random(len(numbers)) < 1 / every)
        values = described(table, width, numbers, pairs)[kept]
        parts.append((groups[numbers[kept]], values, neighbor_counts(numbers, pairs)[kept]))
    own, values, counts = map(np.concatenate, zip(*parts, strict=True))
    members = [(own == group) | (group not in own) for group in range(len(elements) + 1)]
    with one_blas_thread:
        spreads = map(np.array, zip(*(_spread(values[rows]) for rows in members), strict=True))
    ranges = np.array([[counts[rows].min(), counts[rows].max()] for rows in members])
    centres, whitening = spreads
    return Surroundings(np.array(reach), codes, groups, centres, whitening, shortest, ranges)


def growth_of(errors: CalibrationErrors, found: Strangeness, frames: Sequence[Atoms]) -> Growth:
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
    return Growth(by_element(forces), edges, np.array(limits), sizes, *rest)


def neighbor_counts(numbers: np.ndarray, pairs: Pairs) -> np.ndarray:
    """Return each atom's coordination (N,), counted smoothly out to 1.3 bond lengths."""
    lengths = pairs.distances() / covalent_radii[numbers[pairs.ends]].sum(axis=1)
    terms = np.clip((1.4 - lengths) / 0.2, 0, 1)
    return np.bincount(pairs.ends.ravel(), np.repeat(terms, 2), len(numbers))


def _spread(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count, width = values.shape
    centre = values.mean(axis=0)
    covariance = (values - centre).T @ (values - centre) / count
    # With few atoms for their width, some directions look empty only by chance.
    share = RIDGE + min(0.01 * (width / count) ** 4, 0.1)
    ridge = share * np.trace(covariance) / width + 1e-12
    covariance, radial = covariance + ridge * np.eye(width), width // ORDERS
    whitening = np.tril(np.linalg.inv(np.linalg.cholesky(covariance)))
    variances, axes = np.linalg.eigh(covariance[:radial, :radial])
    whitening[:radial, :radial] = (axes / np.sqrt(variances)).T
    return centre, whitening


def _width(atoms: Atoms) -> float:
    """Return the least distance in Å between opposite faces of a cell; zero for a molecule."""
    if not atoms.pbc.any():
        return 0.0
    return float(1 / np.linalg.norm(np.linalg.pinv(atoms.cell[atoms.pbc]), axis=0).max())
