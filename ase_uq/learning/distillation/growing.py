"""Generating many structures for a teacher model to label, from the few that have real labels.

Each new structure is "grown" from one labelled structure, its ancestor. The ancestor is perhaps cut
to a small cell and given a defect, then strained, and then rattled or heated by short MD.
``student.py`` trains a fast potential on the results.

Displacements are measured in bond lengths, and forces in terms of a typical spring constant, so
that the same settings suit soft and hard matter.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from ase import Atoms

from ase_uq.data.keys import without_labels
from ase_uq.errors import GeometryError
from ase_uq.learning.distillation import cells
from ase_uq.potentials.base import Potential
from ase_uq.structures import perturb
from ase_uq.structures.neighbors import find_pairs


@dataclass(frozen=True)
class GrowthSettings:
    """How new structures are drawn. Where no reason is given, a value was set by hand."""

    alike_share: float = 0.35
    """The share of the structures that are like the labelled ones, in strain and temperature."""
    small_share: float = 0.15
    """The share that are small strained cells."""
    vacancy_share: float = 0.12
    """The share that are small cells with a vacancy."""
    surface_share: float = 0.18
    """The share that are slabs."""
    regrown_share: float = 0.2
    """The share that are grown further from a structure that was grown before."""
    whole_cell_share: float = 0.3
    """Of the "alike" structures, the share that keep the whole labelled cell."""
    size_range: tuple[int, int] = (12, 28)
    """A unit cell is repeated until it has at least n atoms, with n drawn from this range. The
    cells are kept small because the teacher's time grows with the atoms."""
    slab_size_factor: int = 2
    """A slab may have this factor times the atoms of its unit cell, or times the upper end of
    ``size_range`` if that is more."""

    max_strain: float = 0.05
    """The largest scale of a random strain. Half goes to shear, and half to stretching."""
    alike_strain_factor: float = 0.2
    """The factor on that strain for an "alike" structure."""
    amplitude_range: tuple[float, float] = (0.015, 0.09)
    """The range of an atom's thermal amplitude along one axis, in bond lengths. That suits soft and
    hard matter alike: crystals melt at about 0.05."""
    alike_amplitude_factors: tuple[float, float] = (0.8, 1.3)
    """The range of the factor on a labelled structure's amplitude, for an "alike" structure."""
    min_alike_amplitude: float = 0.01
    """The smallest amplitude of an "alike" structure, in bond lengths."""

    rattled_share: float = 0.25
    """The share of the structures that are rattled, and not heated by MD."""
    rattle_factor: float = 1.5
    """A rattle is this many times the thermal amplitude, since steps downhill follow it."""
    downhill_steps: tuple[int, int] = (1, 10)
    """The range of the number of those steps, without its upper end."""
    downhill_step_size: float = 0.25
    """One such step, as a share of the force over the spring constant."""
    md_steps: int = 50
    """The number of steps of MD that heat a structure."""
    md_step_angle: float = 0.3
    """The time step, as the phase in radians by which a typical vibration advances."""
    velocity_retention: float = 0.95
    """The share of the velocity that the Langevin thermostat keeps in each step."""
    min_moves_per_bond: int = 10
    """No step moves an atom by more than a bond length over this, as the forces may be far off."""

    shortest_bond_factor: float = 0.75
    """A structure is rejected if a bond is shorter than this times the shortest labelled one."""
    longest_bond_factor: float = 1.5
    """It is also rejected if an atom's nearest neighbour is further away than this times the
    furthest in the labelled structures."""
    neighbor_cutoff: float = 6.0
    """The distance in Å within which an atom's nearest neighbour is looked for."""
    stiffness_samples: int = 30
    """The largest number of labelled structures on which the spring constant is measured."""
    min_stiffness: float = 0.1
    """The smallest spring constant in eV/Å². It must be positive, as forces are divided by it."""

    @property
    def kind_shares(self) -> dict[str, float]:
        """The probability of each kind of structure."""
        return {
            "alike": self.alike_share,
            "small": self.small_share,
            "vacancy": self.vacancy_share,
            "surface": self.surface_share,
            "regrown": self.regrown_share,
        }


