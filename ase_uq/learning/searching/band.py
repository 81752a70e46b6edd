"""The search behind `ActiveLearner.neb`: a reaction barrier of the reference, from few labels.

It takes four steps, of which the last three repeat if they fail:

1. Relax the two ends of the band.
2. Run a nudged elastic band on the search's surrogate, and label its highest image, until the
   forces there are moderate.
3. Climb from that image to the saddle point (see `climb`).
4. Lay the band through the saddle. Check that no other image lies higher, and that the saddle's
   unstable mode points along the band.

A label (an `Example`) is a structure with the reference's energy and forces. The surrogate is a
Gaussian process through the labels so far.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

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
from ase_uq.learning.searching.search import (
    NEGLIGIBLE_MOVE,
    SearchEnded,
    SearchFromStarts,
    max_displacement,
    max_norm,
    total_energy,
)
from ase_uq.learning.storage.choices import StoredChoices
from ase_uq.structures.neighbors import find_pairs


@dataclass(frozen=True)
class BandSettings(StoredChoices):
    """How a band moves, and how its saddle is checked. Values with no reason were set by hand."""

    same_minimum_share: float = 0.2
    """The ends have relaxed to one minimum if their distance shrinks to under this share."""
    trust_radius: float = 0.3
    """Å that an atom may move in one round. It is halved whenever the band has to go back."""
    spring_constant: float = 1.0
    """eV/Å². The springs between the images."""
    optimiser_steps: int = 60
    """The most FIRE steps on the surrogate in one round."""
    longest_optimiser_step: float = 0.1
    """Å. The longest of those steps."""
    fmax_share: float = 0.3
    """The steps end when the band's forces on the surrogate are under this share of fmax."""
    shortest_distance: float = 0.7
    """In sums of covalent radii. A surrogate knows no core repulsion, so a move that brings two
    atoms closer than this is undone."""
    uncertain_deviation: float = 0.02
    """eV. An image's energy is uncertain if the surrogate's standard deviation is larger."""
    extra_label_deviation: float = 0.05
    """eV. Images with a larger standard deviation fill the rest of a batch, for idle workers."""
    max_rise: float = 1.0
    """eV. The band goes back if its highest image comes out this much above the best so far."""
    climb_force: float = 1.0
    """eV/Å. A climb begins when the largest force on the highest image is under this."""
    patience: int = 6
    """It also begins after this many rounds that have not lowered that force."""
    max_climbs: int = 4
    """The search ends after this many climbs that have not found the band's saddle."""
    rival_margin: float = 0.008
    """eV by which another image must top the saddle to refute it."""
    rival_deviations: float = 2.0
    """An uncertain image is labelled if it could do so within this many standard deviations."""
    settled_force: float = 0.5
    """eV/Å. A higher image refutes the saddle only if its forces across the band are under this,
    since larger ones could still bring it much lower."""
    smallest_cosine: float = 0.1
    """The least cosine between the saddle's unstable mode and the band, on each side."""


@dataclass(frozen=True)
class Pathway:
    """The result of a search for a barrier."""

    images: list[Atoms] = field(repr=False)
    """The ends and the saddle carry the reference's results. The others carry the surrogate's,
    which ``info["predicted_energy"]`` marks, so that they are never taken for labels."""
    barrier: float
    """eV above the first image. If the search has not converged, this is the best guess."""
    converged: bool
    """Whether the top has small forces and one unstable mode, which leads to the relaxed ends."""
    labels: int
    """The reference calls of this band, with those of its ends and its checks."""
    reason: str
    """Why the search ended."""
    frequency: float | None = None
    """The magnitude of the saddle's imaginary frequency in cm⁻¹."""

    def __str__(self) -> str:
        text = f"{self.reason}: {self.labels} labels"
        if np.isfinite(self.barrier):
            about = "" if self.converged else "roughly "
            text += f", and a barrier of {about}{self.barrier:.3f} eV"
        if self.frequency:
            text += f" with a mode of {self.frequency:.0f}i cm⁻¹"
        return text


