"""`Memory`: recalled structures that stand in for a training set, on the oracle's energy zero."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from ase_uq.data.composition import element_counts, energies_by_element, spanning
from ase_uq.data.keys import without_labels
from ase_uq.data.labels import as_example, attached_results, with_results
from ase_uq.learning.recall.settings import RECALL
from ase_uq.reference.jobs import Job
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.model import CalibratedModel
from ase_uq.uncertainty.signals.composition import Compositions


class _Comparison(NamedTuple):
    """A label beside the first model's prediction."""

    job: Job
    gap: float
    """eV for each atom, as the label less the model."""
    bar: float
    """eV for each atom."""
    forces_differ: bool
    """Whether most atoms' forces are far outside their bars."""

    @property
    def energy_differs(self) -> bool:
        return abs(self.gap) > RECALL.agreement * self.bar + RECALL.least_energy


class Memory:
    """The ``frames`` that the ``first`` model has labelled. They train, and never calibrate.

    Each method takes the run's usable ``labels``, which show how the oracle differs from the
    reference of the first model.
    """

    def __init__(self, first: CalibratedModel, frames: Sequence[Atoms]) -> None:
        self._first = first
        self.frames = frames
        self._compared: dict[int, _Comparison] = {}

    def training(self, labels: Sequence[Job], learned: Sequence[Job]) -> list[Atoms]:
        """Return the frames to train on. Only the ``learned`` labels may set their energy zero."""
        if not self.frames or self.is_of_another_reference(labels):
            return []
        is_labelled = np.isin(structure_keys(self.frames), structure_keys(j.atoms for j in labels))
        frames = [atoms for atoms, done in zip(self.frames, is_labelled, strict=True) if not done]
        if self.zero_is_open(labels, learned):
            return [_without_energy(atoms) for atoms in frames]
        if not self.has_another_zero(labels):
            return frames
        known = self._well_known(learned)
        numbers = [comparison.job.atoms.numbers for comparison in known]
        gaps = np.array([comparison.gap * len(comparison.job.atoms) for comparison in known])
        shift = energies_by_element(numbers, gaps)
        spanned = Compositions.spanning(element_counts(numbers), ())
        return [_shifted(atoms, shift, spanned) for atoms in frames]

    def zero_is_open(self, labels: Sequence[Job], learned: Sequence[Job]) -> bool:
        """Tell whether the oracle seems to have another energy zero, which no label fixes."""
        if self.has_another_zero(labels):
            return not self._well_known(learned)
        gaps = [abs(comparison.gap) for comparison in self._comparisons(labels)]
        return not self._well_known(labels) and max(gaps, default=0.0) > RECALL.suspect_energy

    def has_another_zero(self, labels: Sequence[Job]) -> bool:
        """Tell whether the oracle's energies are off where the first model is surest."""
        return any(comparison.energy_differs for comparison in self._best_known(labels))

    def is_of_another_reference(self, labels: Sequence[Job]) -> bool:
        """Tell whether the oracle contradicts the forces on most of the recalled frames it got."""
        keys = structure_keys(self.frames)
        tested = [job for job in labels if structure_keys([job.atoms])[0] in keys]
        return 2 * sum(self._comparison(job).forces_differ for job in tested) > len(tested)

    def to_label(self, labels: Sequence[Job]) -> list[Atoms]:
        """Return the frames whose labels would tell the oracle's energy zero, if that is open.

        One shows whether the zero is the first model's. If not, each element needs one.
        """
        rows = [row for row in np.argsort(self._bars) if np.isfinite(self._bars[row])]
        if not rows or self.is_of_another_reference(labels):
            return []
        # The oracle is sure to take the elements of the run.
        in_run = {number for job in labels for number in job.atoms.numbers.tolist()}
        rows.sort(key=lambda row: not in_run.issuperset(self.frames[row].numbers.tolist()))
        frames = [without_labels(self.frames[row]) for row in rows]
        if self.has_another_zero(labels):
            return [frames[row] for row in spanning([a.numbers for a in frames], range(len(rows)))]
        return [] if self._well_known(labels) else frames[:1]

    def notes(self, labels: Sequence[Job], learned: Sequence[Job]) -> list[str]:
        """Say what the model could not keep of the first one, in clauses after "note that"."""
        if self.is_of_another_reference(labels):
            return [
                "the oracle's forces contradict those of the first model, so the model now knows "
                "only what this run has labelled"
            ]
        if self.frames and self.zero_is_open(labels, learned):
            return [
                "no label ties the first model's energies to the oracle's zero, so its old kind of "
                "data keep only their forces, and have wide bars"
            ]
        missed = ", ".join(chemical_symbols[number] for number in self._missed_elements)
        if not missed:
            return []
        return [
            f"part of the first model's data on {missed} could not be recalled, so the model may "
            "have lost accuracy there. To keep it, pass those data as training= (--training)"
        ]

    @cached_property
    def _missed_elements(self) -> list[int]:
        """Those with many training atoms that are like no recalled atom."""
        from scipy.spatial.distance import cdist

        space = self._first.calibration.training.space
        if not self.frames:
            return sorted(space.elements)
        signals = self._first.predict(self.frames).bars.signals
        edges = self._first.quantiles().atom_distance
        missed = []
        for number in sorted(space.elements):
            stored = space.arrays["atom_points"][space.arrays["atom_numbers"] == number]
            gaps = cdist(stored, signals.atom_points[signals.numbers == number])
            is_far = gaps.min(axis=1, initial=np.inf) > RECALL.far * edges[number]
            if is_far.mean() > RECALL.missed:
                missed.append(number)
        return missed

    @cached_property
    def _bars(self) -> np.ndarray:
        """The first model's energy bar for each frame, in eV for each atom."""
        results = self._first.stream(self.frames)
        return np.array([result.uncertainty / len(result.atoms) for result in results])

    def _best_known(self, labels: Sequence[Job]) -> list[_Comparison]:
        """Return the labels with the narrowest bars that span the compositions of all with any."""
        bounded = [found for found in self._comparisons(labels) if np.isfinite(found.bar)]
        bounded.sort(key=lambda comparison: comparison.bar)
        numbers = [comparison.job.atoms.numbers for comparison in bounded]
        return [bounded[row] for row in spanning(numbers, range(len(bounded)))] if bounded else []

    def _well_known(self, labels: Sequence[Job]) -> list[_Comparison]:
        """Return those of the `_best_known` labels that the first model knows about as its data."""
        bars = self._bars[np.isfinite(self._bars)]
        limit = RECALL.well_known * np.median(bars) + RECALL.least_energy if len(bars) else 0.0
        return [comparison for comparison in self._best_known(labels) if comparison.bar <= limit]

    def _comparisons(self, labels: Sequence[Job]) -> list[_Comparison]:
        """Compare the labels that hold only elements of the first model."""
        elements = self._first.calibration.training.space.elements
        jobs = [job for job in labels if elements.issuperset(job.atoms.numbers.tolist())]
        return [self._comparison(job) for job in jobs]

    def _comparison(self, job: Job) -> _Comparison:
        if job.number not in self._compared:
            label = as_example(job.atoms)
            (result,) = self._first.stream([without_labels(job.atoms)])
            forces_differ = False
            if label.forces is not None and result.force_uncertainty is not None:
                errors = np.linalg.norm(label.forces - result.forces, axis=1)
                allowed = RECALL.agreement * result.force_uncertainty + RECALL.least_force
                forces_differ = bool(np.mean(errors > allowed) > 0.5)
            size = len(job.atoms)
            gap = (label.energy - result.energy) / size
            bar = result.uncertainty / size
            self._compared[job.number] = _Comparison(job, gap, bar, forces_differ)
        return self._compared[job.number]


def _shifted(atoms: Atoms, shift: np.ndarray, spanned: Compositions) -> Atoms:
    """Move a frame's energy by ``shift`` (119,). Outside the span, only its forces count."""
    results = attached_results(atoms)
    frame = with_results(
        atoms, results | {"energy": results["energy"] + shift[atoms.numbers].sum()}
    )
    is_outside = spanned.undetermined(element_counts([atoms.numbers])).any()
    return _without_energy(frame) if is_outside else frame


def _without_energy(atoms: Atoms) -> Atoms:
    frame = with_results(atoms, attached_results(atoms))
    frame.info["config_energy_weight"] = 0.0
    return frame
