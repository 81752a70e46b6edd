"""Finding a barrier: a band on a surrogate shows the way, and a climb finds the saddle on it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from ase.geometry import find_mic
from ase.mep import NEB
from ase.optimize import FIRE

from ase_uq.data.keys import without_labels
from ase_uq.data.labels import Example, as_frames, with_results
from ase_uq.errors import InputError
from ase_uq.learning.run import Run
from ase_uq.learning.searching.climb import Saddle, climb, surrogate_around
from ase_uq.learning.searching.descent import STANDS_STILL, Descent
from ase_uq.learning.searching.search import Ended, SearchFromStarts, gap, largest, total_energy
from ase_uq.structures.neighbors import find_pairs

LONGEST_MOVE, STEPS = 0.3, 60
"""Å that an atom may move in one round, and the steps on the surrogate."""
CRUSHED = 0.7
"""A surrogate knows no core repulsion, so no move may shorten a pair to this share of a bond."""
LEVEL, DOUBT, WORTH = 0.008, 0.02, 0.05
"""eV: by how much another image must top a saddle; the deviation from which it may do so; and that
from which an idle worker is given an image."""
NEAR, PATIENCE, ASTRAY = 1.0, 6, 1.0
"""A climb begins at a top with forces under so many eV/Å, or after so many rounds with no better
one. A band goes back if its top rises by so many eV."""
ALONG, MOST_CLIMBS = 0.1, 4
"""The least cosine between a saddle's mode and the band on each side; and the climbs to try."""


@dataclass(frozen=True)
class Pathway:
    """How the search for a barrier ended."""

    images: list[Atoms] = field(repr=False)
    """The ends and the saddle carry the reference's results. The others carry the surrogate's,
    which ``info["predicted_energy"]`` marks, so that they are never taken for labels."""
    barrier: float
    """eV over the first image. If it has not converged, this is the best guess."""
    converged: bool
    """Whether the top has small forces and one unstable mode, which leads to the relaxed ends."""
    labels: int
    """The reference calls of this band, with those of its ends and its checks."""
    reason: str
    frequency: float | None = None
    """Of the saddle's unstable mode, in cm⁻¹ and without its i."""

    def __str__(self) -> str:
        text = f"{self.reason}: {self.labels} labels"
        about = "" if self.converged else "roughly "
        text += f", and a barrier of {about}{self.barrier:.3f} eV" * bool(np.isfinite(self.barrier))
        return text + (f" with a mode of {self.frequency:.0f}i cm⁻¹" if self.frequency else "")


