"""One fitted correction, and choosing its form by cross-validation."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from ase_uq.data.composition import energies_by_element
from ase_uq.data.labels import ACCEPTED, Example, with_results
from ase_uq.errors import AseUqWarning
from ase_uq.potentials.base import HeldOut, Prediction
from ase_uq.potentials.combined.fading import Fading
from ase_uq.potentials.gmp_snn.potential import GMPPotential
from ase_uq.structures.identity import structure_keys

FOLDS, TRIAL_FOLDS, FOLD_STEPS = 5, 2, 500
KEPT, STRENGTHS = (1.0, 0.0), (0.0, 0.25, 0.5, 0.75, 1.0)
LEAST_GAIN = 0.02
"""The share of the base's error that a correction must remove to be used at all."""
LEAD = 0.92
"""A form or a strength that is not the first choice must have this share of its error."""


class Sample(NamedTuple):
    label: Example
    base: Prediction


@dataclass(frozen=True)
class Correction:
    """E = B + strength · share · (kept · base + network - B), where B is the base with offsets.

    With ``kept`` 1, the network learns what the base lacks. With 0 it replaces the base near the
    labels, which is better where the base's errors are harder to learn than the labels are.
    """

    network: GMPPotential
    fading: Fading
    offsets: np.ndarray
    """(119,) in eV."""
    kept: float
    strength: float = 1.0
    error_ratio: float = 1.0
    """The held-out error over the base's."""

    @classmethod
    def fitted(
        cls,
        samples: Sequence[Sample],
        train: Callable[[list[Atoms]], GMPPotential],
        kept: float,
        strength: float = 1.0,
        error_ratio: float = 1.0,
    ) -> Correction:
        frames = [_what_is_left(sample, kept) for sample in samples]
        gaps = np.array([label.energy - base.energy for label, base in samples])
        offsets, network = energies_by_element([a.numbers for a in frames], gaps), train(frames)
        fading = Fading.fitted(network, frames, error_ratio)
        return cls(network, fading, offsets, kept, strength, error_ratio)

    def applied(self, atoms: Atoms, base: Prediction) -> Prediction:
        """Return the corrected prediction. Its latents are the network's."""
        own, offset = self.network.predict(atoms), float(self.offsets[atoms.numbers].sum())
        share, slopes = self.fading.share(self.network, atoms)
        gap = own.energy + (self.kept - 1) * base.energy - offset
        values: dict[str, Any] = {"energy": base.energy + offset + self.strength * share * gap}
        for name in ("forces", "stress"):
            values[name] = before = getattr(base, name)
            if before is not None:
                change = share * (getattr(own, name) + (self.kept - 1) * before)
                change = change + gap * getattr(slopes, name) if slopes else change
                values[name] = before + self.strength * change
        # Where it fades, the energy is a mixture of two, and is as unsure as they are apart.
        spread = self.strength * abs(gap) * (share * (1 - share)) ** 0.5
        return replace(own, energies=None, least_bar=spread, **values)


def cross_validated(
    samples: Sequence[Sample], seed: int, options: Mapping[str, Any]
) -> tuple[float, float, float, HeldOut]:
    """Return the best ``kept``, ``strength`` and ``error_ratio``, and their held-out errors."""
    count, frames = len(samples), [sample.label.atoms for sample in samples]
    keys = structure_keys(frames)
    distinct, which = np.unique(keys, return_inverse=True)
    folds = np.random.default_rng(seed).permutation(len(distinct))[which] % FOLDS
    options = {**options, "max_steps": min(options.get("max_steps") or FOLD_STEPS, FOLD_STEPS)}

    def train(own: list[Atoms]) -> GMPPotential:
        with warnings.catch_warnings(action="ignore", category=AseUqWarning):  # the final fit warns
            return GMPPotential(seed=seed).fit(own, **options)

    def without(fold: int, kept: float) -> Correction:
        own = Correction.fitted(list(compress(samples, folds != fold)), train, kept)
        return replace(own, fading=replace(own.fading, steepness=np.array(0.0)))

    def residuals(models: Sequence[Correction], **changes: Any) -> list[Prediction]:
        rows = (i for i in range(count) if folds[i] < len(models))
        return [_residual(replace(models[folds[i]], **changes), samples[i]) for i in rows]

    trials = {kept: [without(fold, kept) for fold in range(TRIAL_FOLDS)] for kept in KEPT}
    losses = [_loss(residuals(trials[kept])) for kept in KEPT]
    kept = KEPT[bool(losses[1] < LEAD * losses[0])]
    models = trials[kept] + [without(fold, kept) for fold in range(TRIAL_FOLDS, folds.max() + 1)]
    unchanged = _loss(residuals(models, strength=0.0)) + 1e-12
    ratio = min(_loss(residuals(models)) / unchanged, 1.0)
    steepness = np.array(Fading.steepness_for(ratio))
    models = [replace(own, fading=replace(own.fading, steepness=steepness)) for own in models]
    # The final network has more labels than these, so a weaker correction must be clearly better.
    # A tie goes to no change, since a correction that fades on every held-out frame shows no gain.
    handicaps = {0.0: 1 - LEAST_GAIN, 1.0: 1.0}
    losses = [
        _loss(residuals(models, strength=own)) * handicaps.get(own, 1 / LEAD) for own in STRENGTHS
    ]
    strength = STRENGTHS[int(np.argmin(losses))]
    ratio = ratio if strength else 1.0
    found, sizes = residuals(models, strength=strength), np.array(list(map(len, frames)))
    errors = (
        np.array([own.energy for own in found]),
        np.concatenate([_or_nan(own.forces, (n, 3)) for own, n in zip(found, sizes, strict=True)]),
        np.array([_or_nan(own.stress, (6,)) for own in found]),
    )
    return kept, strength, ratio, HeldOut(keys, folds, *errors, sizes)


def _or_nan(values: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
    return np.full(shape, np.nan) if values is None else values


def _what_is_left(sample: Sample, kept: float) -> Atoms:
    labels = {}
    for name in ("energy", "forces", "stress"):
        label, base = getattr(sample.label, name), getattr(sample.base, name)
        if label is not None and (base is not None or not kept):
            labels[name] = label - kept * base if kept else label
    if "forces" in labels:
        labels["forces"] = np.nan_to_num(labels["forces"])  # zeros on fixed atoms are left out
    atoms = with_results(sample.label.atoms, labels)
    # The labels were checked. What is left of them need not look like forces at all.
    atoms.info[ACCEPTED] = True
    atoms.info.pop("predicted_energy", None)
    return atoms


def _residual(correction: Correction, sample: Sample) -> Prediction:
    own, label = correction.applied(sample.label.atoms, sample.base), sample.label
    forces = None if label.forces is None or own.forces is None else own.forces - label.forces
    stress = None if label.stress is None or own.stress is None else own.stress - label.stress
    return Prediction(own.energy - label.energy, own.latents, forces, stress=stress)


def _loss(residuals: Sequence[Prediction]) -> float:
    """Return the structures' mean force RMSE in eV/Å, in which an atom's energy counts too."""
    squares = [
        (own.energy / len(np.asarray(own.latents))) ** 2
        + (0 if own.forces is None else np.nanmean(own.forces**2))
        for own in residuals
    ]
    return float(np.mean(np.sqrt(squares)))
