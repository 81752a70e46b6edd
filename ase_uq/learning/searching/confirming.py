"""Testing a function's result on labels that it has not used, and the bar that follows.

A round labels the ends of the function's optimisers, and the least known of its other points. That
shows how far the result moves, and how wrong the model was there. The points that still have no
label are then given errors of that size, to see what those would do to the result.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from ase_uq.data.labels import Example
from ase_uq.learning.searching.corrected_model import EXACT, GPCorrectedModel
from ase_uq.learning.searching.coverage import Cloud, clouds_of
from ase_uq.learning.searching.descent import move_between
from ase_uq.learning.searching.recording import Path, RecordingCalculator
from ase_uq.learning.searching.search import gap, largest
from ase_uq.structures.identity import kind_of


@dataclass(frozen=True)
class TrialSettings:
    """How many labels a test takes, and how cautiously it is read."""

    share: float = 0.2
    """Of the points of a scan or of finite differences, this share is labelled in a round."""
    fewest_points: int = 2
    """One label could be right by chance."""
    at_rest_factor: float = 2.0
    """The result may still move this many times as far as it just did, if the reference's forces
    at the optimisers' ends were as small as the optimisers ask."""
    moving_factor: float = 10.0
    """The same where they were not. The model may be that much too stiff along a soft mode."""
    largest_force: float = 0.05
    """eV/Å. An optimiser's end whose forces were off by more confirms nothing."""
    largest_move: float = 0.1
    """Å. Nor does one that has then moved further than this from its label."""
    way_spacing: float = 0.5
    """Å. All of an optimiser's way lies this near a label, or the model may have led it astray."""
    draws: int = 6
    """Runs of the function with random errors."""
    spreads: float = 2.0
    """The bar takes in this many standard deviations of those runs."""


SETTINGS = TrialSettings()


class Answer(NamedTuple):
    """One run of the function."""

    value: np.ndarray
    witness: RecordingCalculator
    model: GPCorrectedModel

    @property
    def open_paths(self) -> list[Path]:
        """The optimisers whose ends have no label."""
        return [path for path in self.witness.paths if not self.model.label_of(path.end)]

    @property
    def open_points(self) -> list[Atoms]:
        """The other structures that have none."""
        return [atoms for atoms in self.witness.points if not self.model.label_of(atoms)]

    def open_clouds(self) -> Iterator[tuple[Cloud, list[Atoms]]]:
        """Yield each cloud of points that are not all labelled, with those that are not."""
        for cloud in clouds_of(self.witness.points):
            frames = [atoms for atoms in cloud.frames if not self.model.label_of(atoms)]
            if frames:
                yield cloud, frames

    def labelled_like(self, atoms: Atoms) -> list[Atoms]:
        """Return the labelled structures that differ from this one only in their geometry."""
        return [label.atoms for label in self.model.labels_like(atoms)]

    def unchecked_steps(self, planned: Sequence[Atoms] = ()) -> list[Atoms]:
        """Return steps of the optimisers that are far from all labels, and from the ``planned``."""
        found: list[Atoms] = []
        for atoms in (step for path in self.witness.paths for step in path.steps):
            known = [other for other in (*planned, *found) if kind_of(other) == kind_of(atoms)]
            known += reversed(self.labelled_like(atoms))
            if all(move_between(other, atoms) > SETTINGS.way_spacing for other in known):
                found.append(atoms)
        return found


class Errors(NamedTuple):
    """Sizes of errors, in eV, eV/Å and eV/Å³."""

    energy: float = 0.0
    forces: float = 0.0
    stress: float = 0.0


def structures_to_test(answer: Answer) -> tuple[list[Path], list[Atoms]]:
    """Return the optimisers whose ends are to be labelled, and the other points that are."""
    paths: list[Path] = []
    for path in answer.open_paths:
        if not any(_are_the_same(path.end, other.end) for other in paths):
            paths.append(path)
    ends = [path.end for path in paths]
    points: list[Atoms] = []
    for cloud, frames in answer.open_clouds():
        known = answer.labelled_like(frames[0])
        known += [atoms for atoms in ends if kind_of(atoms) == kind_of(frames[0])]
        count = max(SETTINGS.fewest_points, round(SETTINGS.share * len(cloud.frames)))
        for atoms in cloud.least_known(frames, known, count):
            if not any(_are_the_same(atoms, other) for other in (*ends, *points)):
                points.append(atoms)
    return paths, points


