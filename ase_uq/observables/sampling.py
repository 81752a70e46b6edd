"""Members of a model's posterior, as ordinary ASE calculators."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import InputError, check_counts
from ase_uq.observables.differences import model_of, why_no_posterior
from ase_uq.potentials.base import Potential, Prediction
from ase_uq.storage.arrays import ELEMENTS
from ase_uq.uncertainty.model import CalibratedModel
from ase_uq.uncertainty.posterior import Posterior

MOST_MEMBERS = 1000
SUMS = ("energy", "energies", "forces", "stress")
_ARBITRARY = np.random.default_rng(0).normal(0, 3, ELEMENTS)
"""eV for each element, in which no two combinations agree by chance."""


class Member(Potential):
    """A potential plus ``by_latent`` (D,) times each atom's latents, plus ``by_element`` (119,)."""

    def __init__(
        self, potential: Any, by_latent: np.ndarray | None, by_element: np.ndarray
    ) -> None:
        self._potential = potential
        self._by_latent = by_latent
        self._by_element = by_element
        self.properties = potential.properties
        self.geometry_only = potential.geometry_only

    def predict(self, atoms: Atoms) -> Prediction:
        own = self._potential.predict_with_stress(atoms)
        offsets = self._by_element[atoms.numbers]
        parts = [own, Prediction(offsets.sum(), None, energies=offsets)]
        if self._by_latent is not None:
            parts.append(
                self._potential.along_latents(atoms, np.tile(self._by_latent, (len(atoms), 1)))
            )
        terms = {name: [getattr(part, name) for part in parts] for name in SUMS}
        sums = {k: sum(t for t in v if t is not None) for k, v in terms.items() if v[0] is not None}
        return replace(own, **sums)


class Shifted(Potential):
    """A model, plus an arbitrary energy of about 1 eV wherever its data leave one open."""

    def __init__(self, model: CalibratedModel) -> None:
        self._model = model
        potential = model.potential
        self.properties = potential.properties
        self.geometry_only = potential.geometry_only

    def predict(self, atoms: Atoms) -> Prediction:
        prediction = self._model.potential.predict_with_stress(atoms)
        results = self._model.results([atoms], [prediction])
        signals = results.bars.signals
        energy = results.values[0]["energy"]
        if self._model.settings.unseen_elements == "infinite":
            compositions = signals.training.references["compositions"]
            energy += compositions.undetermined(signals.counts[0]) @ _ARBITRARY
        if (apart := signals.apart.get(0)) and results.bars.undetermined.of_fragments(apart).cause:
            energy += 1 + zlib.crc32(repr(apart.key()).encode()) / 2**32
        return replace(prediction, energy=energy, energies=results.values[0].get("energies"))


def rests_on_open_energy(
    model: CalibratedModel,
    function: Callable[[Any], np.ndarray],
    value: np.ndarray,
    bar: np.ndarray,
) -> np.ndarray:
    """Tell which of a function's values move with an energy that the data leave open."""
    shifted = function(UncertainCalculator(Shifted(model)))
    return abs(shifted - value) > 0.1 * bar + 1e-9


class Members:
    """Some calculators, and what turns the root mean square of their answers' spread into a bar."""

    def __init__(self, calc: UncertainCalculator, count: int, seed: int) -> None:
        check_counts(members=count, most=MOST_MEMBERS)
        self.model = model = model_of(calc)
        self.posterior = posterior = posterior_of(model)
        factor = posterior.factor(model.settings.alpha)
        offsets = model.calibration.training.offsets
        if not posterior.root.size:
            potentials = [Member(own, None, offsets) for own in model.potential.members]  # type: ignore[attr-defined]
            size = len(potentials)
            self._draws = np.eye(size) * np.sqrt(size - 1)
            self.factor = factor * np.sqrt(size / (size - 1))
        else:
            # They are as far off as the model itself is likely to be, and come in opposite pairs.
            self.factor = NormalDist().inv_cdf(1 - model.settings.alpha / 2)
            half = _spread_out(max(count // 2, 1), len(posterior.root), np.random.default_rng(seed))
            self._draws = (
                factor / self.factor * np.stack([half, -half], 1).reshape(-1, half.shape[1])
            )
            potentials = []
            width = len(posterior.root) - len(posterior.elements)
            for delta in self._draws @ posterior.root.T:
                by_element = np.zeros(ELEMENTS)
                by_element[posterior.elements] = delta[width:]
                potentials.append(Member(model.potential, delta[:width], offsets + by_element))
        self.calculators = list(map(UncertainCalculator, potentials))

    def energy_shifts(self, frames: Sequence[Atoms], means: np.ndarray) -> np.ndarray:
        """Return each member's energy less the model's, (S, members) in eV."""
        return self.posterior.loadings(self.model.potential, frames, means) @ self._draws.T


def members(calc: UncertainCalculator, count: int = 32, seed: int = 0) -> list[UncertainCalculator]:
    """ASE calculators that fit the model's data about as well as it does, or an ensemble's own."""
    return Members(calc, count, seed).calculators


def posterior_of(model: CalibratedModel) -> Posterior:
    if model.calibration.posterior is None:
        raise InputError(f"this needs members, and {why_no_posterior(model)}")
    return model.calibration.posterior


def _spread_out(count: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """Return rows (count, width) of unit variance, at right angles as far as they can be."""
    blocks = [np.linalg.qr(rng.normal(size=(width, width)))[0] for _ in range(-(-count // width))]
    return np.sqrt(width) * np.concatenate(blocks)[:count]
