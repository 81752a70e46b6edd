"""First guesses at a model's training structures, and random variations of a guess.

A model file tells the formulas of the calibration structures, whether those were periodic, and the
range of the training volumes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.build import bulk, surface
from ase.data import covalent_radii

from ase_uq.data.composition import representative
from ase_uq.dynamics.thermostat import usual_timestep
from ase_uq.errors import InputError
from ase_uq.learning.distillation.cells import repeated
from ase_uq.learning.recall.molecules import isomers, molecules_in
from ase_uq.learning.recall.settings import RECALL
from ase_uq.potentials.base import Potential
from ase_uq.structures import perturb
from ase_uq.structures.cutting.cutter import Cutter
from ase_uq.structures.neighbors import find_pairs
from ase_uq.uncertainty.calibration import Calibration

LATTICES = ("fcc", "bcc", "hcp", "diamond")
COMPOUNDS = ("rocksalt", "cesiumchloride", "zincblende", "wurtzite", "fluorite")
FACETS = ((0, 0, 1), (0, 1, 1), (1, 1, 1))


class Formula(NamedTuple):
    """The atomic numbers (N,) of a structure that the model may have learned."""

    numbers: np.ndarray
    periodic: bool


def formulas_of(calibration: Calibration, rng: np.random.Generator) -> list[Formula]:
    """Return some formulas of the calibration set, and ones for the elements that it lacks."""
    errors = calibration.errors
    members = np.split(errors.numbers, np.cumsum(errors.sizes)[:-1])
    distinct = {
        (np.sort(numbers).tobytes(), periodic): Formula(numbers, bool(periodic))
        for numbers, periodic in zip(members, np.isfinite(errors.stress_scales), strict=True)
    }
    formulas = list(distinct.values())
    rows = representative([formula.numbers for formula in formulas], RECALL.formulas, rng)
    formulas = [formulas[row] for row in rows]
    trained = calibration.training.space.arrays["atom_numbers"]
    size = len(formulas[0].numbers)
    for number in np.setdiff1d(trained, errors.numbers):
        mixed = np.append(_in_proportion(trained, size - 1), number)
        formulas.append(formulas[0]._replace(numbers=mixed))
        formulas.append(formulas[0]._replace(numbers=np.full(size, number)))
    if np.isnan(calibration.training.references["cells"].volumes).any():
        # A file of the first format does not tell whether its structures were periodic.
        formulas += [formula._replace(periodic=True) for formula in formulas]
    return formulas


def first_guesses(
    calibration: Calibration, examples: Sequence[Atoms], chains: int, rng: np.random.Generator
) -> Iterator[Atoms]:
    """Yield the run's ``examples``, and common structures with the old formulas.

    Up to ``chains`` of them are random molecules.
    """
    examples = [_small(atoms, rng) for atoms in examples]
    yield from examples
    yield from molecules_in(examples)
    volumes = calibration.training.references["cells"].volumes
    formulas = formulas_of(calibration, rng)
    for formula in formulas:
        if not formula.periodic:
            yield from isomers(formula.numbers, chains // len(formulas), rng)
        if formula.periodic and examples[0].pbc.all():
            yield from _at_volumes(_occupied(examples[0], formula.numbers, rng), volumes)
        for unit in (*map(_lattice, LATTICES), *_compounds(formula.numbers)):
            yield from _built_from(unit, formula, volumes, rng)


def rattled(atoms: Atoms, rng: np.random.Generator) -> Atoms:
    """Return a copy whose atoms are displaced by a random amount."""
    copy = atoms.copy()
    perturb.rattle(copy, _bond(atoms) * _log_uniform(RECALL.rattles, rng), rng)
    return copy


def varied(atoms: Atoms, elements: Sequence[int], rng: np.random.Generator) -> Atoms:
    """Return a copy with a strain, other occupants of some sites, a vacancy or a surface."""
    copy = atoms.copy()
    change = rng.choice(
        ["strain", "swap", "element", "vacancy", "cleft"], p=[0.5, 0.15, 0.2, 0.1, 0.05]
    )
    sites = rng.permutation(len(copy))[: rng.integers(2, 3 + len(copy) // 4)]
    is_mixed = len(elements) > 1
    if change == "swap" and is_mixed:
        copy.numbers[sites] = np.roll(copy.numbers[sites], 1)
    elif change == "element" and is_mixed:
        copy.numbers[sites[1:]] = rng.choice(elements)
    elif change == "vacancy" and len(copy) > 2:
        perturb.make_vacancy(copy, rng)
    elif change == "cleft" and copy.pbc.all():
        perturb.cleave(copy, RECALL.gap, rng)
    elif copy.pbc.any():
        perturb.strain(copy, rng, shear=RECALL.strain * rng.random(), stretch=RECALL.strain / 2)
    else:
        copy.positions *= 1 + rng.normal(0, RECALL.strain)
    return copy


def along_a_run(atoms: Atoms, potential: Potential, rng: np.random.Generator) -> Iterator[Atoms]:
    """Yield frames of MD under the potential without end, at a random temperature."""
    moving = atoms.copy()
    masses = moving.get_masses()[:, None]
    step = 2 * usual_timestep(moving) * units.fs
    speeds = np.sqrt(units.kB * _log_uniform(RECALL.temperatures, rng) / masses)
    velocities = rng.normal(size=(len(moving), 3)) * speeds
    while True:
        for _ in range(RECALL.steps):
            velocities += step * np.asarray(potential.predict(moving).forces) / masses
            moving.positions += step * velocities
        yield moving.copy()
        kicks = rng.normal(size=velocities.shape) * speeds
        velocities = np.sqrt(1 - RECALL.renewal) * velocities + np.sqrt(RECALL.renewal) * kicks


def _log_uniform(limits: tuple[float, float], rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(*np.log(limits))))


def _bond(atoms: Atoms) -> float:
    """Return the length in Å of a usual bond between these atoms."""
    return float(2 * covalent_radii[atoms.numbers].mean())


def _small(atoms: Atoms, rng: np.random.Generator) -> Atoms:
    """Return the bare geometry, cut to a small cell if it is large and can be cut."""
    bare = Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc)
    if len(bare) > RECALL.atoms:
        with suppress(InputError):
            return Cutter(bare, RECALL.atoms).around(int(rng.integers(len(bare)))).atoms
    return bare


def _built_from(
    unit: Atoms, formula: Formula, volumes: np.ndarray, rng: np.random.Generator
) -> Iterator[Atoms]:
    """Yield the crystals, clusters and slabs of a unit cell that the model's data may have held."""
    size = min(len(formula.numbers), RECALL.atoms)
    crystal = _occupied(repeated(unit, size), formula.numbers, rng)
    usual = _with_usual_bonds(crystal)
    if formula.periodic:
        yield from _at_volumes(crystal, volumes)
    else:
        yield _occupied(_cluster(usual, size, rng), formula.numbers, rng)
    volume = usual.cell.volume / len(usual)
    if formula.periodic and not volumes[1] > RECALL.roomy * volume:
        return
    unit = _at_volume(unit, volume)
    for facet in FACETS:
        spacing = 1 / np.linalg.norm(facet @ unit.cell.reciprocal().array)
        layers = max(round(RECALL.thickness * _bond(usual) / spacing), 1)
        slab = surface(unit, facet, layers, RECALL.gap / 2, periodic=True)
        slab.pbc[2] = formula.periodic
        yield _occupied(repeated(slab, size, axes=2), formula.numbers, rng)