class Band(SearchFromStarts):
    """See `ActiveLearner.neb`."""

    task = "neb"

    def __init__(self, run: Run, images: Iterable[Atoms], fmax: float, batch_size: int) -> None:
        band = [without_labels(a) for a in as_frames(images, "band's")]
        if len(band) < 3:
            raise InputError("a band needs its two ends and at least one image between them")
        for index, (before, atoms) in enumerate(pairwise(band), 1):
            if list(atoms.numbers) != list(before.numbers) or not np.allclose(
                atoms.cell, before.cell
            ):
                raise InputError(f"image {index} has other atoms, or another order or cell")
            way = find_mic(atoms.positions - before.positions, atoms.cell, atoms.pbc)[0]
            if largest(way) < 1e-4:
                raise InputError(
                    f"image {index} repeats the one before; interpolate the band first"
                )
            atoms.positions = before.positions + way
            atoms.constraints = band[0].copy().constraints
            atoms.cell = band[0].cell
        super().__init__(run, band, fmax)
        self._batch_size = batch_size
        self._band = _copies(band)
        self._ends: list[Example] = []
        self._best: tuple[list[Atoms], int, Example] | None = None
        """A band, the place of its top, and the label that is nearest to a saddle."""
        self._saddle: Saddle | None = None

    def search(self) -> None:
        self._relax_ends()
        for _ in range(MOST_CLIMBS):
            band, place, top = self._best = self._to_near_the_top()
            uphill = band[place + 1].positions - band[place - 1].positions
            self._band, self._saddle = _copies(band), climb(self, top, uphill, self._floor)
            if self._saddle and self._is_the_top(self._saddle, place):
                return
        raise Ended("no saddle with one unstable mode was found on the way between the ends")

    def outcome(self) -> Pathway:
        if not self._best or len(self._ends) < 2:
            return Pathway(_copies(self._band), np.nan, False, self.labels, self.reason)
        band, place, top = self._best
        surrogate = surrogate_around(self, top.atoms, band)
        images = []
        for index, atoms in enumerate(_copies(band)):
            if own := {0: self._ends[0], place: top, len(band) - 1: self._ends[1]}.get(index):
                images.append(with_results(own.atoms, own.atoms.calc.results))
            else:
                atoms.info["predicted_energy"] = float(surrogate.get_potential_energy(atoms))
                images.append(with_results(atoms, surrogate.results))
        barrier = total_energy(top) - total_energy(self._ends[0])
        frequency = self._saddle.frequency if self._saddle and self._saddle.label is top else None
        return Pathway(images, barrier, self.converged, self.labels, self.reason, frequency)

    @property
    def _floor(self) -> float:
        return max(map(total_energy, self._ends))

    def _relax_ends(self) -> None:
        band = self._band
        first, last, _ = self.label([band[0], band[-1], band[len(band) // 2]])
        if not (first and last):
            raise Ended("the job of an end of the band failed; mend that, and retry it")
        self._ends = [Descent(self).to_rest([end], self.fmax) for end in (first, last)]
        moves = [
            own.atoms.positions - band[at].positions
            for own, at in zip(self._ends, (0, -1), strict=True)
        ]
        if gap(self._ends[0].atoms, self._ends[1].atoms) < 0.2 * gap(band[0], band[-1]):
            raise Ended("both ends relax to the same minimum")
        for share, atoms in zip(np.linspace(0, 1, len(band)), band, strict=True):
            atoms.positions += (1 - share) * moves[0] + share * moves[1]

    def _to_near_the_top(self) -> tuple[list[Atoms], int, Example]:
        """Move the band and label its top, until a climb can begin there."""
        best = None
        idle = 0
        move = LONGEST_MOVE
        while True:
            energies, deviations = self._relaxed(move)
            top = int(energies.argmax())
            if energies[top] < self._floor and deviations.max() < DOUBT:
                raise Ended("an end is the highest point, so there is no saddle between them")
            others = [i for i in np.argsort(-deviations) if i != top and deviations[i] > WORTH]
            order = [top, *others][: self._batch_size if energies[top] > self._floor else None]
            label = self.label([self._band[1 + index] for index in order])[0]
            if best and (not label or total_energy(label) > total_energy(best[2]) + ASTRAY):
                self._band = _copies(best[0])
                move = move / 2
                idle = idle + 1
            elif label and total_energy(label) > self._floor:
                better = not best or _force(label) < _force(best[2])
                best = (_copies(self._band), 1 + top, label) if better else best
                idle = 0 if better else idle + 1
                self._best = self._best if self._saddle else best
            elif label and any(
                gap(label.atoms, own.atoms) < 1e-4 for own in self.known[: -len(order)]
            ):
                raise Ended(STANDS_STILL)
            if best and (_force(best[2]) < NEAR or idle >= PATIENCE):
                return best

    def _is_the_top(self, saddle: Saddle, place: int) -> bool:
        """Lay the band through the saddle, and see that it leads to both ends, and is the top."""
        height = total_energy(saddle.label)
        band = self._band
        move = saddle.label.atoms.positions - band[place].positions
        for index, atoms in enumerate(band):
            atoms.positions += np.interp(index, (0, place, len(band) - 1), (0, 1, 0)) * move
        while True:
            self._best = band, place, saddle.label
            energies, deviations = self._relaxed(LONGEST_MOVE, pinned=place)
            rivals = [
                index
                for index in np.argsort(-energies - deviations) + 1
                if index != place
                and energies[index - 1]
                + 2 * deviations[index - 1] * (deviations[index - 1] > DOUBT)
                > height + LEVEL
            ]
            if not rivals:
                break
            labels = self.label([band[index] for index in rivals[: self._batch_size]])
            for index, label in zip(rivals, labels, strict=False):
                if (
                    label
                    and total_energy(label) > height + LEVEL
                    and self._is_settled(label, index)
                ):
                    return False
        ways = [band[place + side].positions - band[place].positions for side in (-1, 1)]
        back, forth = (np.vdot(way, saddle.mode) / np.linalg.norm(way) for way in ways)
        return bool(back * forth < 0 and min(abs(back), abs(forth)) > ALONG)

    def _is_settled(self, label: Example, index: int) -> bool:
        """Tell whether an image's forces across the band are too small to bring it much lower."""
        tangent = self._band[index + 1].positions - self._band[index - 1].positions
        forces = label.atoms.get_forces()
        across = forces - tangent * np.vdot(forces, tangent) / np.vdot(tangent, tangent)
        return largest(across) < NEAR / 2

    def _relaxed(self, move: float, pinned: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Move the band on a new surrogate. Return its inner images' energies and deviations."""
        band = self._band
        surrogate = surrogate_around(self, band[pinned or len(band) // 2], band)
        for atoms in band:
            atoms.calc = surrogate
        for part in [band[: pinned + 1], band[pinned:]] if pinned else [band]:
            if len(part) < 3:
                continue
            start = np.array([atoms.positions for atoms in part])
            neb = NEB(part, 1.0, not pinned, method="improvedtangent", allow_shared_calculator=True)
            for _ in FIRE(neb, logfile=None, maxstep=0.1).irun(fmax=0.3 * self.fmax, steps=STEPS):
                if largest(np.array([atoms.positions for atoms in part]) - start) > move:
                    break
            for atoms, positions in zip(part, start, strict=True):
                if (closest := _closest(atoms)) < CRUSHED:
                    (before := atoms.copy()).positions = positions
                    atoms.positions = positions if closest < _closest(before) else atoms.positions
        energies = np.array([atoms.get_potential_energy() for atoms in band[1:-1]])
        return energies, np.array(list(map(surrogate.deviation, band[1:-1])))


def _closest(atoms: Atoms) -> float:
    """Return the shortest distance, in sums of covalent radii."""
    pairs = find_pairs(atoms, 2 * CRUSHED * covalent_radii[atoms.numbers].max())
    return float(pairs.in_bonds(atoms.numbers).min(initial=np.inf))


def _force(label: Example) -> float:
    return largest(label.atoms.get_forces())


def _copies(band: Iterable[Atoms]) -> list[Atoms]:
    return [atoms.copy() for atoms in band]
