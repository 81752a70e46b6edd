"""The cells of `melting_point`, and the order parameter that tells a crystal from its melt."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np
from ase import Atoms

from ase_uq.errors import InputError
from ase_uq.observables.crystal import standard_cell
from ase_uq.potentials.base import Potential, Prediction


@dataclass(frozen=True)
class MeltingCellSettings:
    """The shape of the two-phase cell, and its density waves. The values were set by hand."""

    aspect: float = 2.5
    """The cell is about this many times as long as wide, so that each phase has a bulk."""
    wave_count: int = 4
    """The order is averaged over this many waves, which lessens the noise from the liquid."""
    thermal_share: float = 0.16
    """A crystal melts at a root mean square displacement of about this share of the distance
    between atoms (Lindemann's rule). Waves are ranked by their strength there."""
    most_wave_number: float = 16.0
    """Waves are looked for up to this number over the distance between atoms."""
    least_strength: float = 0.15
    """A crystal has a wave with at least this share of the greatest possible amplitude."""
    largest_motif: int = 40
    """A primitive cell with more atoms may be that of a liquid or a glass."""
    chance_factor: float = 4.5
    """Its strongest wave must then have this factor times the amplitude of random atoms."""
    relative_strength: float = 0.5
    """A wave is used only if it has this share of the amplitude of the strongest."""
    slab_width: float = 0.7
    """The standard deviation of a Gaussian slab, over the distance between atoms."""
    solid_intensity: float = 0.35
    """A slab counts as half solid if its waves have this share of the crystal's intensity."""
    sharpness: int = 4
    """The power of the switch from liquid to solid. A high one leaves both bulks alone."""


CELLS = MeltingCellSettings()


def mean_distance(atoms: Atoms) -> float:
    """Return the cube root of the volume of one atom, in Å."""
    return float(np.cbrt(atoms.get_volume() / len(atoms)))


def half_cell(crystal: Atoms, cell_atoms: int) -> Atoms:
    """Return the crystal that fills half of a two-phase cell of about this many atoms.

    The other half will lie along the third axis, which is the one most upright on the other two.
    """
    cell = standard_cell(crystal, primitive=False)
    if len(cell) > cell_atoms / 2:
        cell = standard_cell(crystal, primitive=True)
    widths = 1 / cell.cell.reciprocal().lengths()
    upright = int(np.argmax((widths / cell.cell.lengths()).round(3)))
    axes = np.roll(np.arange(3), 2 - upright)
    cell.cell = cell.cell[axes]
    widths = widths[axes]
    copies = cell_atoms / 2 / len(cell)
    width = np.cbrt(copies * widths.prod() * 2 / CELLS.aspect)
    across = np.maximum(np.rint(width / widths[:2]), 1)
    along = max(round(copies / across.prod()), round(width / widths[2]), 1)
    return cell.repeat((*across.astype(int), along))


@dataclass(frozen=True)
class DensityWaves:
    """The strong Bragg reflections of a crystal, by their Miller ``indices`` (W, 3) in a cell."""

    indices: np.ndarray

    @classmethod
    def of(cls, half: Atoms) -> Self:
        """Return the strongest waves along the interface, which fit a cell of any length."""
        distance = mean_distance(half)
        most = np.ceil(CELLS.most_wave_number / distance * half.cell.lengths() / (2 * np.pi))
        orders = (range(-count, count + 1) for count in most[:2].astype(int))
        waves = cls(np.array([(*pair, 0) for pair in product(*orders) if pair > (0, 0)]))
        numbers = np.linalg.norm(waves.vectors(half), axis=1)
        thermal = np.exp(-((numbers * CELLS.thermal_share * distance) ** 2) / 6)
        strengths = abs(waves.terms(half).sum(axis=1)) * thermal
        count = len(standard_cell(half, primitive=True))
        by_chance = CELLS.chance_factor / np.sqrt(count) if count > CELLS.largest_motif else 0
        if strengths.max() < max(CELLS.least_strength, by_chance):
            raise InputError(
                "the structure has no strong Bragg peak by which to tell it from its melt. Give "
                "the crystal at rest"
            )
        best = np.argsort(-strengths.round(6), kind="stable")[: CELLS.wave_count]
        return cls(waves.indices[best[strengths[best] > CELLS.relative_strength * strengths.max()]])

    def moved(self, source: Atoms, target: Atoms) -> DensityWaves:
        """Return the waves of the ``source`` for another supercell of the same crystal."""
        return DensityWaves(np.rint(self.vectors(source) @ target.cell.array.T / (2 * np.pi)))

    def vectors(self, atoms: Atoms) -> np.ndarray:
        """Return the wave vectors (W, 3) in 1/Å."""
        return 2 * np.pi * self.indices @ np.linalg.inv(atoms.cell.array).T

    def terms(self, atoms: Atoms) -> np.ndarray:
        """Return each atom's part (W, N) of the waves' amplitudes, which are at most 1.

        Atoms count by their mass, since light ions may flow through a solid.
        """
        return _mass_shares(atoms) * np.exp(1j * (self.vectors(atoms) @ atoms.positions.T))

    def order(self, atoms: Atoms) -> float:
        """Return the mean intensity of the waves, less what atoms in random places would give."""
        terms = self.terms(atoms)
        return float(np.mean(abs(terms.sum(axis=1)) ** 2) - np.sum(abs(terms[0]) ** 2))


class SolidShare:
    """The share of a cell's length that is crystal, as a smooth function of the positions.

    The cell is cut into S overlapping slabs, and each is solid or liquid by the intensity of its
    waves. So a spring on the share acts only at the interfaces. One on the intensity itself would
    also distort the crystal. ``crystal_order`` is the waves' `order` in the hot crystal.
    """

    def __init__(self, waves: DensityWaves, atoms: Atoms, crystal_order: float) -> None:
        self._waves = waves
        self._half_solid = CELLS.solid_intensity * crystal_order
        height = atoms.get_volume() / atoms.cell.area(2)
        self._width = CELLS.slab_width * mean_distance(atoms) / height
        self._middles = np.linspace(0, 1, round(1 / self._width), endpoint=False)

    def order(self, atoms: Atoms) -> float:
        """Return the share."""
        return self.with_gradient(atoms)[0]

    def with_gradient(self, atoms: Atoms) -> tuple[float, np.ndarray]:
        """Return the share, and its derivatives (N, 3) by the positions."""
        upwards = np.linalg.inv(atoms.cell.array)[:, 2]
        offsets = (atoms.positions @ upwards)[:, None] - self._middles
        offsets = (offsets - np.rint(offsets)) / self._width
        memberships = np.exp(-(offsets**2) / 2) / (self._width * np.sqrt(2 * np.pi))  # (N, S)
        terms = self._waves.terms(atoms)
        amplitudes = terms @ memberships
        ratios = np.mean(abs(amplitudes) ** 2, axis=0) / self._half_solid
        powers = ratios**CELLS.sharpness
        slopes = CELLS.sharpness * powers / ratios / (1 + powers) ** 2 / self._half_solid
        by_amplitude = 2 * slopes * amplitudes.conj() / amplitudes.size
        by_phase = -(terms * (by_amplitude @ memberships.T)).imag
        by_height = -(terms * (by_amplitude @ (memberships * offsets).T)).real.sum(axis=0)
        gradient = by_phase.T @ self._waves.vectors(atoms)
        gradient += np.outer(by_height, upwards / self._width)
        return float(np.mean(powers / (1 + powers))), gradient


def _mass_shares(atoms: Atoms) -> np.ndarray:
    return atoms.get_masses() / atoms.get_masses().sum()


class Pinned(Potential):
    """A potential with a spring that holds the solid's share near a movable ``anchor``.

    The share depends only on fractional positions, so the spring adds no stress. Its energy is
    left out, since only that of the atoms is of interest.
    """

    def __init__(self, potential: Potential, share: SolidShare, stiffness: float) -> None:
        self._potential = potential
        self._share = share
        self._stiffness = stiffness
        self.anchor = 0.0
        self.properties = potential.properties
        self.geometry_only = potential.geometry_only

    def predict(self, atoms: Atoms) -> Prediction:
        """Return the potential's prediction, with the spring's forces added."""
        prediction = self._potential.predict_with_stress(atoms)
        share, gradient = self._share.with_gradient(atoms)
        pull = self._stiffness * (self.anchor - share) * gradient
        assert prediction.forces is not None
        return replace(prediction, forces=prediction.forces + pull)
