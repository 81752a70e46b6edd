"""Choosing where to cut small cells out of a structure that is too large to label whole.

A place is the atom that a cell is cut around. The worst places are labelled for training, and
random ones for calibration. The last functions say how to heat and strain such cells so that they
anticipate where an MD run is heading.

The oracle is the reference calculator. An atom's latent vector describes it in the network's last
layer, and distances from the training set are measured between those vectors.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from ase import Atoms
from ase.geometry import find_mic

from ase_uq.calculator import UncertainCalculator
from ase_uq.guard.stiffness import strain_error
from ase_uq.guard.tolerance import STRAIN_TOLERANCE, force_errors
from ase_uq.learning.storage.choices import StoredChoices
from ase_uq.reference.jobs import Job
from ase_uq.structures.cutting.cutter import Cutter
from ase_uq.structures.geometry import check_geometry
from ase_uq.uncertainty.latent.space import LatentSpace


@dataclass(frozen=True)
class PlaceChoices(StoredChoices):
    """How the worst places of a large structure are picked. All were set by hand."""

    most_places: int = 4
    """The most cells that are cut from one structure."""
    least_distance: float = 5.0
    """Å between two places, so that their cells differ."""
    near_duplicate_share: float = 0.25
    """An atom is passed over if its latent vector is nearer to that of a chosen place than this
    share of its distance from the training set. Its label would add little."""
    candidate_atoms: int = 2000
    """Only this many of the worst atoms are considered, which bounds the cost."""


@dataclass(frozen=True)
class LookAheadChoices(StoredChoices):
    """How cut cells anticipate a run. Values without a reason were set by hand."""

    strain: float = 0.025
    """About the linear strain by which a crystal expands until it melts, and again as it does."""
    compressed_volume: float = 0.99
    """A run under this factor times the smallest training volume is taken to be shrinking."""
    resting_force_ratio: float = 0.5
    """A structure is near rest if its median force is under this share of the usual force."""
    heat_from_rest: float = 2.0
    """The factor on the rattling of a structure near rest, whose run has yet to warm up."""
    extrapolation_share: float = 0.7
    """The calibration is outdated once the error estimate outside it reaches this share of the
    largest expected force error."""
    strain_tolerance_share: float = 0.9
    """It is also outdated once the expected strain error reaches this share of its tolerance."""


def is_too_large(atoms: Atoms, max_atoms: int | None) -> bool:
    """Tell whether a structure has more atoms than the oracle takes. None means no limit."""
    return max_atoms is not None and len(atoms) > max_atoms


def check_can_be_labelled(atoms: Atoms, max_atoms: int | None) -> None:
    """Refuse a structure that is broken, or that is too large and cannot be cut."""
    check_geometry(atoms)
    if max_atoms is not None and len(atoms) > max_atoms:
        # This raises an error if the structure cannot be cut.
        Cutter(atoms, max_atoms)


def worst_places(
    calculator: UncertainCalculator, atoms: Atoms, count: int, choices: PlaceChoices
) -> list[int]:
    """Return the indices of up to ``count`` atoms with the largest force errors to expect.

    Atoms of unseen elements come first. Each atom that is picked rules out those that are close to
    it in space, and those whose latent vectors nearly duplicate its.
    """
    bars = calculator.results_of(atoms).bars
    latents = bars.signals.atom_points
    from_training = bars.signals.atom_nearest
    worst_first = np.lexsort([-from_training, -force_errors(bars), ~bars.unseen])
    candidates = worst_first[: choices.candidate_atoms]
    places = list[int]()
    while len(candidates) and len(places) < count:
        atom = int(candidates[0])
        places.append(atom)
        vectors = atoms.positions[candidates] - atoms.positions[atom]
        is_far = find_mic(vectors, atoms.cell, atoms.pbc)[1] > choices.least_distance
        latent_distances = np.linalg.norm(latents[candidates] - latents[atom], axis=1)
        is_different = latent_distances > choices.near_duplicate_share * from_training[candidates]
        candidates = candidates[is_far & is_different]
    return places


def atom_distances(model: UncertainCalculator, space: LatentSpace, atoms: Atoms) -> np.ndarray:
    """Return each atom's latent distance (N,) from the training atoms of its element."""
    latents = model.potential.predict(atoms).latents
    assert latents is not None
    points = space.standardised(latents, "atom")
    return space.atom_distances(points, atoms.numbers, model.settings.neighbors)


def cells_at_worst(
    calculator: UncertainCalculator,
    atoms: Atoms,
    max_atoms: int | None,
    count: int | None = None,
    choices: PlaceChoices = PlaceChoices(),
) -> list[Job]:
    """Return a labelling job for a small cell around each of the `worst_places`.

    A structure that is small enough gives one job, for the whole. ``count`` replaces the number of
    places in the ``choices``.
    """
    if max_atoms is None or len(atoms) <= max_atoms:
        return [Job(atoms.copy())]
    cutter = Cutter(atoms, max_atoms)
    count = choices.most_places if count is None else count
    return [Job(*cutter.around(atom)) for atom in worst_places(calculator, atoms, count, choices)]


def random_cell(atoms: Atoms, max_atoms: int | None, rng: np.random.Generator) -> Job:
    """Return a labelling job for a cell around a random atom, or for the whole if it is small."""
    if max_atoms is None or len(atoms) <= max_atoms:
        return Job(atoms.copy())
    return Job(*Cutter(atoms, max_atoms).around(int(rng.integers(len(atoms)))))


def has_left_calibration(
    calculator: UncertainCalculator,
    atoms: Atoms,
    strain_tolerance: float | None,
    choices: LookAheadChoices,
) -> bool:
    """Tell whether a structure has left the calibration data, and is not just odd in one place."""
    bars = calculator.results_of(atoms).bars
    # ``estimates.worst`` is each atom's expected force error from lying outside those data.
    if bars.estimates.worst.max() > choices.extrapolation_share * force_errors(bars).max():
        return True
    tolerance = strain_tolerance or STRAIN_TOLERANCE
    return bool(strain_error(bars)[0] > choices.strain_tolerance_share * tolerance)


def heat_ahead(calculator: UncertainCalculator, atoms: Atoms, choices: LookAheadChoices) -> float:
    """Return the factor on the rattling of cut cells, which is larger for a run still at rest."""
    signals = calculator.results_of(atoms).bars.signals
    # Column 2 is the usual size of a force on each element. ``nearby_force`` is the root mean
    # square force on an atom and its neighbours.
    usual_forces = calculator.calibration.rule.usual[atoms.numbers, 2]
    is_near_rest = np.median(signals.nearby_force / usual_forces) < choices.resting_force_ratio
    return choices.heat_from_rest if is_near_rest else 1.0


def strain_ahead(calculator: UncertainCalculator, atoms: Atoms, choices: LookAheadChoices) -> float:
    """Return the isotropic strain that leads further from the volumes of the training data."""
    volume_range = calculator.calibration.training.references["cells"].volumes
    if not atoms.pbc.all() or np.isnan(volume_range).any():
        return 0.0
    if atoms.cell.volume / len(atoms) > choices.compressed_volume * volume_range[0]:
        return choices.strain
    return -choices.strain
