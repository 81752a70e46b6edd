"""Calibrating a potential: its reference latents, energy offsets and scores."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, TypeVar

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from tqdm import tqdm

from ase_uq.arrays import ELEMENTS, checked, prefixed, under
from ase_uq.conformal.quantile import require_scores, scores_needed
from ase_uq.conformal.scales import SCALES, Evidence
from ase_uq.conformal.scores import Quantiles, Scores
from ase_uq.conformal.settings import Settings
from ase_uq.conformal.space import LatentSpace
from ase_uq.data.composition import energies_by_element, representative
from ase_uq.data.identity import check_one_state, structure_keys
from ase_uq.data.labels import Example, as_examples, as_frames, is_prediction, naming
from ase_uq.errors import AseUqWarning, InputError
from ase_uq.grouping import FAMILIAR, NOVEL, ByElements, Grouping, grouping_from_state
from ase_uq.potentials.base import Potential, State, Supplied

LATENT_BATCH = 24
T = TypeVar("T")
OFFSET_SHARE, OFFSET_SAMPLE = 0.25, 300
REFERENCE_SHARE = 0.5
"""Of the calibration data, when there is no training set to measure distances from."""


@dataclass(frozen=True)
class Reference:
    """What distances are measured from. It belongs to the weights with this ``fingerprint``."""

    fingerprint: str
    space: LatentSpace
    keys: np.ndarray
    """`structure_keys` of the reference structures."""
    offsets: np.ndarray
    """(119,) in eV, added to each atom's energy by atomic number."""
    explained_variance: float | None
    set_aside: bool = False
    """Whether it was taken from calibration data, and not given as the training set."""

    @classmethod
    def of(cls, potential: Potential, frames: Sequence[Atoms], settings: Settings) -> Reference:
        latents = [own.astype(np.float32) for own in checked_latents(potential, frames, "training")]
        space = LatentSpace.from_latents(
            latents, [atoms.numbers for atoms in frames], settings.explained_variance
        )
        return cls(
            potential.fingerprint,
            space,
            structure_keys(frames),
            np.zeros(ELEMENTS),
            settings.explained_variance,
        )


@dataclass(frozen=True)
class Calibration:
    """A reference, and the scores of the calibration structures under these ``settings``."""

    reference: Reference
    scores: Scores
    settings: Settings
    grouping: Grouping | None
    groups: np.ndarray
    """The group (S,) of each calibration structure."""

    def quantiles(
        self, potential: Potential, settings: Settings, group: int | None = None
    ) -> Quantiles:
        """Return the quantiles of one group, or of all, under settings that may have changed.

        A group with too few scores gets those of all; its new elements then count as unseen.
        """
        known, scores = potential.elements or self.reference.space.elements, self.scores
        if group is not None and self.grouping is not None:
            own = Quantiles(
                scores.select(self.groups == group), settings, _trusted(known, settings)
            )
            as_good = own.has_forces or not self.quantiles(potential, settings).has_forces
            if own.count >= scores_needed(settings.alpha) and as_good:
                return own
            if isinstance(self.grouping, ByElements) and group == NOVEL:
                known &= self.grouping.known
        return Quantiles(scores, settings, _trusted(known, settings))

    def state(self) -> State:
        reference = self.reference
        arrays = prefixed("space", reference.space.arrays) | prefixed(
            "scores", self.scores.arrays()
        )
        arrays |= {"keys": reference.keys, "offsets": reference.offsets, "groups": self.groups}
        header: dict[str, Any] = {
            "fingerprint": reference.fingerprint,
            "settings": vars(self.settings),
        }
        header["set_aside"] = reference.set_aside
        if self.grouping is not None:
            header["grouping"], rule = self.grouping.state()
            arrays |= prefixed("grouping", rule)
        return header, arrays

    @classmethod
    def from_state(
        cls, header: dict[str, Any], arrays: dict[str, np.ndarray], supplied: Supplied
    ) -> Calibration:
        reference = Reference(
            header["fingerprint"],
            LatentSpace(under("space", arrays)),
            checked(arrays, "keys", (None,), "i"),
            checked(arrays, "offsets", (ELEMENTS,)),
            header["settings"]["explained_variance"],
            bool(header["set_aside"]),
        )
        scores = Scores.from_arrays(under("scores", arrays))
        grouping = None
        if "grouping" in header:
            grouping = grouping_from_state(header["grouping"], under("grouping", arrays), supplied)
        groups = checked(arrays, "groups", (len(scores),), "i")
        return cls(reference, scores, Settings(**header["settings"]), grouping, groups)


