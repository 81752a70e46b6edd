"""Testing a function's result on labels that it has not used, and the error bar that follows.

This is one round of `ActiveLearner.learn_property`. A run of the user's function evaluates two
sorts of structure: the paths of its optimisers, and points, such as those of a scan.

A round labels the ends of the paths, and the least known of the points. That shows how far the
result moves, and how wrong the model was there. The points that still have no label are then given
random errors of that size, to see what those would do to the result.

A label is the reference's result for one structure. Structures are of one "kind" if they differ
only in their geometry. A cluster is a group of points that lie together, such as one scan.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from ase_uq.data.labels import Example
from ase_uq.learning.searching.corrected_model import SAME_STRUCTURE, GPCorrectedModel
from ase_uq.learning.searching.coverage import (
    DirectionCoverageSettings,
    PointCluster,
    clusters_of,
)
from ase_uq.learning.searching.descent import move_between
from ase_uq.learning.searching.recording import OptimiserPath, RecordingCalculator, ResultSource
from ase_uq.learning.searching.search import max_displacement, max_norm
from ase_uq.learning.storage.choices import StoredChoices
from ase_uq.structures.identity import kind_of


@dataclass(frozen=True)
class PropertyTrialSettings(StoredChoices):
    """How many labels a test takes, and how cautiously it is read."""

    labelled_share: float = 0.2
    """The share of the points of a scan or of finite differences that one round labels."""
    fewest_points: int = 2
    """A round labels at least this many of them, since one label could be right by chance."""
    at_rest_factor: float = 2.0
    """The result may still move this many times as far as it just did, if the reference's forces
    at the optimisers' ends were as small as the optimisers ask."""
    moving_factor: float = 10.0
    """The same where they were not. The model may be that much too stiff along a soft mode."""
    largest_force_error: float = 0.05
    """eV/Å. An optimiser's end whose forces were off by more confirms nothing."""
    largest_move: float = 0.1
    """Å. Nor does one that has then moved further than this from its label."""
    path_label_distance: float = 0.5
    """Å. Every step of an optimiser must lie this near a label, or the model may have led it into
    the wrong minimum."""


class FunctionRun(NamedTuple):
    """One run of the user's function on the corrected model."""

    value: np.ndarray
    """What the function returned."""
    recorder: RecordingCalculator
    """The calculator that it was given, which knows the structures that it evaluated."""
    model: GPCorrectedModel
    """The model behind that calculator."""
    trial_settings: PropertyTrialSettings
    coverage_settings: DirectionCoverageSettings

    @property
    def unlabelled_paths(self) -> list[OptimiserPath]:
        """The paths whose ends have no label."""
        return [path for path in self.recorder.paths if not self.model.label_of(path.end)]

    @property
    def unlabelled_points(self) -> list[Atoms]:
        """The points that have no label."""
        return [atoms for atoms in self.recorder.points if not self.model.label_of(atoms)]

    def unlabelled_by_cluster(self) -> Iterator[tuple[PointCluster, list[Atoms]]]:
        """Yield each cluster that has points without a label, together with those points."""
        for cluster in clusters_of(self.recorder.points, self.coverage_settings):
            frames = [atoms for atoms in cluster.frames if not self.model.label_of(atoms)]
            if frames:
                yield cluster, frames

    def labelled_like(self, atoms: Atoms) -> list[Atoms]:
        """Return the labelled structures that differ from this one only in their geometry."""
        return [label.atoms for label in self.model.labels_like(atoms)]

    def unchecked_steps(self, planned: Sequence[Atoms] = ()) -> list[Atoms]:
        """Return the optimiser steps that are far from labels, the ``planned`` and each other."""
        limit = self.trial_settings.path_label_distance
        unchecked: list[Atoms] = []
        for path in self.recorder.paths:
            for step in path.steps:
                known = _of_same_kind([*planned, *unchecked], step)
                known += reversed(self.labelled_like(step))
                if all(move_between(other, step) > limit for other in known):
                    unchecked.append(step)
        return unchecked


class ErrorSizes(NamedTuple):
    """The sizes of a model's errors, in eV, eV/Å and eV/Å³. The names are ASE's for the results."""

    energy: float = 0.0
    forces: float = 0.0
    stress: float = 0.0


def structures_to_test(run: FunctionRun) -> tuple[list[OptimiserPath], list[Atoms]]:
    """Return the paths whose ends the next round labels, and the points that it labels."""
    settings = run.trial_settings
    paths: list[OptimiserPath] = []
    for path in run.unlabelled_paths:
        if not any(_are_the_same(path.end, other.end) for other in paths):
            paths.append(path)
    ends = [path.end for path in paths]
    points: list[Atoms] = []
    for cluster, frames in run.unlabelled_by_cluster():
        known = run.labelled_like(frames[0]) + _of_same_kind(ends, frames[0])
        count = max(settings.fewest_points, round(settings.labelled_share * len(cluster.frames)))
        for atoms in cluster.least_known(frames, known, count):
            if not any(_are_the_same(atoms, other) for other in (*ends, *points)):
                points.append(atoms)
    return paths, points