@dataclass(frozen=True)
class Trial:
    """The labels of one round, held against the answer that came before them."""

    before: Answer
    ends: Sequence[tuple[Path, Example]]
    points: Sequence[Example]

    @property
    def ends_were_at_rest(self) -> bool:
        """Whether the reference's forces would have let every optimiser stop where it did."""
        return all(self._force_error(path, label) <= path.fmax for path, label in self.ends)

    def bar(self, after: Answer) -> np.ndarray:
        """Return how far the result may still move as its structures get their labels.

        That leaves out the errors that differ from point to point; see `with_errors`.
        """
        moved = abs(after.value - self.before.value)
        if not self._speaks_for(after):
            return np.full(moved.shape, np.inf)
        factor = SETTINGS.at_rest_factor if self.ends_were_at_rest else SETTINGS.moving_factor
        if self.points:  # the others may move it as much, each in the same direction
            factor = max(factor, len(after.open_points) / len(self.points))
        return factor * moved

    def errors(self) -> dict[Any, Errors]:
        """Return the model's largest errors on the new labels, by their `kind_of`."""
        found: dict[Any, Errors] = defaultdict(Errors)
        for label in (*self.points, *(label for _, label in self.ends)):
            kind = kind_of(label.atoms)
            sizes = [np.abs(error).max() for error in self._errors_on(label)]
            found[kind] = Errors(*np.maximum(found[kind], sizes))
        return dict(found)

    def _speaks_for(self, after: Answer) -> bool:
        tested = self.errors()
        if any(kind_of(atoms) not in tested for atoms in after.open_points):
            return False
        for cloud, frames in after.open_clouds():
            if not cloud.is_spanned(frames, after.labelled_like(frames[0])):
                return False
        limit = SETTINGS.largest_force
        if any(self._force_error(path, label) > max(limit, path.fmax) for path, label in self.ends):
            return False
        return all(
            kind_of(path.end) in tested
            and _gap_to_labels(path.end, after.model) < SETTINGS.largest_move
            for path in after.open_paths
        )

    def _errors_on(self, label: Example) -> tuple[Any, Any, Any]:
        predicted = self.before.model(label.atoms)
        has_both = label.stress is not None and "stress" in predicted
        stress = predicted["stress"] - label.stress if has_both else np.zeros(6)
        return predicted["energy"] - label.energy, predicted["forces"] - label.forces, stress

    def _force_error(self, path: Path, label: Example) -> float:
        """Return it in eV/Å. The stress counts as in ASE's cell filters, if the cell moves."""
        _, forces, stress = self._errors_on(label)
        if not path.moves_the_cell:
            return largest(forces)
        return max(largest(forces), abs(stress).max() * label.atoms.cell.volume / len(label.atoms))


def with_errors(
    model: GPCorrectedModel, errors: dict[Any, Errors], rng: np.random.Generator
) -> Any:
    """Return what answers a `RecordingCalculator` as the model does, but with random errors.

    A point without a label gets the ``errors`` of its kind, and every point the reference's noise.
    An optimiser needs a smooth surface, so all its steps share one error of the energy.
    """
    shared: dict[Any, float] = defaultdict(rng.normal)

    def answer(atoms: Atoms, path: Path | None) -> dict[str, Any]:
        results = dict(model(atoms, path))
        kind = kind_of(atoms)
        flaws = model.flaws(kind)
        sizes = Errors(flaws.energy_noise, flaws.force_noise)
        if path:
            results["energy"] += sizes.energy * shared[kind]
        else:
            if not model.label_of(atoms):
                sizes = Errors(*np.maximum(sizes, errors.get(kind, Errors())))
            for name, size in sizes._asdict().items():
                if name in results:
                    results[name] = results[name] + rng.normal(0, size, np.shape(results[name]))
        return results | {"free_energy": results["energy"]}

    return answer


def _are_the_same(one: Atoms, other: Atoms) -> bool:
    return kind_of(one) == kind_of(other) and gap(one, other) < EXACT


def _gap_to_labels(atoms: Atoms, model: GPCorrectedModel) -> float:
    return min((gap(label.atoms, atoms) for label in model.labels_like(atoms)), default=np.inf)
