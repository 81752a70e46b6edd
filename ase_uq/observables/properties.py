"""The table of a crystal's properties: with the model's own bars, or brought to a tolerance."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units

from ase_uq.calculator import UncertainCalculator
from ase_uq.learning.learner import ActiveLearner
from ase_uq.observables.crystal import Crystal, Terms, total
from ase_uq.observables.differences import energy_difference
from ase_uq.observables.propagation import propagate
from ase_uq.uncertainty.estimate import Estimate

MEMBERS, RATTLE = 16, 0.08
DEGREES = 50.0
"""The tolerance of an angle, for each Å of that of a length."""
Row = tuple[str, Estimate]


class Tolerances(NamedTuple):
    """In Å, GPa, eV and J/m²."""

    lattice: float = 0.002
    elastic: float = 3.0
    vacancy: float = 0.02
    surface: float = 0.02


def with_bars(calc: UncertainCalculator, crystal: Crystal) -> Iterator[Row]:
    """Yield the model's own values."""
    relaxed = crystal.at(crystal.relaxed(calc))
    if calc.calibration.posterior is not None:
        lattice = propagate(calc, relaxed.lattice, members=MEMBERS)
        elastic = propagate(calc, relaxed.elastic, members=MEMBERS)
    else:
        lattice, elastic = _without_members(calc, relaxed)
    yield from _of_the_lattice(crystal, lattice)
    yield from _rows(relaxed.elastic_names, elastic, "GPa")
    for name, terms, unit, _ in _defects(relaxed, None):
        first, *others = terms(calc)
        rest = [(-weight, atoms) for weight, atoms in others]
        yield name, replace(energy_difference(calc, [first], rest), unit=unit)


def learned(
    learner: ActiveLearner,
    crystal: Crystal,
    tolerances: Tolerances,
    max_labels: int,
    max_atoms: int | None,
) -> Iterator[Row]:
    """Yield the reference's values. ``max_labels`` is for all. The others need the lattice."""
    ends: list[Atoms] = []

    def learn(function: Callable[[Any], Any], tolerance: Any, unit: str = "") -> Estimate:
        nonlocal max_labels
        own = {"tolerance": tolerance, "max_labels": max(max_labels, 1), "unit": unit}
        if max_labels < 1:
            return Estimate(np.nan, np.inf, "the label budget is spent", labels=0, converged=False)
        found = learner.learn_property(function, **own)
        max_labels -= found.labels or 0
        return found

    def cell_and_positions(calculator: Any) -> np.ndarray:
        atoms = crystal.relaxed(calculator)
        ends.append(atoms.copy())
        return np.append(crystal.lattice_of(atoms), atoms.cell.array)

    angles = np.array([name not in "abc" for name in crystal.lattice_names])
    limits = np.append(np.where(angles, DEGREES, 1), np.full(9, np.inf)) * tolerances.lattice
    lattice = learn(cell_and_positions, limits)
    count, values = len(angles), np.ravel(lattice.value)
    if len(values) > count:
        lattice = replace(lattice, value=values[:count], uncertainty=lattice.uncertainty[:count])
    yield from _of_the_lattice(crystal, lattice)
    if not lattice.converged:
        return
    # The function also runs on variants of the model. The value says which run was the true one.
    relaxed = crystal.at(
        min(ends, key=lambda own: abs(own.cell.array.ravel() - values[count:]).max())
    )
    yield from _rows(relaxed.elastic_names, learn(relaxed.elastic, tolerances.elastic), "GPa")
    for name, terms, unit, kind in _defects(relaxed, max_atoms):
        yield name, learn(partial(_summed, terms), getattr(tolerances, kind), unit)


def _summed(terms: Callable[[Any], Terms], calculator: Any) -> float:
    return total(terms(calculator), calculator)


def _defects(
    crystal: Crystal, max_atoms: int | None
) -> Iterator[tuple[str, Callable[[Any], Terms], str, str]]:
    """Yield the name, the sum, the unit, and the field of `Tolerances`."""
    name = "vacancy" if len(set(crystal.atoms.numbers)) == 1 else "vacancy, stoichiometric mean"
    yield name, partial(crystal.vacancy, max_atoms=max_atoms), "eV", "vacancy"
    for facet in crystal.facets:
        name = f"surface ({''.join(map(str, facet))})"
        yield name, partial(crystal.surface, facet=facet), "J/m²", "surface"


def _of_the_lattice(crystal: Crystal, found: Estimate) -> Iterator[Row]:
    for name, own in _rows(crystal.lattice_names, found, "Å"):
        yield name, own if name in "abc" else replace(own, unit="°")


def _rows(names: list[str], found: Estimate, unit: str) -> Iterator[Row]:
    """Divide an estimate of several values. The first row counts the labels of all."""
    values, bars = (np.broadcast_to(own, len(names)) for own in (found.value, found.uncertainty))
    for index, name in enumerate(names):
        labels = found.labels and found.labels * (index == 0)
        yield (
            name,
            replace(found, value=values[index], uncertainty=bars[index], unit=unit, labels=labels),
        )


def _without_members(calc: UncertainCalculator, crystal: Crystal) -> tuple[Estimate, Estimate]:
    """For a model with no posterior: the lattice errs as its stress, and a stiffness as a force."""
    elastic, lattice, alpha = crystal.elastic(calc), crystal.lattice(calc), calc.settings.alpha
    named = dict(zip(crystal.elastic_names, elastic, strict=True))
    strain, shaken = np.inf, crystal.atoms.repeat(2 if len(crystal.atoms) < 8 else 1)
    if calc.quantiles.has_stress:
        stiffness = (named["C11"] + 2 * named["C12"]) * units.GPa
        strain = abs(calc.get_property("stress_uncertainty", crystal.atoms) / stiffness)
    shaken.rattle(RATTLE, seed=0)
    forces = np.linalg.norm(calc.get_forces(shaken), axis=1)
    share = np.median(calc.get_property("force_uncertainty", shaken)) / np.median(forces)
    return (
        Estimate(lattice, strain * lattice, "the stress bar over the stiffness", alpha),
        Estimate(elastic, share * abs(elastic), "as a force bar is to its force", alpha),
    )
