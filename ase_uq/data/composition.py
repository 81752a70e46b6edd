"""Reference energies of the elements: the part of a total energy that composition explains.

Potentials subtract this part before they fit, and the checks of labels subtract it before they
compare structures. Throughout, ``numbers`` holds the atomic numbers of each of S structures.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from ase.data import chemical_symbols

from ase_uq.errors import InputError

LOWEST_BINDING_ENERGY = -3.0
"""eV per atom. A data set is not unbound on the whole, so its median lies above this."""
HIGHEST_BINDING_ENERGY = 15.0
"""eV per atom. Nothing is bound by much more than 10."""
_SINGULAR_VALUE_CUTOFF = 1e-9
"""Relative size below which the fit treats a combination of elements as undetermined."""
_NEGLIGIBLE_COUNT = 1e-6
"""A vector of element counts that is shorter than this is only rounding error."""


def element_counts(numbers: Sequence[np.ndarray]) -> np.ndarray:
    """Return the number of atoms of each element in each structure, as (S, 119)."""
    counts = np.empty((len(numbers), len(chemical_symbols)))
    for index, elements in enumerate(numbers):
        counts[index] = np.bincount(elements, minlength=len(chemical_symbols))
    return counts


def energies_by_element(
    numbers: Sequence[np.ndarray], energies: np.ndarray, given: Mapping[int, float] | None = None
) -> np.ndarray:
    """Fit one energy for each element to the totals (S,); returns (119,) in eV, by atomic number.

    ``numbers`` holds each structure's atomic numbers. Elements in ``given`` keep those values,
    and absent ones get zero. Where the compositions leave a choice, the values are the most equal.
    """
    table = np.zeros(len(chemical_symbols))
    for number, energy in (given or {}).items():
        table[number] = energy
    counts = element_counts(numbers)
    free = np.setdiff1d(np.flatnonzero(counts.any(axis=0)), list(given or ())).astype(int)
    if len(free):
        # Weighted, so that each structure counts by the error expected of its size.
        weights = counts.sum(axis=1) ** -0.5
        design = counts[:, free] * weights[:, None]
        residuals = (energies - counts @ table) * weights
        # One energy for all elements is fitted first, so that the minimum-norm solution for the
        # rest keeps undetermined energies near each other, and not near zero.
        common = np.linalg.lstsq(design.sum(axis=1, keepdims=True), residuals, rcond=None)[0][0]
        residuals -= common * design.sum(axis=1)
        table[free] = common + np.linalg.lstsq(design, residuals, rcond=_SINGULAR_VALUE_CUTOFF)[0]
    return table


def check_binding(
    numbers: Sequence[np.ndarray], energies: np.ndarray, lone: Mapping[int, float]
) -> None:
    """Refuse energies of isolated atoms that imply an impossible binding energy for the data.

    ``lone`` holds the isolated atoms' energies in eV, by atomic number. An impossible binding
    energy means that they have another zero of energy than the totals ``energies`` (S,).
    """
    bindings = [
        (sum(lone[number] for number in elements.tolist()) - energy) / len(elements)
        for elements, energy in zip(numbers, energies, strict=True)
        if len(elements) > 1 and lone.keys() >= set(elements.tolist())
    ]
    if not bindings:
        return
    binding = np.median(bindings)
    if not LOWEST_BINDING_ENERGY < binding < HIGHEST_BINDING_ENERGY:
        symbols = ", ".join(chemical_symbols[number] for number in sorted(lone))
        raise InputError(
            f"the isolated atoms ({symbols}) cannot be of the same level of theory as the other "
            f"structures, which they would bind by {binding:.3g} eV an atom. Compute them with the "
            "same code and settings, or leave them out"
        )


def unexplained(numbers: Sequence[np.ndarray], energies: np.ndarray) -> np.ndarray:
    """Return the total energies (S,) in eV, less the part that `energies_by_element` explains."""
    table = energies_by_element(numbers, energies)
    return energies - [table[elements].sum() for elements in numbers]


def representative(
    numbers: Sequence[np.ndarray], count: int, rng: np.random.Generator
) -> list[int]:
    """Return the indices of ``count`` random structures, and of more to hold every element."""
    chosen = list[int]()
    seen = set[int]()
    for index in rng.permutation(len(numbers)).tolist():
        if len(chosen) < count or not seen.issuperset(numbers[index].tolist()):
            chosen.append(index)
            seen.update(numbers[index].tolist())
    return chosen


def spanning(numbers: Sequence[np.ndarray], order: Sequence[int]) -> list[int]:
    """Return the first structures in ``order`` whose compositions span those of all in it.

    This is Gram-Schmidt orthogonalisation of the vectors of element counts.
    """
    remainders = element_counts([numbers[row] for row in order])
    lengths = np.linalg.norm(remainders, axis=1)
    chosen = []
    while lengths.max() > _NEGLIGIBLE_COUNT:
        first = int(np.argmax(lengths > _NEGLIGIBLE_COUNT))
        direction = remainders[first]
        remainders -= np.outer(remainders @ direction, direction) / lengths[first] ** 2
        chosen.append(order[first])
        lengths = np.linalg.norm(remainders, axis=1)
    return chosen
