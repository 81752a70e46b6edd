"""Plausible variants of a model, called members, as ordinary ASE calculators.

A member is a draw from the posterior of the model's last layer, or one potential of an ensemble. A
model without a posterior has those of `pair_members` instead.
`propagate` and `thermal_average` repeat a calculation with each member, and take the spread of the
results as its uncertainty.

The members do not show energies that the data leave wholly undetermined, such as that of a new
composition. `depends_on_undetermined_energy` tests a result for those separately.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import InputError, check_counts
from ase_uq.observables.differences import model_of, why_no_variants
from ase_uq.observables.pair_members import PairMembers, SharedParts, with_terms
from ase_uq.potentials.base import Potential, Prediction
from ase_uq.storage.arrays import ELEMENTS
from ase_uq.uncertainty.error_mix import ErrorMix
from ase_uq.uncertainty.model import CalibratedModel

MAX_MEMBERS = 1000
"""The most members that a user may ask for."""


@dataclass(frozen=True)
class UndeterminedEnergyTest:
    """How a result is tested for an energy that the data do not determine. Set by hand."""

    element_shift: float = 3.0
    """eV. The standard deviation of a random energy for each element. Being random, no two
    compositions get the same shift by chance."""
    fragment_shift: float = 1.0
    """eV. A structure that has broken into unknown fragments is raised by this, plus up to 1 eV
    that differs from one set of fragments to another."""
    tolerated_share: float = 0.1
    """A result depends on such an energy if the shifts move it by over this share of its bar."""


UNDETERMINED_ENERGY_TEST = UndeterminedEnergyTest()
_ELEMENT_SHIFTS = np.random.default_rng(0).normal(
    0, UNDETERMINED_ENERGY_TEST.element_shift, ELEMENTS
)


class Member(Potential):
    """A potential whose last layer and element energies are changed.

    Each atom's energy gains its latent vector times ``latent_weights`` (D,), if those are given,
    and its entry in ``element_energies``, which is in eV and indexed by atomic number.
    """

    def __init__(
        self, potential: Any, latent_weights: np.ndarray | None, element_energies: np.ndarray
    ) -> None:
        self._potential = potential
        self._latent_weights = latent_weights
        self._element_energies = element_energies
        self.properties = potential.properties
        self.geometry_only = potential.geometry_only

    def predict(self, atoms: Atoms) -> Prediction:
        """Return the potential's prediction with the changes added."""
        base = self._potential.predict_with_stress(atoms)
        offsets = self._element_energies[atoms.numbers]
        terms = [(1, Prediction(offsets.sum(), None, energies=offsets))]
        if self._latent_weights is not None:
            weights = np.tile(self._latent_weights, (len(atoms), 1))
            terms.append((1, self._potential.along_latents(atoms, weights)))
        return with_terms(base, terms)


class ArbitrarilyShifted(Potential):
    """A model, plus an arbitrary energy of the order of 1 eV wherever its data determine none."""

    def __init__(self, model: CalibratedModel) -> None:
        self._model = model
        self.properties = model.potential.properties
        self.geometry_only = model.potential.geometry_only

    def predict(self, atoms: Atoms) -> Prediction:
        """Return the model's prediction, shifted for a new composition or for new fragments."""
        prediction = self._model.potential.predict_with_stress(atoms)
        results = self._model.results([atoms], [prediction])
        signals = results.bars.signals
        energy = results.values[0]["energy"]
        if self._model.settings.unseen_elements == "infinite":
            compositions = signals.training.references["compositions"]
            # Only the part of the element counts that no training compositions add up to is
            # shifted.
            energy += compositions.undetermined(signals.counts[0]) @ _ELEMENT_SHIFTS
        # This is None unless the structure has fragments beyond the model's cutoff from each other.
        fragments = signals.apart.get(0)
        if fragments and results.bars.undetermined.of_fragments(fragments).cause:
            hashed_fraction = zlib.crc32(repr(fragments.key()).encode()) / 2**32
            energy += UNDETERMINED_ENERGY_TEST.fragment_shift + hashed_fraction
        return replace(prediction, energy=energy, energies=results.values[0].get("energies"))


def depends_on_undetermined_energy(
    model: CalibratedModel,
    function: Callable[[Any], np.ndarray],
    value: np.ndarray,
    bar: np.ndarray,
) -> np.ndarray:
    """Tell which of a function's values move with an energy that the data do not determine.

    ``function`` takes a calculator. ``value`` and ``bar`` are its result and bar on the model.
    """
    shifted = function(UncertainCalculator(ArbitrarilyShifted(model)))
    return abs(shifted - value) > UNDETERMINED_ENERGY_TEST.tolerated_share * bar + 1e-9