class _Top(NamedTuple):
    """A band, the index of its highest image, and the label that stands for that image."""

    band: list[Atoms]
    image: int
    label: Example


class Band(SearchFromStarts):
    """The search for the highest saddle on a band of ``images``, to forces of ``fmax`` in eV/Å.

    Up to ``batch_size`` images are labelled at once.
    """

    task = "neb"

    def __init__(self, run: Run, images: Iterable[Atoms], fmax: float, batch_size: int) -> None:
        band = _continuous_band(images)
        super().__init__(run, band, fmax)
        self._batch_size = batch_size
        self._band = _copies(band)
        self._ends: list[Example] = []
        """The labels of the two relaxed ends."""
        self._best: _Top | None = None
        """The nearest that the search has come to a saddle."""
        self._saddle: Saddle | None = None

    def search(self) -> None:
        """Relax the ends, and then climb from the band's top until a saddle passes the checks."""
        self._relax_ends()
        for _ in range(self._settings.max_climbs):
            top = self._approach_the_top()
            self._best = top
            uphill = _tangent(top.band, top.image)
            self._saddle = climb(self, top.label, uphill, self._higher_end_energy)
            self._band = _copies(top.band)
            if self._saddle and self._is_the_bands_saddle(self._saddle, top.image):
                return
        raise SearchEnded("no saddle with one unstable mode was found on the way between the ends")

    def outcome(self) -> Pathway:
        """Return the band through the saddle, or else the best band so far."""
        calls = self.reference_calls
        if not self._best or len(self._ends) < 2:
            return Pathway(_copies(self._band), np.nan, False, calls, self.reason)
        band, top_image, top = self._best
        surrogate = surrogate_around(self, top.atoms, band)
        labels = {0: self._ends[0], top_image: top, len(band) - 1: self._ends[1]}
        images = []
        for index, atoms in enumerate(_copies(band)):
            if index in labels:
                labelled = labels[index].atoms
                images.append(with_results(labelled, labelled.calc.results))
            else:
                atoms.info["predicted_energy"] = float(surrogate.get_potential_energy(atoms))
                images.append(with_results(atoms, surrogate.results))
        barrier = total_energy(top) - total_energy(self._ends[0])
        frequency = None
        if self._saddle and self._saddle.label is top:
            frequency = self._saddle.frequency
        return Pathway(images, barrier, self.converged, calls, self.reason, frequency)

    @property
    def _settings(self) -> BandSettings:
        return self.folder.choices(BandSettings)

    @property
    def _higher_end_energy(self) -> float:
        return max(map(total_energy, self._ends))

    def _relax_ends(self) -> None:
        """Relax both ends, and shift the images between them along."""
        band = self._band
        first, last, _ = self.label([band[0], band[-1], band[len(band) // 2]])
        if not (first and last):
            raise SearchEnded("the job of an end of the band failed; fix that, and retry it")
        self._ends = [Descent(self).relax([end], self.fmax) for end in (first, last)]
        initial, final = (end.atoms for end in self._ends)
        distance_before = max_displacement(band[0], band[-1])
        if max_displacement(initial, final) < self._settings.same_minimum_share * distance_before:
            raise SearchEnded("both ends relax to the same minimum")
        initial_shift = initial.positions - band[0].positions
        final_shift = final.positions - band[-1].positions
        for share, atoms in zip(np.linspace(0, 1, len(band)), band, strict=True):
            atoms.positions += (1 - share) * initial_shift + share * final_shift

    def _approach_the_top(self) -> _Top:
        """Move the band and label its highest image, until a climb can begin there."""
        settings = self._settings
        best: _Top | None = None
        idle_rounds = 0
        radius = settings.trust_radius
        while True:
            images = self._images_to_label(*self._move_band(radius))
            label = self.label([self._band[image] for image in images])[0]
            if best and self._has_gone_astray(label, best):
                self._band = _copies(best.band)
                radius /= 2
                idle_rounds += 1
            elif label and total_energy(label) > self._higher_end_energy:
                if not best or _max_force(label) < _max_force(best.label):
                    best = _Top(_copies(self._band), images[0], label)
                    idle_rounds = 0
                else:
                    idle_rounds += 1
                if not self._saddle:
                    self._best = best
            elif label and _repeats_any(label, self.known_labels[: -len(images)]):
                raise SearchEnded(STANDS_STILL)
            is_patience_spent = idle_rounds >= settings.patience
            if best and (_max_force(best.label) < settings.climb_force or is_patience_spent):
                return best

    def _has_gone_astray(self, label: Example | None, best: _Top) -> bool:
        """Tell whether the highest image's job has failed, or it lies far above the best one."""
        if not label:
            return True
        return total_energy(label) > total_energy(best.label) + self._settings.max_rise

    def _images_to_label(self, energies: np.ndarray, deviations: np.ndarray) -> list[int]:
        """Return the index in the band of the highest image, and then of the least certain ones.

        The arrays hold the surrogate's values for the inner images. While the band shows no
        barrier, all uncertain images are labelled, whatever the batch size.
        """
        settings = self._settings
        top = int(energies.argmax())
        is_certain = deviations.max() < settings.uncertain_deviation
        if energies[top] < self._higher_end_energy and is_certain:
            raise SearchEnded("an end is the highest point, so there is no saddle between them")
        inner = [top]
        for index in np.argsort(-deviations).tolist():
            if index != top and deviations[index] > settings.extra_label_deviation:
                inner.append(index)
        if energies[top] > self._higher_end_energy:
            inner = inner[: self._batch_size]
        return [1 + index for index in inner]

    def _is_the_bands_saddle(self, saddle: Saddle, image: int) -> bool:
        """Put the saddle in place of an image, and tell whether it is the top between the ends."""
        settings = self._settings
        band = self._band
        shift = saddle.label.atoms.positions - band[image].positions
        for index, atoms in enumerate(band):
            atoms.positions += np.interp(index, (0, image, len(band) - 1), (0, 1, 0)) * shift
        self._best = _Top(band, image, saddle.label)

        ceiling = total_energy(saddle.label) + settings.rival_margin
        while True:
            rivals = self._images_that_may_exceed(ceiling, pinned=image)
            if not rivals:
                return self._mode_follows_the_band(saddle, image)
            labels = self.label([band[index] for index in rivals[: self._batch_size]])
            for index, label in zip(rivals, labels, strict=False):
                if label and total_energy(label) > ceiling and self._is_settled(label, index):
                    return False

    def _images_that_may_exceed(self, ceiling: float, pinned: int) -> list[int]:
        """Move the band, and return the images that may top an energy, the likeliest first."""
        settings = self._settings
        energies, deviations = self._move_band(settings.trust_radius, pinned)
        is_uncertain = deviations > settings.uncertain_deviation
        upper_bounds = energies + np.where(is_uncertain, settings.rival_deviations * deviations, 0)
        order = np.argsort(-energies - deviations).tolist()
        images = [1 + inner for inner in order if upper_bounds[inner] > ceiling]
        return [image for image in images if image != pinned]

    def _mode_follows_the_band(self, saddle: Saddle, image: int) -> bool:
        """Tell whether the unstable mode leads to one neighbouring image in each direction."""
        band = self._band
        segments = [band[image + side].positions - band[image].positions for side in (-1, 1)]
        back, forth = (np.vdot(step, saddle.mode) / np.linalg.norm(step) for step in segments)
        is_aligned = min(abs(back), abs(forth)) > self._settings.smallest_cosine
        return bool(back * forth < 0 and is_aligned)

    def _is_settled(self, label: Example, image: int) -> bool:
        """Tell whether an image's forces across the band are too small to bring it much lower."""
        tangent = _tangent(self._band, image)
        forces = label.atoms.get_forces()
        across = forces - tangent * np.vdot(forces, tangent) / np.vdot(tangent, tangent)
        return max_norm(across) < self._settings.settled_force

    def _move_band(self, radius: float, pinned: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Move the band on a new surrogate, within a trust radius in Å.

        The image ``pinned`` stays in place. Without one, the highest image climbs. Return the
        surrogate's energies of the inner images and their standard deviations, in eV.
        """
        band = self._band
        surrogate = surrogate_around(self, band[pinned or len(band) // 2], band)
        for atoms in band:
            atoms.calc = surrogate
        if pinned:
            self._run_neb(band[: pinned + 1], radius, climbing=False)
            self._run_neb(band[pinned:], radius, climbing=False)
        else:
            self._run_neb(band, radius, climbing=True)
        inner = band[1:-1]
        energies = np.array([atoms.get_potential_energy() for atoms in inner])
        deviations = np.array([surrogate.deviation(atoms) for atoms in inner])
        return energies, deviations

    def _run_neb(self, images: list[Atoms], radius: float, climbing: bool) -> None:
        """Optimise the images between the first and the last, until one leaves the radius."""
        if len(images) < 3:
            return
        settings = self._settings
        start = np.array([atoms.positions for atoms in images])
        neb = NEB(
            images,
            k=settings.spring_constant,
            climb=climbing,
            method="improvedtangent",
            allow_shared_calculator=True,
        )
        optimiser = FIRE(neb, logfile=None, maxstep=settings.longest_optimiser_step)
        fmax = settings.fmax_share * self.fmax
        for _ in optimiser.irun(fmax=fmax, steps=settings.optimiser_steps):
            if max_norm(np.array([atoms.positions for atoms in images]) - start) > radius:
                break
        for atoms, positions in zip(images, start, strict=True):
            _undo_a_collision(atoms, positions, settings.shortest_distance)


def _continuous_band(images: Iterable[Atoms]) -> list[Atoms]:
    """Return checked copies of the images, in which no atom jumps across the cell's boundary.

    All get the cell and the constraints of the first.
    """
    band = [without_labels(atoms) for atoms in as_frames(images, "band's")]
    if len(band) < 3:
        raise InputError("a band needs its two ends and at least one image between them")
    for index, (before, atoms) in enumerate(pairwise(band), 1):
        has_same_atoms = list(atoms.numbers) == list(before.numbers)
        if not (has_same_atoms and np.allclose(atoms.cell, before.cell)):
            raise InputError(f"image {index} has other atoms, or another order or cell")
        displacements = find_mic(atoms.positions - before.positions, atoms.cell, atoms.pbc)[0]
        if max_norm(displacements) < NEGLIGIBLE_MOVE:
            raise InputError(f"image {index} repeats the one before; interpolate the band first")
        atoms.positions = before.positions + displacements
        atoms.constraints = band[0].copy().constraints
        atoms.cell = band[0].cell
    return band


def _undo_a_collision(atoms: Atoms, old_positions: np.ndarray, limit: float) -> None:
    """Go back to the old positions if the shortest distance is under the limit and has shrunk."""
    shortest = _shortest_distance(atoms, limit)
    if shortest < limit:
        before = atoms.copy()
        before.positions = old_positions
        if shortest < _shortest_distance(before, limit):
            atoms.positions = old_positions


def _shortest_distance(atoms: Atoms, limit: float) -> float:
    """Return the shortest distance in sums of covalent radii. It is exact if under the limit."""
    pairs = find_pairs(atoms, 2 * limit * covalent_radii[atoms.numbers].max())
    return float(pairs.relative_distances(atoms.numbers).min(initial=np.inf))


def _tangent(band: list[Atoms], image: int) -> np.ndarray:
    """Return the band's direction (N, 3) at an inner image. It is not normalised."""
    return band[image + 1].positions - band[image - 1].positions


def _repeats_any(label: Example, earlier: Iterable[Example]) -> bool:
    return any(max_displacement(label.atoms, other.atoms) < NEGLIGIBLE_MOVE for other in earlier)


def _max_force(label: Example) -> float:
    return max_norm(label.atoms.get_forces())


def _copies(band: Iterable[Atoms]) -> list[Atoms]:
    return [atoms.copy() for atoms in band]
