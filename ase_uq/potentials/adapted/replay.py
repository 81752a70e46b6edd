"""Replay structures, which keep a network from forgetting while it is fine-tuned.

They are disordered, cleaved or defective copies of the labelled structures. The tuner labels them
with the untuned network and mixes them into its batches, so that the network keeps what it knew
about structures unlike the labels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from ase import Atoms

from ase_uq.data.composition import energies_by_element
from ase_uq.structures import perturb
from ase_uq.structures.neighbors import find_pairs


@dataclass(frozen=True)
class ReplaySettings:
    """How replay structures are made, and how often they are used. The values were set by hand."""

    rattle_range: tuple[float, float] = (0.3, 0.8)
    """Å. The size of the random displacements of a disordered copy is drawn from this range."""
    max_stretch: float = 0.05
    """The largest relative change of length in a disordered periodic cell."""
    stretch: float = 0.05 / 2
    """The usual size of that change."""
    shear: float = 0.05 / 3
    """The usual size of its shear strain."""
    closest_fraction: float = 0.9
    """No two atoms come closer than this fraction of the shortest distance in their source."""
    distance_cutoff: float = 4.0
    """Å within which that shortest distance is sought."""
    cleft_width: float = 8.0
    """Å of vacuum that open between the two faces of a cleaved copy."""
    min_atoms_for_vacancy: int = 8
    """A smaller structure is disordered instead of losing an atom."""
    max_step_share: float = 0.6
    """The share of the training steps that get a replay structure, if all labels are alike."""
    heat_of_melting: float = 0.25
    """eV per atom, roughly. Labels whose energies span this much get half of that share."""
    span_quantiles: tuple[float, float] = (0.1, 0.9)
    """The quantiles between which that span is measured, so that outliers do not count."""


REPLAY = ReplaySettings()


def replay_share(frames: Sequence[Atoms], energies: np.ndarray) -> float:
    """Return the share of the steps that get a replay structure, given the labels in eV.

    Labels that span more than the heat of melting include disordered structures themselves. Replay
    would then pull the network away from those labels, so it is used less.
    """
    numbers = [atoms.numbers for atoms in frames]
    references = energies_by_element(numbers, energies)
    energies_per_atom = [
        (energy - references[elements].sum()) / len(elements)
        for energy, elements in zip(energies, numbers, strict=True)
    ]
    span = np.ptp(np.quantile(energies_per_atom, REPLAY.span_quantiles))
    return REPLAY.max_step_share / (1 + (span / REPLAY.heat_of_melting) ** 2)


def variations(frames: Sequence[Atoms], rng: np.random.Generator) -> Iterator[Atoms]:
    """Yield copies without end: disordered and strained, cleaved, or with an atom taken out."""
    for change in cycle((_disordered, _cleaved, _disordered, _with_vacancy)):
        atoms = frames[int(rng.integers(len(frames)))].copy()
        atoms.constraints = []
        yield change(atoms, rng)


def _disordered(atoms: Atoms, rng: np.random.Generator) -> Atoms:
    distances = find_pairs(atoms, REPLAY.distance_cutoff).distances()
    closest = REPLAY.closest_fraction * distances.min(initial=REPLAY.distance_cutoff)
    if atoms.pbc.all():
        perturb.strain(
            atoms,
            rng,
            shear=REPLAY.shear,
            stretch=REPLAY.stretch,
            largest_stretch=REPLAY.max_stretch,
        )
    perturb.rattle_without_collisions(
        atoms, rng.uniform(*REPLAY.rattle_range), rng, closest=closest
    )
    return atoms


def _cleaved(atoms: Atoms, rng: np.random.Generator) -> Atoms:
    if not atoms.pbc.all():
        return _disordered(atoms, rng)
    perturb.cleave(atoms, REPLAY.cleft_width, rng)
    return atoms


def _with_vacancy(atoms: Atoms, rng: np.random.Generator) -> Atoms:
    if len(atoms) < REPLAY.min_atoms_for_vacancy or not atoms.pbc.any():
        return _disordered(atoms, rng)
    perturb.make_vacancy(atoms, rng)
    return atoms
