"""The part of an energy that element counts explain."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from ase.data import chemical_symbols

from ase_uq.errors import InputError

BINDING = (-3.0, 15.0)
"""eV an atom. Nothing is bound by much more than 10, and data are not unbound on the whole."""


def element_counts(numbers: Sequence[np.ndarray]) -> np.ndarray:
    """Return (S, 119): the atoms of each element, given each structure's atomic numbers."""
    counts = np.empty((len(numbers), len(chemical_symbols)))
    for index, own in enumerate(numbers):
        counts[index] = np.bincount(own, minlength=len(chemical_symbols))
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
        left = (energies - counts @ table) * weights
        common = np.linalg.lstsq(design.sum(axis=1, keepdims=True), left, rcond=None)[0][0]
        left -= common * design.sum(axis=1)
        table[free] = common + np.linalg.lstsq(design, left, rcond=1e-9)[0]
    return table


def check_binding(
    numbers: Sequence[np.ndarray], energies: np.ndarray, lone: Mapping[int, float]
) -> None:
    """Refuse the energies of isolated atoms, by atomic number, if their zero is not the data's."""
    bindings = [
        (sum(lone[number] for number in elements.tolist()) - energy) / len(elements)
        for elements, energy in zip(numbers, energies, strict=True)
        if len(elements) > 1 and lone.keys() >= set(elements.tolist())
    ]
    if bindings and not BINDING[0] < (binding := np.median(bindings)) < BINDING[1]:
        symbols = ", ".join(chemical_symbols[number] for number in sorted(lone))
        raise InputError(
            f"the isolated atoms ({symbols}) cannot be of the same level of theory as the other "
            f"structures, which they would bind by {binding:.3g} eV an atom. Compute them with the "
            "same code and settings, or leave them out"
        )


def unexplained(numbers: Sequence[np.ndarray], energies: np.ndarray) -> np.ndarray:
    """Return what is left (S,) of the totals after `energies_by_element`."""
    table = energies_by_element(numbers, energies)
    return energies - [table[own].sum() for own in numbers]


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
    """Return the first structures in this order whose element counts span those of all in it."""
    left = element_counts([numbers[row] for row in order])
    chosen = []
    while (lengths := np.linalg.norm(left, axis=1)).max() > 1e-6:
        first = int(np.argmax(lengths > 1e-6))
        left -= np.outer(left @ left[first], left[first]) / lengths[first] ** 2
        chosen.append(order[first])
    return chosen