def _lattice(name: str) -> Atoms:
    shape = {"orthorhombic": True} if name == "hcp" else {"cubic": True}
    return bulk("X", name, a=3.0, **shape)


def _compounds(numbers: np.ndarray) -> Iterator[Atoms]:
    """Yield the common ordered crystals of the two most frequent elements."""
    elements, counts = np.unique(numbers, return_counts=True)
    if len(elements) < 2:
        return
    second, first = np.argsort(counts)[-2:]
    for name in COMPOUNDS:
        ratio = 2 if name == "fluorite" else 1
        if round(counts[first] / counts[second]) == ratio:
            formula = Atoms(elements[[second] + [first] * ratio]).symbols
            shape = {"orthorhombic": True} if name == "wurtzite" else {"cubic": True}
            yield bulk("".join(formula), name, a=4.0, **shape)


def _in_proportion(numbers: np.ndarray, count: int) -> np.ndarray:
    """Return ``count`` atomic numbers, with each element's share as near as can be."""
    return np.sort(numbers)[((np.arange(count) + 0.5) * len(numbers) / count).astype(int)]


def _occupied(shape: Atoms, numbers: np.ndarray, rng: np.random.Generator) -> Atoms:
    """Return the shape with the formula's elements on its sites.

    A shape with as many elements passes its order on, from the commonest element to the rarest.
    """
    copy = shape.copy()
    wanted = _in_proportion(numbers, len(shape))
    present, places, counts = np.unique(shape.numbers, return_inverse=True, return_counts=True)
    elements, wanted_counts = np.unique(wanted, return_counts=True)
    if sorted(counts) == sorted(wanted_counts):
        present[np.argsort(counts)] = elements[np.argsort(wanted_counts)]
        copy.numbers = present[places]
    else:
        copy.numbers = rng.permutation(wanted)
    return copy


def _with_usual_bonds(crystal: Atoms) -> Atoms:
    pairs = find_pairs(crystal, 2 * (crystal.cell.volume / len(crystal)) ** (1 / 3))
    lengths = np.full(len(crystal), np.inf)
    np.minimum.at(lengths, pairs.ends, pairs.in_bonds(crystal.numbers)[:, None])
    copy = crystal.copy()
    copy.set_cell(copy.cell / np.median(lengths), scale_atoms=True)
    return copy


def _at_volumes(crystal: Atoms, volumes: np.ndarray) -> Iterator[Atoms]:
    """Yield it with usual bonds, and within the ``volumes`` (2,) in Å³, which may hold vacuum."""
    usual = _with_usual_bonds(crystal)
    volume = usual.cell.volume / len(usual)
    if np.isnan(volumes).any():
        volumes = volume * np.array(RECALL.volumes)
    for wanted in np.unique([np.clip(volume, *volumes), volumes[0], volumes.mean()]):
        yield _at_volume(usual, wanted)


def _at_volume(crystal: Atoms, volume: float) -> Atoms:
    """Return a copy with so many Å³ for each atom."""
    copy = crystal.copy()
    copy.set_cell(copy.cell * (volume * len(copy) / copy.cell.volume) ** (1 / 3), scale_atoms=True)
    return copy


def _cluster(crystal: Atoms, size: int, rng: np.random.Generator) -> Atoms:
    """Return the ``size`` atoms of a crystal that lie nearest to one of its sites."""
    block = crystal.repeat(3)
    centre = block.positions[13 * len(crystal) + rng.integers(len(crystal))]  # in the middle cell
    nearest = np.argsort(np.linalg.norm(block.positions - centre, axis=1))[:size]
    return Atoms(block.numbers[nearest], block.positions[nearest])