@dataclass(frozen=True)
class Trial:
    """The labels of one round, compared with the run of the function that came before them."""

    before: FunctionRun
    ends: Sequence[tuple[OptimiserPath, Example]]
    """Each path that was tested, with the label of its end."""
    points: Sequence[Example]
    """The labels of the points that were tested."""

    @property
    def ends_were_at_rest(self) -> bool:
        """Whether the reference's forces would have let every optimiser stop where it did."""
        return all(self._force_error(path, label) <= path.fmax for path, label in self.ends)

    def bar(self, after: FunctionRun) -> np.ndarray:
        """Return how far the result may still move when all its structures get their labels.

        ``after`` is the run that has used this round's labels. The bar leaves out the errors that
        differ from point to point; see `with_random_errors`.
        """
        settings = self.before.trial_settings
        change = abs(after.value - self.before.value)
        if not self._applies_to(after):
            return np.full(change.shape, np.inf)
        factor = settings.at_rest_factor if self.ends_were_at_rest else settings.moving_factor
        if self.points:  # each unlabelled point may move it as much, and in the same direction
            factor = max(factor, len(after.unlabelled_points) / len(self.points))
        return factor * change

    def largest_errors(self) -> dict[Any, ErrorSizes]:
        """Return the model's largest errors on the new labels, for each `kind_of` structure."""
        largest: dict[Any, ErrorSizes] = defaultdict(ErrorSizes)
        end_labels = [label for _, label in self.ends]
        for label in (*self.points, *end_labels):
            kind = kind_of(label.atoms)
            sizes = [np.abs(error).max() for error in self._errors_on(label)]
            largest[kind] = ErrorSizes(*np.maximum(largest[kind], sizes))
        return dict(largest)

    def _applies_to(self, after: FunctionRun) -> bool:
        """Tell whether this round's labels are a fair test of all that a later run has left."""
        settings = self.before.trial_settings
        tested_kinds = self.largest_errors().keys()
        if any(kind_of(atoms) not in tested_kinds for atoms in after.unlabelled_points):
            return False
        for cluster, frames in after.unlabelled_by_cluster():
            if not cluster.is_spanned(frames, after.labelled_like(frames[0])):
                return False
        for path, label in self.ends:
            if self._force_error(path, label) > max(settings.largest_force_error, path.fmax):
                return False
        return all(
            kind_of(path.end) in tested_kinds
            and _distance_to_labels(path.end, after.model) < settings.largest_move
            for path in after.unlabelled_paths
        )

    def _errors_on(self, label: Example) -> tuple[Any, Any, Any]:
        """Return the errors of the energy, forces and stress that the model had before a label."""
        predicted = self.before.model(label.atoms)
        has_both = label.stress is not None and "stress" in predicted
        stress = predicted["stress"] - label.stress if has_both else np.zeros(6)
        return predicted["energy"] - label.energy, predicted["forces"] - label.forces, stress

    def _force_error(self, path: OptimiserPath, label: Example) -> float:
        """Return the largest force error at a path's end in eV/Å.

        If the cell moves, the error of the stress counts too, as it does in ASE's cell filters.
        """
        _, forces, stress = self._errors_on(label)
        if not path.moves_the_cell:
            return max_norm(forces)
        on_the_cell = abs(stress).max() * label.atoms.cell.volume / len(label.atoms)
        return max(max_norm(forces), on_the_cell)


def with_random_errors(
    model: GPCorrectedModel, errors: dict[Any, ErrorSizes], rng: np.random.Generator
) -> ResultSource:
    """Return a source for a `RecordingCalculator` that adds random errors to the model's results.

    A point without a label gets the ``errors`` of its kind, and every point the reference's noise.
    An optimiser needs a smooth surface, so all its steps share one error of the energy.
    """
    path_draws: dict[Any, float] = defaultdict(rng.normal)

    def noisy_results(atoms: Atoms, path: OptimiserPath | None) -> dict[str, Any]:
        results = dict(model(atoms, path))
        kind = kind_of(atoms)
        flaws = model.flaws(kind)
        sizes = ErrorSizes(flaws.energy_noise, flaws.force_noise)
        if path:
            results["energy"] += sizes.energy * path_draws[kind]
        else:
            if not model.label_of(atoms):
                sizes = ErrorSizes(*np.maximum(sizes, errors.get(kind, ErrorSizes())))
            for name, size in sizes._asdict().items():
                if name in results:
                    results[name] = results[name] + rng.normal(0, size, np.shape(results[name]))
        return results | {"free_energy": results["energy"]}

    return noisy_results


def _of_same_kind(frames: Sequence[Atoms], atoms: Atoms) -> list[Atoms]:
    return [frame for frame in frames if kind_of(frame) == kind_of(atoms)]


def _are_the_same(one: Atoms, other: Atoms) -> bool:
    # SAME_STRUCTURE is the distance in Å by which a text file may round positions.
    return kind_of(one) == kind_of(other) and max_displacement(one, other) < SAME_STRUCTURE


def _distance_to_labels(atoms: Atoms, model: GPCorrectedModel) -> float:
    distances = [max_displacement(label.atoms, atoms) for label in model.labels_like(atoms)]
    return min(distances, default=np.inf)
