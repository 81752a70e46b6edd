"""First guesses at a model's training structures, and random variations of a guess.

When a model learns on without its data, ``search.py`` looks for structures like them, and gets its
candidates here. The guesses are common crystals, slabs, clusters and molecules. They use what a
model file tells: the formulas of the calibration structures, whether those were periodic, and the
range of the training structures' volumes.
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
from ase_uq.learning.recall.settings import RecallSettings
from ase_uq.potentials.base import Potential
from ase_uq.structures import perturb
from ase_uq.structures.cutting.cutter import Cutter
from ase_uq.structures.neighbors import find_pairs
from ase_uq.uncertainty.calibration import Calibration

LATTICES = ("fcc", "bcc", "hcp", "diamond")
"""The lattices that are tried for every formula, under the names of `ase.build.bulk`."""
COMPOUNDS = ("rocksalt", "cesiumchloride", "zincblende", "wurtzite", "fluorite")
"""The ordered binary crystals that are tried where a formula has their ratio of elements."""
FACETS = ((0, 0, 1), (0, 1, 1), (1, 1, 1))
"""The Miller indices of the slabs that are tried."""
CHANGES = ("strain", "swap", "element", "vacancy", "cleavage")
"""The kinds of variation, in the order of `RecallSettings.change_probabilities`."""


class Formula(NamedTuple):
    """The atomic numbers (N,) of a structure that the model may have learned."""

    numbers: np.ndarray
    periodic: bool


def formulas_of(
    calibration: Calibration, rng: np.random.Generator, settings: RecallSettings
) -> list[Formula]:
    """Return some formulas of the calibration set, and ones for trained elements that it lacks."""
    errors = calibration.errors
    numbers_by_structure = np.split(errors.numbers, np.cumsum(errors.sizes)[:-1])
    # A calibration structure has a stress scale of NaN if no stress is defined for it.
    are_periodic = np.isfinite(errors.stress_scales)
    distinct = {
        (np.sort(numbers).tobytes(), periodic): Formula(numbers, bool(periodic))
        for numbers, periodic in zip(numbers_by_structure, are_periodic, strict=True)
    }
    formulas = list(distinct.values())
    rows = representative([formula.numbers for formula in formulas], settings.formula_count, rng)
    formulas = [formulas[row] for row in rows]
    trained_numbers = calibration.training.space.arrays["atom_numbers"]
    size = len(formulas[0].numbers)
    for number in np.setdiff1d(trained_numbers, errors.numbers):
        # The element is tried as one atom among the others, and pure.
        mixed = np.append(_in_proportion(trained_numbers, size - 1), number)
        formulas.append(formulas[0]._replace(numbers=mixed))
        formulas.append(formulas[0]._replace(numbers=np.full(size, number)))
    if np.isnan(calibration.training.references["cells"].volumes).any():
        # A file of the first format does not tell whether its structures were periodic.
        formulas += [formula._replace(periodic=True) for formula in formulas]
    return formulas


def first_guesses(
    calibration: Calibration,
    examples: Sequence[Atoms],
    max_chains: int,
    rng: np.random.Generator,
    settings: RecallSettings,
) -> Iterator[Atoms]:
    """Yield the run's ``examples``, their molecules, and common structures with the old formulas.

    Up to ``max_chains`` of them are random molecules.
    """
    examples = [_small_bare_copy(atoms, rng, settings) for atoms in examples]
    yield from examples
    yield from molecules_in(examples, settings)
    volumes = calibration.training.references["cells"].volumes
    formulas = formulas_of(calibration, rng, settings)
    for formula in formulas:
        if not formula.periodic:
            yield from isomers(formula.numbers, max_chains // len(formulas), rng, settings)
        if formula.periodic and examples[0].pbc.all():
            crystal = _with_elements(examples[0], formula.numbers, rng)
            yield from _at_volumes(crystal, volumes, settings)
        for unit_cell in (*map(_lattice, LATTICES), *_compounds(formula.numbers)):
            yield from _built_from(unit_cell, formula, volumes, rng, settings)


def rattled(atoms: Atoms, rng: np.random.Generator, settings: RecallSettings) -> Atoms:
    """Return a copy whose atoms are displaced by a random amount."""
    copy = atoms.copy()
    perturb.rattle(copy, _bond_length(atoms) * _log_uniform(settings.rattle_range, rng), rng)
    return copy


def varied(
    atoms: Atoms, elements: Sequence[int], rng: np.random.Generator, settings: RecallSettings
) -> Atoms:
    """Return a copy with a strain, other ``elements`` on some sites, a vacancy or a surface.

    A change that does not suit the structure is replaced by a strain.
    """
    copy = atoms.copy()
    change = rng.choice(CHANGES, p=settings.change_probabilities)
    shuffled_sites = rng.permutation(len(copy))
    # Two sites, and up to one more for every ``atoms_per_changed_site`` atoms.
    site_count = rng.integers(2, 3 + len(copy) // settings.atoms_per_changed_site)
    sites = shuffled_sites[:site_count]
    is_mixed = len(elements) > 1
    if change == "swap" and is_mixed:
        copy.numbers[sites] = np.roll(copy.numbers[sites], 1)
    elif change == "element" and is_mixed:
        copy.numbers[sites[1:]] = rng.choice(elements)
    elif change == "vacancy" and len(copy) > 2:
        perturb.make_vacancy(copy, rng)
    elif change == "cleavage" and copy.pbc.all():
        perturb.cleave(copy, settings.vacuum, rng)
    elif copy.pbc.any():
        perturb.strain(copy, rng, shear=settings.strain * rng.random(), stretch=settings.strain / 2)
    else:
        copy.positions *= 1 + rng.normal(0, settings.strain)
    return copy


def md_frames(
    atoms: Atoms, potential: Potential, rng: np.random.Generator, settings: RecallSettings
) -> Iterator[Atoms]:
    """Yield frames of MD under the potential without end, at a random temperature."""
    moving = atoms.copy()
    masses = moving.get_masses()[:, None]
    timestep = settings.md_timestep_factor * usual_timestep(moving) * units.fs
    temperature = _log_uniform(settings.md_temperature_range, rng)
    thermal_speeds = np.sqrt(units.kB * temperature / masses)
    velocities = rng.normal(size=(len(moving), 3)) * thermal_speeds
    renewal = settings.md_velocity_renewal
    while True:
        for _ in range(settings.md_steps_per_frame):
            velocities += timestep * np.asarray(potential.predict(moving).forces) / masses
            moving.positions += timestep * velocities
        yield moving.copy()
        kicks = rng.normal(size=velocities.shape) * thermal_speeds
        velocities = np.sqrt(1 - renewal) * velocities + np.sqrt(renewal) * kicks


def _log_uniform(limits: tuple[float, float], rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(*np.log(limits))))


def _bond_length(atoms: Atoms) -> float:
    """Return the length in Å of a typical bond between these atoms, from their covalent radii."""
    return float(2 * covalent_radii[atoms.numbers].mean())


def _small_bare_copy(atoms: Atoms, rng: np.random.Generator, settings: RecallSettings) -> Atoms:
    """Return the geometry alone, cut to a small cell if it is large and can be cut."""
    bare = Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc)
    if len(bare) > settings.max_atoms:
        with suppress(InputError):
            return Cutter(bare, settings.max_atoms).around(int(rng.integers(len(bare)))).atoms
    return bare


def _built_from(
    unit_cell: Atoms,
    formula: Formula,
    volumes: np.ndarray,
    rng: np.random.Generator,
    settings: RecallSettings,
) -> Iterator[Atoms]:
    """Yield the crystals, clusters and slabs of a unit cell that the model's data may have held.

    ``volumes`` (2,) is the range of the training structures' volumes, in Å³ per atom.
    """
    size = min(len(formula.numbers), settings.max_atoms)
    crystal = _with_elements(repeated(unit_cell, size), formula.numbers, rng)
    scaled = _with_covalent_bonds(crystal)
    if formula.periodic:
        yield from _at_volumes(crystal, volumes, settings)
    else:
        yield _with_elements(_cluster(scaled, size, rng), formula.numbers, rng)
    volume = scaled.cell.volume / len(scaled)
    may_have_vacuum = volumes[1] > settings.vacuum_volume_factor * volume
    if formula.periodic and not may_have_vacuum:
        return
    unit_cell = _at_volume(unit_cell, volume)
    for facet in FACETS:
        spacing = 1 / np.linalg.norm(facet @ unit_cell.cell.reciprocal().array)
        layers = max(round(settings.slab_thickness * _bond_length(scaled) / spacing), 1)
        slab = surface(unit_cell, facet, layers, settings.vacuum / 2, periodic=True)
        slab.pbc[2] = formula.periodic
        yield _with_elements(repeated(slab, size, axes=2), formula.numbers, rng)


def _lattice(name: str) -> Atoms:
    """Return a unit cell of dummy atoms. Its lattice constant is arbitrary, and rescaled later."""
    shape = {"orthorhombic": True} if name == "hcp" else {"cubic": True}
    return bulk("X", name, a=3.0, **shape)


def _compounds(numbers: np.ndarray) -> Iterator[Atoms]:
    """Yield the common ordered crystals of the two most frequent elements, at an arbitrary size."""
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
    """Return ``count`` atomic numbers, in about the proportions that ``numbers`` has."""
    return np.sort(numbers)[((np.arange(count) + 0.5) * len(numbers) / count).astype(int)]


def _with_elements(template: Atoms, numbers: np.ndarray, rng: np.random.Generator) -> Atoms:
    """Return a copy of the template whose sites hold the elements of ``numbers``, in proportion.

    If the template's elements are in those proportions too, its chemical order is kept: each is
    replaced by the one that is as frequent. Otherwise the sites are filled at random.
    """
    copy = template.copy()
    wanted = _in_proportion(numbers, len(template))
    species, species_of_site, counts = np.unique(
        template.numbers, return_inverse=True, return_counts=True
    )
    elements, wanted_counts = np.unique(wanted, return_counts=True)
    if sorted(counts) == sorted(wanted_counts):
        species[np.argsort(counts)] = elements[np.argsort(wanted_counts)]
        copy.numbers = species[species_of_site]
    else:
        copy.numbers = rng.permutation(wanted)
    return copy


def _with_covalent_bonds(crystal: Atoms) -> Atoms:
    """Return a copy that is scaled until the median shortest bond is a sum of covalent radii."""
    pairs = find_pairs(crystal, 2 * (crystal.cell.volume / len(crystal)) ** (1 / 3))
    lengths = np.full(len(crystal), np.inf)
    np.minimum.at(lengths, pairs.ends, pairs.relative_distances(crystal.numbers)[:, None])
    copy = crystal.copy()
    copy.set_cell(copy.cell / np.median(lengths), scale_atoms=True)
    return copy


def _at_volumes(crystal: Atoms, volumes: np.ndarray, settings: RecallSettings) -> Iterator[Atoms]:
    """Yield the crystal at up to three volumes in the training range ``volumes`` (2,), in Å³/atom.

    They are the one nearest to covalent bond lengths, the smallest, and the middle of the range.
    The largest is not tried, since it may include vacuum.
    """
    scaled = _with_covalent_bonds(crystal)
    volume = scaled.cell.volume / len(scaled)
    if np.isnan(volumes).any():
        volumes = volume * np.array(settings.fallback_volume_factors)
    for wanted in np.unique([np.clip(volume, *volumes), volumes[0], volumes.mean()]):
        yield _at_volume(scaled, wanted)


def _at_volume(crystal: Atoms, volume: float) -> Atoms:
    """Return a copy that is scaled to this volume, in Å³ per atom."""
    copy = crystal.copy()
    copy.set_cell(copy.cell * (volume * len(copy) / copy.cell.volume) ** (1 / 3), scale_atoms=True)
    return copy


def _cluster(crystal: Atoms, size: int, rng: np.random.Generator) -> Atoms:
    """Return the ``size`` atoms of a crystal that lie nearest to one of its sites."""
    block = crystal.repeat(3)
    middle_cell = 3**3 // 2
    centre = block.positions[middle_cell * len(crystal) + rng.integers(len(crystal))]
    nearest = np.argsort(np.linalg.norm(block.positions - centre, axis=1))[:size]
    return Atoms(block.numbers[nearest], block.positions[nearest])
