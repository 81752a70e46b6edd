"""`Memory`: recalled structures that stand in for a training set which the user did not give.

The run's first model has labelled these structures (see ``search.py``), so their energies have the
zero of the reference that it was trained on. The run's oracle may have another zero for each
element, or be another level of theory altogether. `Memory` finds that out from the oracle's labels,
and then shifts the recalled energies, uses only the forces, or leaves the structures out.
"""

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
from ase_uq.learning.recall.loss import bar_notes, loss_notes
from ase_uq.learning.recall.search import CERTAIN, HELD_OUT, UNCERTAIN, USE
from ase_uq.learning.recall.settings import RecallSettings
from ase_uq.reference.jobs import Job
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.model import CalibratedModel
from ase_uq.uncertainty.signals.composition import Compositions


class _Comparison(NamedTuple):
    """One of the oracle's labels, compared with the first model's prediction."""

    job: Job
    gap: float
    """The label's energy minus the model's, in eV per atom."""
    bar: float
    """The model's energy bar, in eV per atom."""
    energy_differs: bool
    """Whether the gap is far outside that bar."""
    forces_differ: bool
    """Whether most atoms' forces are far outside their bars."""


class Memory:
    """The recalled ``frames``, which the ``first`` model has labelled. They never calibrate.

    The methods take the run's usable ``labels``, which show how the oracle differs from the
    reference of the first model. Some also take ``learned``, which are those of the labels that are
    trained on.
    """

    def __init__(
        self, first: CalibratedModel, frames: Sequence[Atoms], settings: RecallSettings
    ) -> None:
        self._first = first
        self._certain = [atoms for atoms in frames if atoms.info.get(USE, CERTAIN) == CERTAIN]
        self._uncertain = [atoms for atoms in frames if atoms.info.get(USE) == UNCERTAIN]
        self._held_out = [atoms for atoms in frames if atoms.info.get(USE) == HELD_OUT]
        self._settings = settings
        self._compared: dict[int, _Comparison] = {}

    def training(self, labels: Sequence[Job], learned: Sequence[Job]) -> list[Atoms]:
        """Return the frames to train on."""
        return self._for_the_oracle(self._certain + self._uncertain, labels, learned)

    def known(self, labels: Sequence[Job], learned: Sequence[Job]) -> list[Atoms]:
        """Return those of the `training` frames near which the error bars may be narrow."""
        if self.zero_is_undetermined(labels, learned):
            return []
        return self._for_the_oracle(self._certain, labels, learned)

    def _for_the_oracle(
        self, frames: Sequence[Atoms], labels: Sequence[Job], learned: Sequence[Job]
    ) -> list[Atoms]:
        """Return the frames that have no real label, on the zero that the ``learned`` ones set."""
        if not frames or self.is_of_another_reference(labels):
            return []
        labelled_keys = structure_keys(job.atoms for job in labels)
        is_labelled = np.isin(structure_keys(frames), labelled_keys)
        frames = [frames[row] for row in np.flatnonzero(~is_labelled).tolist()]
        if self.zero_is_undetermined(labels, learned):
            return [_without_energy(atoms) for atoms in frames]
        if not self.has_another_zero(labels):
            return frames
        known = self._well_known(learned)
        numbers = [comparison.job.atoms.numbers for comparison in known]
        gaps = np.array([comparison.gap * len(comparison.job.atoms) for comparison in known])
        shift = energies_by_element(numbers, gaps)
        compositions = Compositions.spanning(element_counts(numbers), ())
        return [_shifted(atoms, shift, compositions) for atoms in frames]

    def zero_is_undetermined(self, labels: Sequence[Job], learned: Sequence[Job]) -> bool:
        """Tell whether the oracle seems to have another energy zero, and no label shows which."""
        if self.has_another_zero(labels):
            return not self._well_known(learned)
        gaps = [abs(comparison.gap) for comparison in self._comparisons(labels)]
        return (
            not self._well_known(labels)
            and max(gaps, default=0.0) > self._settings.suspect_energy_gap
        )

    def has_another_zero(self, labels: Sequence[Job]) -> bool:
        """Tell whether the oracle's energies are off where the first model is surest."""
        return any(comparison.energy_differs for comparison in self._best_known(labels))

    def is_of_another_reference(self, labels: Sequence[Job]) -> bool:
        """Tell whether the oracle contradicts the forces on most of the recalled frames it got."""
        keys = structure_keys(self._certain)
        tested = [job for job in labels if structure_keys([job.atoms])[0] in keys]
        return 2 * sum(self._comparison(job).forces_differ for job in tested) > len(tested)

    def to_label(self, labels: Sequence[Job]) -> list[Atoms]:
        """Return the frames that the oracle should label to show its energy zero, if any.

        One frame shows whether the zero is the first model's. If it is not, enough are needed to
        fix the zero of each element. The frames with the narrowest energy bars are taken.
        """
        rows = [row for row in np.argsort(self._energy_bars) if np.isfinite(self._energy_bars[row])]
        if not rows or self.is_of_another_reference(labels):
            return []
        # Frames with only the run's elements come first, since the oracle surely takes those.
        in_run = {number for job in labels for number in job.atoms.numbers.tolist()}
        rows.sort(key=lambda row: not in_run.issuperset(self._certain[row].numbers.tolist()))
        frames = [without_labels(self._certain[row]) for row in rows]
        if self.has_another_zero(labels):
            numbers = [atoms.numbers for atoms in frames]
            return [frames[row] for row in spanning(numbers, range(len(frames)))]
        return [] if self._well_known(labels) else frames[:1]

    def notes(
        self, latest: CalibratedModel, labels: Sequence[Job], learned: Sequence[Job]
    ) -> list[str]:
        """Say what ``latest`` could not keep of the first model, in clauses after "note that"."""
        if self.is_of_another_reference(labels):
            return [
                "the oracle's forces contradict those of the first model, so the model now knows "
                "only what this run has labelled"
            ]
        notes = []
        if self._certain and self.zero_is_undetermined(labels, learned):
            notes.append(
                "no label ties the first model's energies to the oracle's zero, so its old kind of "
                "data keep only their forces, and have wide bars"
            )
        missed = ", ".join(chemical_symbols[number] for number in self._missed_elements)
        if missed:
            notes.append(
                f"part of the first model's data on {missed} could not be recalled, so the model "
                "may have lost accuracy there. To keep it, pass those data as training= "
                "(--training)"
            )
        if latest.potential.fingerprint != self._first.potential.fingerprint:
            held_out = self._for_the_oracle(self._held_out, labels, learned)
            notes += loss_notes(self._first.calibration, latest.potential, held_out, self._settings)
            if held_out and latest.stored is not None:
                notes += bar_notes(self._first, latest, held_out, self._settings)
        return notes

    @cached_property
    def _missed_elements(self) -> list[int]:
        """The elements that have many training atoms which are unlike every recalled atom."""
        from scipy.spatial.distance import cdist

        space = self._first.calibration.training.space
        frames = self._certain + self._uncertain
        if not frames:
            return sorted(space.elements)
        signals = self._first.predict(frames).bars.signals
        novelty_limits = self._first.quantiles().atom_distance
        missed = []
        for number in sorted(space.elements):
            stored = space.arrays["atom_points"][space.arrays["atom_numbers"] == number]
            gaps = cdist(stored, signals.atom_points[signals.numbers == number])
            is_far = (
                gaps.min(axis=1, initial=np.inf)
                > self._settings.missed_atom_novelty * novelty_limits[number]
            )
            if is_far.mean() > self._settings.max_missed_share:
                missed.append(number)
        return missed

    @cached_property
    def _energy_bars(self) -> np.ndarray:
        """The first model's energy bar for each frame, in eV per atom."""
        results = self._first.stream(self._certain)
        return np.array([result.uncertainty / len(result.atoms) for result in results])

    def _best_known(self, labels: Sequence[Job]) -> list[_Comparison]:
        """Return the few labels that the first model is surest of, and that span the compositions.

        Labels whose energy bar is infinite are left out.
        """
        comparisons = self._comparisons(labels)
        bounded = [comparison for comparison in comparisons if np.isfinite(comparison.bar)]
        if not bounded:
            return []
        bounded.sort(key=lambda comparison: comparison.bar)
        numbers = [comparison.job.atoms.numbers for comparison in bounded]
        return [bounded[row] for row in spanning(numbers, range(len(bounded)))]

    def _well_known(self, labels: Sequence[Job]) -> list[_Comparison]:
        """Return the `_best_known` labels whose bars are nearly as narrow as a recalled frame's."""
        settings = self._settings
        bars = self._energy_bars[np.isfinite(self._energy_bars)]
        limit = 0.0
        if len(bars):
            limit = settings.well_known_bar_ratio * np.median(bars) + settings.energy_noise
        return [comparison for comparison in self._best_known(labels) if comparison.bar <= limit]

    def _comparisons(self, labels: Sequence[Job]) -> list[_Comparison]:
        """Compare the labels that hold only elements of the first model."""
        elements = self._first.calibration.training.space.elements
        jobs = [job for job in labels if elements.issuperset(job.atoms.numbers.tolist())]
        return [self._comparison(job) for job in jobs]

    def _comparison(self, job: Job) -> _Comparison:
        """Return the comparison of one label, which is computed only once."""
        if job.number not in self._compared:
            self._compared[job.number] = self._compare(job)
        return self._compared[job.number]

    def _compare(self, job: Job) -> _Comparison:
        settings = self._settings
        label = as_example(job.atoms)
        (result,) = self._first.stream([without_labels(job.atoms)])
        forces_differ = False
        if label.forces is not None and result.force_uncertainty is not None:
            errors = np.linalg.norm(label.forces - result.forces, axis=1)
            allowed = settings.agreement_bars * result.force_uncertainty + settings.force_noise
            forces_differ = bool(np.mean(errors > allowed) > 0.5)
        gap = (label.energy - result.energy) / len(job.atoms)
        bar = result.uncertainty / len(job.atoms)
        energy_differs = abs(gap) > settings.agreement_bars * bar + settings.energy_noise
        return _Comparison(job, gap, bar, energy_differs, forces_differ)


def _shifted(atoms: Atoms, shift: np.ndarray, compositions: Compositions) -> Atoms:
    """Return a copy whose energy is moved by ``shift``, in eV per atom of each atomic number.

    The shift is known only for combinations of the ``compositions`` that it was fitted to. For any
    other frame, only the forces count.
    """
    results = attached_results(atoms)
    frame = with_results(
        atoms, results | {"energy": results["energy"] + shift[atoms.numbers].sum()}
    )
    is_outside = compositions.undetermined(element_counts([atoms.numbers])).any()
    return _without_energy(frame) if is_outside else frame


def _without_energy(atoms: Atoms) -> Atoms:
    """Return a copy whose energy has no weight in training."""
    frame = with_results(atoms, attached_results(atoms))
    frame.info["config_energy_weight"] = 0.0
    return frame
