"""The rows of the table that `crystal_properties` returns, and their values by a model, with bars.

The rows are the lattice parameters, the elastic constants, two moduli, and the energies of a
vacancy and of three surfaces. `Crystal` computes each with any calculator. This module names them,
and gives them error bars where no reference is asked.

The bars come from plausible variants of the model. Those of a posterior repeat the calculation.
Any other model may be slow, and gets the first-order bars of `crystal_response`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ase_uq.calculator import UncertainCalculator
from ase_uq.observables.crystal import Crystal, Terms
from ase_uq.observables.crystal_response import CrystalResponse
from ase_uq.observables.differences import energy_difference, why_no_variants
from ase_uq.observables.propagation import propagate
from ase_uq.uncertainty.error_mix import ErrorMix
from ase_uq.uncertainty.estimate import Estimate

MODULI = ("bulk modulus", "shear modulus")
"""The names of the rows that are derived from the elastic constants."""
LATTICE = "lattice length"
"""The kind of the rows a, b and c, for the weights of their bars."""
UNSTABLE = "the crystal is elastically unstable"
"""The words with which messages name such a crystal."""
Row = tuple[str, Estimate]
"""The name of a row, and its value with a bar."""


@dataclass(frozen=True)
class CrystalBarSettings:
    """How the bars on a model's lattice and elastic constants are found. Set by hand."""

    members: int = 16
    """The calculation is repeated with this many plausible variants of the model."""


CRYSTAL_BARS = CrystalBarSettings()


class Defect(NamedTuple):
    """A row that is a weighted sum of energies."""

    name: str
    terms: Callable[[Any], Terms]
    """Takes a calculator, and returns the weights and the structures, the perfect crystal first."""
    unit: str
    kind: str
    """Either "vacancy" or "surface"."""


def row_names(crystal: Crystal) -> list[str]:
    """Return the names of all rows of this crystal, in order."""
    defect_names = [defect.name for defect in defects(crystal, None)]
    return [*crystal.lattice_names, *crystal.elastic_names, *MODULI, *defect_names]


def wants_elastic(crystal: Crystal, wanted: Collection[str]) -> bool:
    """Tell whether any of the wanted rows needs the elastic constants."""
    return any(name in wanted for name in (*crystal.elastic_names, *MODULI))


def defects(crystal: Crystal, max_atoms: int | None) -> Iterator[Defect]:
    """Yield the vacancy, in a cell of up to ``max_atoms``, and then the surfaces."""
    is_element = len(set(crystal.atoms.numbers)) == 1
    name = "vacancy" if is_element else "vacancy, stoichiometric mean"
    yield Defect(name, partial(crystal.vacancy, max_atoms=max_atoms), "eV", "vacancy")
    for facet in crystal.facets:
        name = f"surface ({''.join(map(str, facet))})"
        yield Defect(name, partial(crystal.surface, facet=facet), "J/m²", "surface")


def with_bars(
    calc: UncertainCalculator,
    relaxed: Crystal,
    wanted: Collection[str],
    max_atoms: int | None,
    seed: int,
) -> Iterator[Row]:
    """Yield the model's values for the wanted rows, and for any that are computed on the way.

    The crystal must be one that this model has relaxed.
    """
    if calc.calibration.posterior is not None:
        lattice = propagate(calc, relaxed.lattice, members=CRYSTAL_BARS.members, seed=seed)
        yield from lattice_rows(relaxed, lattice)
        if wants_elastic(relaxed, wanted):
            elastic = propagate(calc, relaxed.elastic, members=CRYSTAL_BARS.members, seed=seed)
            yield from elastic_rows(relaxed, elastic)
    else:
        yield from _without_posterior(calc, relaxed)
    for defect in defects(relaxed, max_atoms):
        if defect.name in wanted:
            yield defect.name, _defect_energy(calc, relaxed, defect)


def lattice_rows(crystal: Crystal, lattice: Estimate) -> Iterator[Row]:
    """Split an estimate of the values of `Crystal.lattice_names` into rows."""
    for name, estimate in _split(crystal.lattice_names, lattice, "Å"):
        is_length = name in "abc"
        yield name, estimate if is_length else replace(estimate, unit="°")