def calibrate(
    potential: Potential,
    settings: Settings,
    frames: Iterable[Atoms],
    training: Iterable[Atoms] | None,
    earlier: Reference | None,
    grouping: Grouping | None,
) -> Calibration:
    """Score labelled frames against ``training``, else ``earlier``, else a part of themselves."""
    examples = as_examples(frames, "calibration")
    require_scores(len(examples), settings.alpha)
    structures = [example.atoms for example in examples]
    known = [] if training is None else as_frames(training, "training")
    if potential.geometry_only:
        check_one_state(potential.electronic_state, training=known, calibration=structures)
    keys = structure_keys(structures)
    _refuse_shared(keys, potential.training_keys)
    if earlier is not None and earlier.set_aside:
        other_pca = earlier.explained_variance != settings.explained_variance
        earlier = None if other_pca or np.isin(keys, earlier.keys).any() else earlier
    if known:
        _refuse_shared(keys, structure_keys(known))
        reference = Reference.of(potential, known, settings)
        if potential.training_keys is None:  # trained elsewhere, so with another energy zero
            source = _labelled_sample(known)
            if not source:
                purpose = "to fit per-element energy offsets, as the reference has no labels"
                source, examples = _set_aside(examples, keys, OFFSET_SHARE, settings, purpose)
            reference = replace(reference, offsets=_offsets(potential, source))
    elif earlier is not None and earlier.fingerprint == potential.fingerprint:
        _refuse_shared(keys, earlier.keys)
        if earlier.explained_variance != settings.explained_variance:
            raise InputError("explained_variance was changed, so pass training= again")
        reference = earlier
    else:
        purpose = "as the reference for latent distances and to fit per-element energy offsets, "
        purpose += "as no training set was given"
        source, examples = _set_aside(examples, keys, REFERENCE_SHARE, settings, purpose)
        reference = Reference.of(potential, [example.atoms for example in source], settings)
        reference = replace(reference, offsets=_offsets(potential, source), set_aside=True)
    scores = score(potential, reference, settings, examples, "calibration")[0]
    calibration = Calibration(reference, scores, settings, grouping, groups_of(examples, grouping))
    calibration.quantiles(potential, settings).check()
    return calibration


def score(
    potential: Potential,
    reference: Reference,
    settings: Settings,
    examples: Sequence[Example],
    role: str,
) -> tuple[Scores, np.ndarray]:
    """Return the scores of labelled structures, and their force errors as vectors (A, 3)."""
    parts, vectors, copies = [], [], 0
    for index, example in enumerate(_shown(examples, role)):
        numbers = example.atoms.numbers
        with naming(f"{role} frame {index}"):
            prediction = potential.predict(example.atoms)
            energy = _finite(prediction.energy, "energy") + reference.offsets[numbers].sum()
            errors = np.full((len(numbers), 3), np.nan)
            if example.forces is not None and prediction.forces is not None:
                errors = _finite(prediction.forces, "forces") - example.forces
            latents = (
                potential.latents(example.atoms)
                if prediction.latents is None
                else prediction.latents
            )
            _finite(latents, "latents")
        judged = potential.judged_atoms(example.atoms)
        errors[~judged] = np.nan
        evidence = Evidence(reference.space, settings.neighbors, numbers, latents, judged)
        scale, force_errors = SCALES[settings.scale], np.linalg.norm(errors, axis=1)
        vectors.append(errors)
        copies += evidence.repeats_a_reference
        parts.append(Scores.of(evidence, scale, abs(energy - example.energy), force_errors))
    if copies > 0.05 * len(examples):
        warnings.warn(
            f"{copies} of the {len(examples)} {role} structures look like moved or wrapped "
            "copies of training structures, so their errors are too small",
            AseUqWarning,
            stacklevel=4,
        )
    return Scores.join(parts), np.concatenate(vectors)


