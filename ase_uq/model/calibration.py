"""Calibrating a potential: choosing its reference and its error scale, and scoring its errors."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from ase_uq.conformal.quantile import require_scores, scores_needed
from ase_uq.conformal.scores import CalibrationErrors, Quantiles
from ase_uq.data.labels import Example, as_examples, as_frames
from ase_uq.errors import AseUqWarning, InputError
from ase_uq.model.distances import Evidence
from ase_uq.model.groups import FAMILIAR, NOVEL, ByElements, Grouping, grouping_from_state
from ase_uq.model.scales.base import Scale
from ase_uq.model.scales.table import METHODS
from ase_uq.model.settings import Settings
from ase_uq.model.survey import Survey
from ase_uq.model.training_set import TrainingLatents, needs_features
from ase_uq.potentials.base import Potential, State, Supplied
from ase_uq.potentials.chunks import finite, in_chunks, naming_frames, shown
from ase_uq.potentials.offsets import fitted_offsets, labelled_sample
from ase_uq.storage.arrays import ELEMENTS, checked, prefixed, under
from ase_uq.structures.electronic_state import check_one_state
from ase_uq.structures.identity import structure_keys

OFFSET_SHARE = 0.25
REFERENCE_SHARE = 0.5
"""Of the calibration data, when there is no training set to measure distances from."""
LEARNING_SHARE, LEARNING_ATOMS = 1 / 3, 30_000
"""Of the calibration data fit a learned scale, up to about this many atoms."""
ENOUGH_TO_LEARN = 90
"""Structures from which the default scale is the learned one."""


@dataclass(frozen=True)
class Calibration:
    """A reference, and the scores of the calibration structures under these ``settings``."""

    reference: TrainingLatents
    method: str
    """The name in `METHODS` that ``settings.scale`` stands for."""
    scale: Scale
    scores: CalibrationErrors
    settings: Settings
    grouping: Grouping | None
    groups: np.ndarray
    """The group (S,) of each scored structure."""
    keys: np.ndarray
    """`structure_keys` of the structures that were scored or that fitted the scale, if known."""

    def quantiles(
        self, potential: Potential, settings: Settings, group: int | None = None
    ) -> Quantiles:
        """Return the quantiles of one group, or of all, under settings that may have changed.

        A group with too few scores gets those of all; its new elements then count as unseen.
        """
        known, kind = _known(potential, self.reference), METHODS[self.method].quantiles
        if group is not None and self.grouping is not None:
            own = kind(
                self.scores.select(self.groups == group), settings, _trusted(known, settings)
            )
            as_good = own.has_forces or not self.quantiles(potential, settings).has_forces
            if own.count >= scores_needed(settings.alpha) and as_good:
                return own
            if isinstance(self.grouping, ByElements) and group == NOVEL:
                known &= self.grouping.known
        return kind(self.scores, settings, _trusted(known, settings))

    def check(self, potential: Potential, settings: Settings) -> None:
        """Raise `InputError` if there are too few scores for an energy bar."""
        try:
            self.quantiles(potential, settings).check()
        except InputError as error:
            if (spent := len(self.keys) - len(self.scores)) <= 0:
                raise
            raise InputError(
                f"{error} ({spent} more fitted the error scale; calibrate again with this alpha)"
            ) from None

    def state(self) -> State:
        header, arrays = self.reference.state()
        header |= {"settings": vars(self.settings), "method": self.method}
        arrays |= prefixed("scores", self.scores.arrays()) | prefixed("scale", self.scale.arrays())
        arrays |= {"groups": self.groups, "own_keys": self.keys}
        if self.grouping is not None:
            header["grouping"], rule = self.grouping.state()
            arrays |= prefixed("grouping", rule)
        return header, arrays

    @classmethod
    def from_state(
        cls, header: dict[str, Any], arrays: dict[str, np.ndarray], supplied: Supplied
    ) -> Calibration:
        settings = Settings(**header["settings"])
        method, scores = header.get("method", settings.scale), under("scores", arrays)
        grouping = None
        if "grouping" in header:
            grouping = grouping_from_state(header["grouping"], under("grouping", arrays), supplied)
        return cls(
            TrainingLatents.from_state(header, arrays, settings),
            method,
            METHODS[method].scale.from_arrays(under("scale", arrays)),
            CalibrationErrors.from_arrays(scores),
            settings,
            grouping,
            checked(arrays, "groups", (len(scores["sizes"]),), "i"),
            checked({"own_keys": np.empty(0, np.int64)} | arrays, "own_keys", (None,), "i"),
        )


class Errors(NamedTuple):
    """Prediction minus label, for S structures with A atoms in all."""

    energies: np.ndarray
    """(S,) in eV."""
    forces: np.ndarray
    """(A, 3) in eV/Å; NaN where there is no label, or the atom is not judged."""


def calibrate(
    potential: Potential,
    settings: Settings,
    frames: Iterable[Atoms],
    training: Iterable[Atoms] | None,
    earlier: TrainingLatents | None,
    grouping: Grouping | None,
) -> Calibration:
    """Score labelled frames against ``training``, else ``earlier``, else a part of themselves."""
    examples = as_examples(frames, "calibration")
    require_scores(len(examples), settings.alpha)
    check_scale(potential, settings)
    structures = [example.atoms for example in examples]
    known = [] if training is None else as_frames(training, "training")
    if potential.geometry_only:
        check_one_state(potential.electronic_state, training=known, calibration=structures)
    keys = structure_keys(structures)
    _refuse_shared(keys, potential.training_keys)
    reference, left = _reference(potential, settings, examples, keys, known, earlier)

    # Unseen elements have errors of another kind, which would teach the scale nothing.
    elements = _known(potential, reference)
    usable = left & [elements.issuperset(atoms.numbers.tolist()) for atoms in structures]
    method = _method(potential, settings, len(np.unique(keys[usable])), grouping)
    kind, own_keys = METHODS[method].scale, keys[left]
    if kind.needs == "labels":
        share = learning_share([len(atoms) for atoms in structures])
        part = _part(keys, usable, share, settings, "to fit the error scale")
        evidence, errors = naming_frames(
            partial(observed, potential, reference, settings),
            list(compress(examples, part)),
            "calibration",
            np.flatnonzero(part),
        )
        scale = kind.fitted(evidence, abs(errors.energies), np.linalg.norm(errors.forces, axis=1))
        left &= ~part
    else:
        scale = kind()
    indices, examples = np.flatnonzero(left), list(compress(examples, left))
    scores, _, copies = score(
        potential, reference, scale, settings, examples, "calibration", indices
    )
    if copies:
        warnings.warn(
            f"{copies} of the {len(examples)} calibration structures look like moved or wrapped "
            "copies of training structures, so their errors are too small",
            AseUqWarning,
            stacklevel=3,
        )
    groups = groups_of([example.atoms for example in examples], grouping)
    calibration = Calibration(
        reference, method, scale, scores, settings, grouping, groups, own_keys
    )
    calibration.check(potential, settings)
    return calibration


def learning_share(sizes: Sequence[int] | np.ndarray) -> float:
    """Return the share of calibration structures, with these atom counts, that fits a scale."""
    return min(LEARNING_SHARE, max(LEARNING_ATOMS / float(np.mean(sizes)), 30) / len(sizes))


def check_scale(potential: Potential, settings: Settings) -> None:
    """Refuse a scale that this potential cannot supply."""
    needs = settings.scale in METHODS and METHODS[settings.scale].scale.needs
    if needs == "deviations" and not potential.deviation_properties:
        raise InputError(
            f"scale={settings.scale!r} needs a potential with a standard deviation of its own "
            f"(IB-UQ, an ensemble or dropout), and {type(potential).__name__} has none"
        )


def score(
    potential: Potential,
    reference: TrainingLatents,
    scale: Scale,
    settings: Settings,
    examples: Sequence[Example],
    role: str,
    indices: Sequence[int] | np.ndarray | None = None,
) -> tuple[CalibrationErrors, Errors, int]:
    """Return the scores and errors of labelled structures, and how many match a reference one.

    Up to a twentieth may match by chance, and count as none. ``indices`` number them in messages.
    """
    parts, all_errors, copies = [], [], 0
    for start, chunk in in_chunks(example.atoms for example in shown(examples, role)):
        rows = range(start, start + len(chunk))
        evidence, errors = naming_frames(
            partial(observed, potential, reference, settings),
            [examples[row] for row in rows],
            role,
            rows if indices is None else indices[start : rows.stop],
        )
        lengths = np.linalg.norm(errors.forces, axis=1)
        parts.append(CalibrationErrors.of(evidence, scale, abs(errors.energies), lengths))
        all_errors.append(errors)
        copies += reference.space.holds(evidence.means).sum()
    errors = Errors(*map(np.concatenate, zip(*all_errors, strict=True)))
    return (
        CalibrationErrors.join(parts),
        errors,
        int(copies) if copies > 0.05 * len(examples) else 0,
    )


def groups_of(frames: Sequence[Atoms], grouping: Grouping | None) -> np.ndarray:
    """Return the group (S,) of each structure."""
    return np.array([grouping(atoms) if grouping else FAMILIAR for atoms in frames])


def observed(
    potential: Potential,
    reference: TrainingLatents,
    settings: Settings,
    examples: Sequence[Example],
) -> tuple[Evidence, Errors]:
    """Predict labelled structures all at once."""
    frames = [example.atoms for example in examples]
    survey, energies, forces = Survey(potential, frames, potential.predict_all(frames)), [], []
    for example, prediction in zip(examples, survey.predictions, strict=True):
        offset = reference.offsets[example.atoms.numbers].sum()
        energies.append(prediction.energy + offset - example.energy)
        if example.forces is None or prediction.forces is None:
            forces.append(np.full((len(example.atoms), 3), np.nan))
        else:
            forces.append(finite(prediction.forces, "forces") - example.forces)
    errors = Errors(finite(np.array(energies), "energy"), np.concatenate(forces))
    evidence = reference.evidence(survey, settings)
    finite(evidence.latents, "latents")
    errors.forces[~evidence.judged] = np.nan
    return evidence, errors


def _method(potential: Potential, settings: Settings, count: int, grouping: Grouping | None) -> str:
    if settings.scale != "auto":
        return settings.scale
    if potential.deviation_properties:
        return "deviation"
    # In active learning, the new group has no labels to spare.
    plenty = count >= max(ENOUGH_TO_LEARN, 3 * scores_needed(settings.alpha))
    return "learned" if plenty and grouping is None else "latent"


def _reference(
    potential: Potential,
    settings: Settings,
    examples: list[Example],
    keys: np.ndarray,
    known: list[Atoms],
    earlier: TrainingLatents | None,
) -> tuple[TrainingLatents, np.ndarray]:
    """Return the reference, and the mask of the examples that it did not use up."""
    left = np.ones(len(examples), dtype=bool)

    def set_aside(share: float, purpose: str) -> list[Example]:
        left[:] = ~_part(keys, left, share, settings, purpose)
        message = f"{np.sum(~left)} of the {len(examples)} structures were set aside {purpose}"
        warnings.warn(message, AseUqWarning, stacklevel=5)
        return list(compress(examples, ~left))

    if known:
        _refuse_shared(keys, known_keys := structure_keys(known))
        reference = TrainingLatents.of(potential, known, known_keys, settings)
        if potential.training_keys is None:  # trained elsewhere, so with another energy zero
            purpose = "to fit per-element energy offsets, as the reference has no labels"
            source = labelled_sample(known) or set_aside(OFFSET_SHARE, purpose)
            reference = replace(reference, offsets=fitted_offsets(potential, source))
        return reference, left
    if earlier is not None and earlier.fingerprint == potential.fingerprint:
        lacking = ""
        if earlier.explained_variance != settings.explained_variance:
            lacking = "explained_variance was changed"
        elif needs_features(settings) and earlier.features is None:
            lacking = f"scale={settings.scale!r} needs the features of the training set"
        if not earlier.set_aside:
            _refuse_shared(keys, earlier.keys)
            if lacking:
                raise InputError(f"{lacking}, so pass training= (--training) again")
        if not lacking and not np.isin(keys, earlier.keys).any():
            return earlier, left
    purpose = "as the reference for latent distances and to fit per-element energy offsets, "
    source = set_aside(REFERENCE_SHARE, purpose + "as no training set was given")
    reference = TrainingLatents.of(potential, [own.atoms for own in source], keys[~left], settings)
    return replace(reference, offsets=fitted_offsets(potential, source), set_aside=True), left


def _part(
    keys: np.ndarray, usable: np.ndarray, share: float, settings: Settings, purpose: str
) -> np.ndarray:
    """Return the mask of a random share of the usable structures. Duplicates stay together."""
    distinct = np.random.default_rng(0).permutation(np.unique(keys[usable]))
    needed = scores_needed(settings.alpha)
    count = min(max(int(share * len(distinct)), 2), len(distinct) - needed)
    if count < 2:
        raise InputError(
            f"too few calibration structures: alpha={settings.alpha:g} needs {needed}, and at "
            f"least 2 more are set aside {purpose}; there are {len(distinct)}"
        )
    return np.isin(keys, distinct[:count])


def _known(potential: Potential, reference: TrainingLatents) -> frozenset[int]:
    return potential.elements or reference.space.elements


def _trusted(known: frozenset[int], settings: Settings) -> np.ndarray:
    trusted = np.full(ELEMENTS, settings.unseen_elements == "distance")
    trusted[list(known)] = True
    return trusted


def _refuse_shared(keys: np.ndarray, training_keys: np.ndarray | None) -> None:
    shared = np.flatnonzero(np.isin(keys, [] if training_keys is None else training_keys))
    if len(shared):
        raise InputError(
            f"calibration frame {shared[0]} is also in the training set ({len(shared)} in all). "
            "Errors on training structures are too small to calibrate on; use split()"
        )