def elastic_rows(crystal: Crystal, elastic: Estimate) -> Iterator[Row]:
    """Split an estimate of the elastic constants into rows, and add Hill's moduli."""
    yield from _split(crystal.elastic_names, elastic, "GPa")
    yield from _split(list(MODULI), _moduli(crystal, elastic), "GPa")


def _defect_energy(calc: UncertainCalculator, crystal: Crystal, defect: Defect) -> Estimate:
    """Return a defect's energy by the model, relative to the relaxed crystal."""
    (weight, supercell), *defective = defect.terms(calc)
    # The small cell stands in for the supercell: a model has no k-mesh, and its bar is no wider.
    perfect = -weight * len(supercell) / len(crystal.atoms), crystal.atoms
    return replace(energy_difference(calc, defective, [perfect]), unit=defect.unit)


def _moduli(crystal: Crystal, elastic: Estimate) -> Estimate:
    """Return the bulk and the shear modulus from an estimate of the elastic constants.

    The bar of a modulus is the sum of what each constant moves it by within its bar.
    """
    count = len(crystal.elastic_names)
    constants = np.broadcast_to(elastic.value, count)
    bars = np.broadcast_to(elastic.uncertainty, count)
    estimate = replace(_without_label_count(elastic), value=np.nan, uncertainty=np.inf)
    if not np.isfinite(constants).all():
        return estimate
    moduli = crystal.moduli(constants)
    estimate = replace(estimate, value=moduli)
    if np.isfinite(bars).all():
        shifts = []
        for step in np.diag(bars):
            upwards = abs(crystal.moduli(constants + step) - moduli)
            downwards = abs(crystal.moduli(constants - step) - moduli)
            shifts.append(np.maximum(upwards, downwards))
        estimate = replace(estimate, uncertainty=np.sum(shifts, axis=0))
    if not crystal.is_stable(constants):
        reason = f"{UNSTABLE}, so it has no such modulus"
        estimate = replace(estimate, uncertainty=np.inf, reason=reason)
    return estimate


def _split(names: list[str], estimate: Estimate, unit: str) -> Iterator[Row]:
    """Split an estimate of several values into rows. The first row counts the labels of all."""
    values = np.broadcast_to(estimate.value, len(names))
    bars = np.broadcast_to(estimate.uncertainty, len(names))
    for name, value, bar in zip(names, values, bars, strict=True):
        yield name, replace(estimate, value=value, uncertainty=bar, unit=unit)
        estimate = _without_label_count(estimate)


def _without_label_count(estimate: Estimate) -> Estimate:
    """Return it for a row whose labels, if it has any, another row has counted."""
    return replace(estimate, labels=0) if estimate.labels else estimate


def _without_posterior(calc: UncertainCalculator, crystal: Crystal) -> Iterator[Row]:
    """Yield the lattice, the elastic constants and the moduli of a model without a posterior."""
    response = CrystalResponse(calc, crystal)
    lattice = Estimate(crystal.lattice_of(crystal.atoms), np.inf, "", None)
    elastic = Estimate(response.elastic, np.inf, "", None)
    rows = dict([*lattice_rows(crystal, lattice), *elastic_rows(crystal, elastic)])
    obstacle = why_no_variants(calc.model)
    if obstacle:
        reason = f"the model has no bar on this, since {obstacle}"
        yield from ((name, replace(row, reason=reason)) for name, row in rows.items())
        return
    is_stable = crystal.is_stable(response.elastic)
    signals = response.signals(ErrorMix.of(calc.model, None).partner)
    # The moduli and the lattice are covered without the error from the angles.
    for (name, row), (of_pairs, gap) in zip(rows.items(), signals, strict=True):
        if not is_stable and name not in crystal.elastic_names:
            yield name, replace(row, reason=f"with this model {UNSTABLE}, so nothing bounds this")
            continue
        mix = ErrorMix.of(calc.model, LATTICE if name in ("a", "b", "c") else name)
        yield (
            name,
            replace(
                row, uncertainty=mix.bar(of_pairs, 0.0, gap), reason=mix.reason, alpha=mix.alpha
            ),
        )
