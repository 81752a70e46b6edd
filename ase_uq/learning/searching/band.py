"""A climbing-image band on a surrogate, with labels at its top and wherever that is in doubt."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from ase import Atoms
from ase.geometry import find_mic
from ase.mep import NEB
from ase.optimize import FIRE

from ase_uq.data.keys import without_labels
from ase_uq.data.labels import Example, as_frames, with_results
from ase_uq.errors import AseUqError, InputError
from ase_uq.learning.run import Run
from ase_uq.learning.searching.search import Proposal, Search, largest
from ase_uq.learning.searching.surrogate import PASS, Surrogate

LONGEST_MOVE, STEPS = 0.3, 60
"""Å that an atom may move in one round, and the steps on the surrogate."""
LEVEL, DOUBT, WORTH = 0.008, 0.02, 0.05
"""eV: how near the band's top a saddle must be; the deviation from which another image may be the
true top; and that from which an idle worker is given an image."""


@dataclass(frozen=True)
class Pathway:
    """How the search for a barrier ended."""

    images: list[Atoms] = field(repr=False)
    """The ends and the saddle carry the reference's results. The others carry the surrogate's,
    which ``info["predicted_energy"]`` marks, so that they are never taken for labels."""
    barrier: float
    """eV over the first image. If it has not converged, this is the surrogate's."""
    converged: bool
    """Whether the reference's own forces at the top are under ``fmax``."""
    labels: int
    """The reference calls of this band, with those of its ends."""
    reason: str

    def __str__(self) -> str:
        about = "" if self.converged else "roughly "
        return f"{self.reason}: {self.labels} labels, and a barrier of {about}{self.barrier:.3f} eV"


class Band(Search):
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
            atoms.constraints, atoms.cell = band[0].copy().constraints, band[0].cell
        super().__init__(run, band, fmax)
        self._batch_size, self._band = batch_size, band
        self._saddle: float | None = None

    def propose(self) -> Proposal:
        results = self.results()
        if len(results) < 3:
            first = [self.starts[index].copy() for index in (0, -1, len(self.starts) // 2)]
            return first[len(results) :], list(self.starts)
        if not (results[0] and results[1]):
            raise AseUqError("the job of an end of the band failed; mend that, and retry it")
        ends, labels = [results[0], results[1]], [own for own in results[:1:-1] if own]
        self._band = band = self.run.folder.walkers(self.plans[-1])
        surrogate = Surrogate([*labels[:1], *ends, *labels[1:]], band, PASS, self.prior)
        self._relax(band, ends, surrogate)
        energies = np.array([own.get_potential_energy() for own in band[1:-1]])
        deviations, top = np.array(list(map(surrogate.deviation, band[1:-1]))), energies.argmax()
        others = [index for index in np.argsort(-deviations) if index != top]
        rivals = [
            i for i in others if max(DOUBT, (energies[top] - energies[i]) / 2) < deviations[i]
        ]
        near = (own for own in labels if abs(own.energy - energies[top]) < LEVEL)
        saddle = next((own for own in near if largest(own.atoms.get_forces()) < self.fmax), None)
        if energies[top] < max(own.energy for own in ends) and deviations.max() < DOUBT:
            self.reason = "an end is the highest point, so there is no saddle between them"
            return [], []
        if saddle and not rivals and saddle.energy > max(own.energy for own in ends):
            self.reason, self._saddle, band[1 + top] = "converged", saddle.energy, saddle.atoms
            return [], []
        order = [top] * (not saddle) + rivals + [i for i in others if deviations[i] > WORTH]
        chosen = [band[1 + index] for index in dict.fromkeys([*order, *others[:1] * (not order)])]
        if not (chosen := list(filter(self.is_new, chosen))[: self._batch_size]):
            self.reason = "it stands still; are the reference's forces noisier than fmax?"
        return [own.copy() for own in chosen], [own.copy() for own in band]

    def outcome(self) -> Pathway:
        images = []
        for atoms in self._band:
            if isinstance(atoms.calc, Surrogate):
                atoms.info["predicted_energy"] = float(atoms.get_potential_energy())
            images.append(with_results(atoms, atoms.calc.results if atoms.calc else {}))
        energies = [own.calc.results["energy"] if own.calc else np.nan for own in images]
        converged = self._saddle is not None
        barrier = float(np.max(energies) - energies[0])
        if self._saddle is not None:
            barrier = self._saddle - next(filter(None, self.results())).energy
        return Pathway(images, barrier, converged, len(self.results()), self.reason)

    def _relax(self, band: list[Atoms], ends: list[Example], surrogate: Surrogate) -> None:
        for atoms in band:
            atoms.calc = surrogate
        start = np.array([atoms.positions for atoms in band])
        neb = NEB(band, k=1.0, climb=True, method="improvedtangent", allow_shared_calculator=True)
        band[0].calc, band[-1].calc = (own.atoms.calc for own in ends)
        for _ in FIRE(neb, logfile=None, maxstep=0.1).irun(fmax=0.3 * self.fmax, steps=STEPS):
            if largest(np.array([atoms.positions for atoms in band]) - start) > LONGEST_MOVE:
                break