class Members:
    """The members of a model's posterior. An ensemble has a fixed number, whatever ``count`` is.

    ``calculators`` holds them. ``factor`` turns the root mean square of the differences between
    their results and the model's into an error bar at the model's α. ``widening`` multiplies that
    bar. Where the members are drawn, it does so by drawing them further from the model.
    """

    def __init__(
        self, calc: UncertainCalculator, count: int, seed: int, widening: float = 1.0
    ) -> None:
        self.model = model_of(calc)
        assert self.model.calibration.posterior is not None
        self.posterior = self.model.calibration.posterior
        alpha = self.model.settings.alpha
        self.alpha: float | None = alpha
        calibrated_factor = widening * self.posterior.factor(alpha)
        # ``root`` is a square root of the posterior's covariance, and is empty for an ensemble.
        is_ensemble = not self.posterior.root.size
        if is_ensemble:
            potentials = self._ensemble_members()
            size = len(potentials)
            self._draws = np.eye(size) * np.sqrt(size - 1)
            self.factor = calibrated_factor * np.sqrt(size / (size - 1))
        else:
            # The draws are scaled to be as far off as the model itself is likely to be. Then the
            # factor is that of a normal distribution.
            self.factor = NormalDist().inv_cdf(1 - alpha / 2)
            draws = _opposite_pairs(max(count // 2, 1), len(self.posterior.root), seed)
            self._draws = calibrated_factor / self.factor * draws
            potentials = list(map(self._drawn_member, self._draws @ self.posterior.root.T))
        self.calculators = list(map(UncertainCalculator, potentials))
        self.reason = f"the spread of {len(potentials)} members, calibrated on pairs of structures"

    def energy_shifts(self, frames: Sequence[Atoms], mean_latents: np.ndarray) -> np.ndarray:
        """Return each member's energy less the model's, as (frames, members) in eV."""
        return self.posterior.loadings(self.model.potential, frames, mean_latents) @ self._draws.T

    def _ensemble_members(self) -> list[Member]:
        ensemble: Any = self.model.potential
        offsets = self.model.calibration.training.offsets
        return [Member(potential, None, offsets) for potential in ensemble.members]

    def _drawn_member(self, change: np.ndarray) -> Member:
        """Return the member for a change of the last layer's weights and the element energies."""
        elements = self.posterior.elements
        latent_width = len(change) - len(elements)
        element_changes = np.zeros(ELEMENTS)
        element_changes[elements] = change[latent_width:]
        offsets = self.model.calibration.training.offsets
        return Member(self.model.potential, change[:latent_width], offsets + element_changes)


def members(calc: UncertainCalculator, count: int = 32, seed: int = 0) -> list[UncertainCalculator]:
    """Return ASE calculators that fit the model's data about as well as it does.

    For an ensemble, these are its potentials.
    """
    return members_of(calc, count, seed).calculators


def model_with_members(calc: UncertainCalculator, count: int) -> CalibratedModel:
    """Return a calculator's model, or raise an error if it cannot have this many members."""
    check_counts(members=count, most=MAX_MEMBERS)
    model = model_of(calc)
    obstacle = why_no_variants(model)
    if obstacle:
        raise InputError(f"this needs members, and {obstacle}")
    return model


def members_of(
    calc: UncertainCalculator,
    count: int,
    seed: int,
    frames: Sequence[Atoms] = (),
    kind: str | None = None,
    widening: float = 1.0,
    share: float = 1.0,
) -> Members | PairMembers:
    """Return the members of any model, or raise an error that says why it has none.

    Without a posterior, they are made for structures like the ``frames``, with the weights of this
    ``kind`` of quantity and this ``share`` of a whole error. The ``widening`` is that of `Members`.
    """
    model = model_with_members(calc, count)
    if model.calibration.posterior is not None:
        return Members(calc, count, seed, widening)
    mix = ErrorMix.of(model, kind)
    return PairMembers(SharedParts(model, mix.partner), mix, count, seed, frames, share)


def _opposite_pairs(pairs: int, width: int, seed: int) -> np.ndarray:
    """Return random rows (2 · pairs, width) of unit variance, each followed by its negative.

    The pairs are at right angles to each other, as far as the width allows.
    """
    rng = np.random.default_rng(seed)
    block_count = math.ceil(pairs / width)
    blocks = [np.linalg.qr(rng.normal(size=(width, width)))[0] for _ in range(block_count)]
    rows = np.sqrt(width) * np.concatenate(blocks)[:pairs]
    return np.stack([rows, -rows], 1).reshape(-1, width)
