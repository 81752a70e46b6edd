"""The rows of a crystal's table, and their values by a model alone, with bars."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from ase import units
from ase.stress import voigt_6_to_full_3x3_strain

from ase_uq.calculator import UncertainCalculator
from ase_uq.observables.crystal import Crystal, Terms
from ase_uq.observables.differences import energy_difference
from ase_uq.observables.propagation import propagate
from ase_uq.uncertainty.estimate import Estimate

MEMBERS = 16
SMALL = 1e-4
"""The share of a stress bar by which a cell is strained, so that it responds linearly."""
MODULI = ("bulk modulus", "shear modulus")
UNSTABLE = "the crystal is elastically unstable"
Row = tuple[str, Estimate]


class Defect(NamedTuple):
    """A row that is a sum of energies."""

    name: str
    terms: Callable[[Any], Terms]
    """Takes a calculator."""
    unit: str
    kind: str
    """Either "vacancy" or "surface"."""


def row_names(crystal: Crystal) -> list[str]:
    """Return the names of all rows of this crystal, in order."""
    names = [defect.name for defect in defects(crystal, None)]
    return [*crystal.lattice_names, *crystal.elastic_names, *MODULI, *names]


def wants_elastic(crystal: Crystal, wanted: Collection[str]) -> bool:
    """Tell whether any of the wanted rows needs the elastic constants."""
    return any(name in wanted for name in (*crystal.elastic_names, *MODULI))


def defects(crystal: Crystal, max_atoms: int | None) -> Iterator[Defect]:
    """Yield the vacancy and the surfaces."""
    name = "vacancy" if len(set(crystal.atoms.numbers)) == 1 else "vacancy, stoichiometric mean"
    yield Defect(name, partial(crystal.vacancy, max_atoms=max_atoms), "eV", "vacancy")
    for facet in crystal.facets:
        name = f"surface ({''.join(map(str, facet))})"
        yield Defect(name, partial(crystal.surface, facet=facet), "J/m²", "surface")


def with_bars(
    calc: UncertainCalculator,
    crystal: Crystal,
    wanted: Collection[str],
    max_atoms: int | None,
    seed: int,
) -> Iterator[Row]:
    """Yield the model's values for the wanted rows, and for any that come with them."""
    relaxed = crystal.at(crystal.relaxed(calc))
    has_posterior = calc.calibration.posterior is not None
    if not has_posterior:
        lattice, elastic = _without_members(calc, relaxed)
        yield from lattice_rows(crystal, lattice)
        yield from elastic_rows(relaxed, elastic)
    else:
        yield from lattice_rows(
            crystal, propagate(calc, relaxed.lattice, members=MEMBERS, seed=seed)
        )
        if wants_elastic(crystal, wanted):
            elastic = propagate(calc, relaxed.elastic, members=MEMBERS, seed=seed)
            yield from elastic_rows(relaxed, elastic)
    for defect in defects(relaxed, max_atoms):
        if defect.name in wanted:
            (weight, whole), *defective = defect.terms(calc)
            # A model has no k-mesh, and its bar on the small cell is no wider.
            perfect = -weight * len(whole) / len(relaxed.atoms), relaxed.atoms
            found = replace(energy_difference(calc, defective, [perfect]), unit=defect.unit)
            yield defect.name, found if has_posterior else replace(found, alpha=None)


def lattice_rows(crystal: Crystal, found: Estimate) -> Iterator[Row]:
    """Divide an estimate of the values of `Crystal.lattice_names` into rows."""
    for name, estimate in _rows(crystal.lattice_names, found, "Å"):
        yield name, estimate if name in "abc" else replace(estimate, unit="°")


def elastic_rows(crystal: Crystal, found: Estimate) -> Iterator[Row]:
    """Divide an estimate of the elastic constants into rows, and add Hill's moduli.

    The bar of a modulus is the sum of what each constant moves it by within its bar.
    """
    names = crystal.elastic_names
    yield from _rows(names, found, "GPa")
    values = np.broadcast_to(found.value, len(names))
    bars = np.broadcast_to(found.uncertainty, len(names))
    derived = replace(found, value=np.nan, uncertainty=np.inf, labels=found.labels and 0)
    if np.isfinite(values).all():
        moduli = crystal.moduli(values)
        derived = replace(derived, value=moduli)
        if np.isfinite(bars).all():
            shifts = [
                np.maximum(
                    *(abs(crystal.moduli(values + sign * step) - moduli) for sign in (1, -1))
                )
                for step in np.diag(bars)
            ]
            derived = replace(derived, uncertainty=np.sum(shifts, axis=0))
        if not crystal.is_stable(values):
            reason = f"{UNSTABLE}, so it has no such modulus"
            derived = replace(derived, uncertainty=np.inf, reason=reason)
    yield from _rows(list(MODULI), derived, "GPa")


def _rows(names: list[str], found: Estimate, unit: str) -> Iterator[Row]:
    """Divide an estimate of several values. The first row counts the labels of all."""
    values = np.broadcast_to(found.value, len(names))
    bars = np.broadcast_to(found.uncertainty, len(names))
    labels = found.labels
    for name, value, bar in zip(names, values, bars, strict=True):
        yield name, replace(found, value=value, uncertainty=bar, unit=unit, labels=labels)
        labels = labels and 0


def _without_members(calc: UncertainCalculator, crystal: Crystal) -> tuple[Estimate, Estimate]:
    """Return the lattice and the elastic constants of a model that has no posterior.

    A length may err as far as the stress bar would strain its axis. Nothing bounds a stiffness.
    """
    elastic = crystal.elastic(calc)
    lattice = crystal.lattice(calc)
    bars = np.full(len(lattice), np.inf)
    if calc.quantiles.has_stress and crystal.is_stable(elastic):
        compliance = np.linalg.inv(crystal.stiffness(elastic) * units.GPa)
        stress = calc.get_property("stress_uncertainty", crystal.atoms)
        for direction in np.eye(6):
            strained = crystal.atoms.copy()
            strain = voigt_6_to_full_3x3_strain(SMALL * stress * compliance @ direction)
            strained.set_cell(strained.cell @ strain)
            shifts = abs(crystal.lattice_of(strained) - crystal.lattice_of(crystal.atoms)) / SMALL
            bars = np.where(np.isinf(bars), shifts, np.maximum(bars, shifts))
    unknown = "this model has no bar on a stiffness; an oracle gives the reference's"
    return (
        Estimate(lattice, bars, "the stress bar over the stiffness of each axis", None),
        Estimate(elastic, np.full(len(elastic), np.inf), unknown, None),
    )