GROWTH = GrowthSettings()


class Grower:
    """Draws new structures around the labelled ``frames``.

    ``potential`` is a quick one that gives the forces to move the atoms with. It may be trained
    further between draws.
    """

    def __init__(
        self, frames: Sequence[Atoms], potential: Potential, rng: np.random.Generator
    ) -> None:
        self._frames = [_bare_copy(atoms) for atoms in frames]
        self._potential = potential
        self._rng = rng
        nearest = [_nearest_neighbor_distances(atoms) for atoms in frames]
        lengths, relative_lengths = np.concatenate(nearest, axis=1)
        bonded = np.isfinite(lengths)
        self._bond = float(np.median(lengths[bonded])) if bonded.any() else GROWTH.neighbor_cutoff
        """The typical bond length, in Å."""
        self._shortest_allowed = GROWTH.shortest_bond_factor * min(relative_lengths.min(), 1)
        self._longest_allowed = GROWTH.longest_bond_factor * max(relative_lengths.max(), 1)
        self._unit_cells = [
            cells.folded(atoms, self._bond) if cells.can_be_cut(atoms, self._bond) else None
            for atoms in self._frames
        ]
        samples = self._frames[: GROWTH.stiffness_samples]
        self._stiffness = float(np.median([self._stiffness_of(atoms) for atoms in samples]))
        rms_forces = [np.sqrt(np.mean(self._forces(atoms) ** 2)) for atoms in self._frames]
        self._amplitudes = np.array(rms_forces) / self._stiffness
        """The thermal amplitude in Å that the forces in each labelled structure point to."""
        self._grown: list[tuple[int, Atoms]] = []

    @property
    def largest_force(self) -> float:
        """The force in eV/Å above which a structure is further uphill than any run will go."""
        return self._stiffness * self._bond

    def draw(self) -> tuple[int, Atoms] | None:
        """Return the index of an ancestor and a new structure, or None if that was unphysical."""
        rng = self._rng
        shares = GROWTH.kind_shares
        kind = rng.choice(list(shares), p=list(shares.values()))
        ancestor, atoms = self._starting_structure(kind)
        amplitude = self._draw_amplitude(kind, ancestor)
        with suppress(GeometryError):
            if rng.random() < GROWTH.rattled_share:
                self._rattle(atoms, amplitude)
            else:
                self._heat(atoms, amplitude)
            if self._has_plausible_bonds(atoms):
                if kind != "alike":
                    self._grown.append((ancestor, atoms))
                return ancestor, atoms.copy()
        return None

    def _starting_structure(self, kind: str) -> tuple[int, Atoms]:
        """Return the index of an ancestor, and a structure of this kind before any heating."""
        rng = self._rng
        if kind == "regrown" and self._grown:
            ancestor, atoms = self._grown[rng.integers(len(self._grown))]
            return ancestor, atoms.copy()
        ancestor = int(rng.integers(len(self._frames)))
        size = rng.uniform(*GROWTH.size_range)
        strain = GROWTH.max_strain * rng.random()
        if kind == "alike":
            strain *= GROWTH.alike_strain_factor
        unit_cell = self._unit_cells[ancestor]
        if unit_cell is None or (kind == "alike" and rng.random() < GROWTH.whole_cell_share):
            atoms = self._frames[ancestor].copy()
        else:
            atoms = self._small_cell(kind, unit_cell, size)
        perturb.strain(atoms, rng, shear=strain / 2, stretch=strain / 2)
        return ancestor, atoms

    def _small_cell(self, kind: str, unit_cell: Atoms, size: float) -> Atoms:
        """Return a new cell of about ``size`` atoms, with the defect that ``kind`` names."""
        atoms = cells.repeated(unit_cell, size)
        if kind == "surface":
            smallest, largest = GROWTH.size_range
            slab = cells.slab(unit_cell, self._bond, smallest, self._rng)
            if len(slab) <= GROWTH.slab_size_factor * max(len(unit_cell), largest):
                return slab
        elif kind == "vacancy":
            perturb.make_vacancy(atoms, self._rng)
        return atoms

    def _draw_amplitude(self, kind: str, ancestor: int) -> float:
        """Return a thermal amplitude in Å. For "alike", it is near those of the labelled data."""
        rng = self._rng
        amplitude = self._bond * rng.uniform(*GROWTH.amplitude_range)
        if kind != "alike":
            return amplitude
        labelled_amplitude = max(self._amplitudes[ancestor], rng.choice(self._amplitudes))
        amplitude = labelled_amplitude * rng.uniform(*GROWTH.alike_amplitude_factors)
        smallest = self._bond * GROWTH.min_alike_amplitude
        largest = self._bond * GROWTH.amplitude_range[1]
        return np.clip(amplitude, smallest, largest)

    def _has_plausible_bonds(self, atoms: Atoms) -> bool:
        """Tell whether no atoms have come too close, and none has flown off."""
        _, relative_lengths = _nearest_neighbor_distances(atoms)
        return (
            self._shortest_allowed <= relative_lengths.min()
            and relative_lengths.max() <= self._longest_allowed
        )

    def _rattle(self, atoms: Atoms, amplitude: float) -> None:
        """Move the atoms at random, and then a few steps downhill."""
        perturb.rattle(atoms, GROWTH.rattle_factor * amplitude, self._rng)
        for _ in range(self._rng.integers(*GROWTH.downhill_steps)):
            move = GROWTH.downhill_step_size * self._forces(atoms) / self._stiffness
            atoms.positions += self._limited(move)

    def _heat(self, atoms: Atoms, amplitude: float) -> None:
        """Run Langevin dynamics with equal masses, which sample the same structures as real ones.

        The velocities are kept as moves in Å per step.
        """
        angle = GROWTH.md_step_angle
        retention = GROWTH.velocity_retention
        kicks = self._rng.normal(0, angle * amplitude, (GROWTH.md_steps + 1, len(atoms), 3))
        move = kicks[0]
        for kick in kicks[1:]:
            move = retention * move + (1 - retention**2) ** 0.5 * kick
            move = self._limited(move + angle**2 * self._forces(atoms) / self._stiffness)
            atoms.positions += move

    def _limited(self, moves: np.ndarray) -> np.ndarray:
        """Shorten those of the atoms' moves (N, 3) that are too long for one step."""
        lengths = np.linalg.norm(moves, axis=1, keepdims=True)
        return moves / np.maximum(GROWTH.min_moves_per_bond * lengths / self._bond, 1)

    def _forces(self, atoms: Atoms) -> np.ndarray:
        return np.asarray(self._potential.predict(atoms).forces)

    def _stiffness_of(self, atoms: Atoms) -> float:
        """Return an atom's typical spring constant in eV/Å², from the forces after a rattle."""
        moved = atoms.copy()
        shifts = perturb.rattle(moved, GROWTH.amplitude_range[0] * self._bond, self._rng)
        force_change = self._forces(moved) - self._forces(atoms)
        stiffness = float(-np.vdot(force_change, shifts) / np.vdot(shifts, shifts))
        return max(stiffness, GROWTH.min_stiffness)


def _bare_copy(atoms: Atoms) -> Atoms:
    """Return a copy without labels and constraints."""
    copy = without_labels(atoms)
    copy.constraints = []
    return copy


def _nearest_neighbor_distances(atoms: Atoms) -> np.ndarray:
    """Return (2, N): each atom's shortest distance in Å, and relative to the covalent bond length.

    Both are infinite for an atom that has no neighbour within the cutoff.
    """
    pairs = find_pairs(atoms, GROWTH.neighbor_cutoff)
    shortest = np.full((2, len(atoms)), np.inf)
    np.minimum.at(shortest[0], pairs.ends, pairs.distances()[:, None])
    np.minimum.at(shortest[1], pairs.ends, pairs.relative_distances(atoms.numbers)[:, None])
    return shortest