def groups_of(examples: Sequence[Example], grouping: Grouping | None) -> np.ndarray:
    """Return the group (S,) of each structure."""
    return np.array([grouping(example.atoms) if grouping else FAMILIAR for example in examples])


def checked_latents(
    potential: Potential, frames: Sequence[Atoms], role: str, start: int = 0
) -> Iterator[np.ndarray]:
    """Yield each frame's latents (N, D); an error names the frame, counting from ``start``."""
    for first in _shown(range(0, len(frames), LATENT_BATCH), "embedding"):
        batch = frames[first : first + LATENT_BATCH]
        try:
            yield from [_finite(own, "latents") for own in potential.all_latents(batch)]
        except InputError:
            for index, atoms in enumerate(batch, start + first):  # one by one, to name it
                with naming(f"{role} frame {index}"):
                    _finite(potential.latents(atoms), "latents")
            raise


def _trusted(known: frozenset[int], settings: Settings) -> np.ndarray:
    trusted = np.full(ELEMENTS, settings.unseen_elements == "distance")
    trusted[list(known)] = True
    return trusted


def _finite(values: Any, name: str) -> Any:
    if not np.isfinite(values).all():
        raise InputError(f"the potential gives NaN or infinite {name}")
    return values


def _refuse_shared(keys: np.ndarray, training_keys: np.ndarray | None) -> None:
    shared = np.flatnonzero(np.isin(keys, [] if training_keys is None else training_keys))
    if len(shared):
        raise InputError(
            f"calibration frame {shared[0]} is also in the training set ({len(shared)} in all). "
            "Errors on training structures are too small to calibrate on; use split()"
        )


def _set_aside(
    examples: list[Example], keys: np.ndarray, share: float, settings: Settings, purpose: str
) -> tuple[list[Example], list[Example]]:
    """Return a random part of the examples and the rest, and say so."""
    distinct, needed = (
        np.random.default_rng(0).permutation(np.unique(keys)),
        scores_needed(settings.alpha),
    )
    count = min(max(int(share * len(distinct)), 2), len(distinct) - needed)
    if count < 2:
        raise InputError(
            f"too few calibration structures: alpha={settings.alpha:g} needs {needed}, and at "
            f"least 2 more are set aside {purpose}; there are {len(distinct)}"
        )
    chosen = np.isin(keys, distinct[:count])
    message = f"{chosen.sum()} of the {len(examples)} structures were set aside {purpose}"
    warnings.warn(message, AseUqWarning, stacklevel=4)
    return list(compress(examples, chosen)), list(compress(examples, ~chosen))


def _labelled_sample(frames: Sequence[Atoms]) -> list[Example]:
    """Return some of the frames that carry a stored reference energy."""
    labelled = []
    for atoms in frames:
        energy = (
            atoms.calc.results.get("energy")
            if isinstance(atoms.calc, SinglePointCalculator)
            else None
        )
        if energy is not None and not is_prediction(atoms, energy):
            labelled.append(atoms)
    chosen = representative([a.numbers for a in labelled], OFFSET_SAMPLE, np.random.default_rng(0))
    return as_examples([labelled[index] for index in chosen], "reference") if labelled else []


def _offsets(potential: Potential, examples: Sequence[Example]) -> np.ndarray:
    left = [
        e.energy - _finite(potential.predict(e.atoms).energy, "energy")
        for e in _shown(examples, "offsets")
    ]
    return energies_by_element([example.atoms.numbers for example in examples], np.array(left))


def _shown(items: Sequence[T], what: str) -> Iterable[T]:
    """Show a progress bar on a terminal, once the work has taken a while."""
    return tqdm(items, what, disable=None, leave=False, delay=2)
