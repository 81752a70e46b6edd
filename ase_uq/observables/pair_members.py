"""Plausible variants of a model without a posterior: the model, plus one draw of its error.

A draw is a random pair potential, plus or minus a share of the gap to the model's partner.
``uncertainty/error_mix.py`` has their weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple, TypeVar

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.potentials.base import Potential, Prediction
from ase_uq.structures.geometry import changes_between, geometry_bytes
from ase_uq.uncertainty.error_mix import ErrorMix
from ase_uq.uncertainty.model import CalibratedModel
from ase_uq.uncertainty.pair_errors import Expansion, PairErrors, PartWeights

Kept = TypeVar("Kept")
ADDITIVE_RESULTS = ("energy", "energies", "forces", "stress")
"""The fields of a `Prediction` that add up over the parts of a member."""
REMEMBERED_ATOMS = 100_000
"""Predictions are kept for structures with this many atoms together, as all members need them."""
EXPANDED_ATOMS = 5000
"""The same for their expansions, which are cheaper to make and far larger."""
FIRST_ORDER_SHARE = 0.02
"""Members that give only the first order have this share of a whole error."""
SEARCH_SHARE = 0.1
"""The same for a function that may relax or search. A whole error could move its result out of
reach, and a smaller one would be lost in its tolerance."""


class _Parts(NamedTuple):
    """What all members have in common for one structure."""

    atoms: Atoms
    base: Prediction
    partner: Prediction | None


class SharedParts:
    """Evaluates the model and its partner once for each structure, however many members ask."""

    def __init__(self, model: CalibratedModel, partner: Potential | None) -> None:
        self.model = model
        self.errors = PairErrors(model)
        self._partner = partner
        self._known: dict[bytes, _Parts] = {}
        self._expansions: dict[bytes, Expansion] = {}

    def of(self, atoms: Atoms) -> _Parts:
        """Return the predictions for a structure."""
        potential = self.model.potential
        key = b"".join(geometry_bytes(atoms))
        known = self._known.get(key)
        if known and not changes_between(known.atoms, atoms, potential.geometry_only):
            return known
        self.errors.measure([atoms])
        partner = self._partner.predict_with_stress(atoms) if self._partner else None
        parts = _Parts(atoms.copy(), potential.predict_with_stress(atoms), partner)
        return _kept(self._known, key, parts, REMEMBERED_ATOMS // len(atoms))

    def expansion(self, atoms: Atoms) -> Expansion:
        """Return the expansion of a structure's pairs."""
        key = b"".join(geometry_bytes(atoms))
        known = self._expansions.get(key)
        return known or _kept(self._expansions, key, Expansion(atoms), EXPANDED_ATOMS // len(atoms))


def _kept(store: dict[bytes, Kept], key: bytes, value: Kept, most: int) -> Kept:
    """Put a value into a store, drop the oldest beyond ``most``, and return the value."""
    store[key] = value
    while len(store) > max(most, 1):
        del store[next(iter(store))]
    return value


class PairMember(Potential):
    """The model, with so much of one draw of the pair potential and of the gap to its partner."""

    def __init__(
        self, shared: SharedParts, seed: Sequence[int], pair_shares: PartWeights, gap_share: float
    ) -> None:
        self._shared = shared
        self._seed = seed
        self._pair_shares = pair_shares
        self._gap_share = gap_share
        self.properties = shared.model.potential.properties
        self.geometry_only = shared.model.potential.geometry_only

    def predict(self, atoms: Atoms) -> Prediction:
        """Return the model's prediction, with its energy offsets and with the error added."""
        _, base, partner = self._shared.of(atoms)
        expansion = self._shared.expansion(atoms)
        offsets = self._shared.model.calibration.training.offsets[atoms.numbers]
        terms = [
            (1.0, Prediction(offsets.sum(), None, energies=offsets)),
            (1, self._shared.errors.drawn(expansion, self._seed, self._pair_shares)),
        ]
        if partner:
            terms += [(self._gap_share, partner), (-self._gap_share, base)]
        return with_terms(base, terms)


def with_terms(base: Prediction, terms: Sequence[tuple[float, Prediction]]) -> Prediction:
    """Return a prediction with weighted others added to each of the results that it has."""
    totals = {}
    for name in ADDITIVE_RESULTS:
        if getattr(base, name) is not None:
            values = [(weight, getattr(term, name)) for weight, term in terms]
            added = sum(weight * value for weight, value in values if value is not None)
            totals[name] = getattr(base, name) + added
    return replace(base, **totals)


class PairMembers:
    """The members of a model without a posterior, with the attributes of `sampling.Members`.

    The size of their errors is measured on the ``frames``, or else on the first structure that they
    meet. They have this ``share`` of a whole error. With a small one, a result changes linearly.
    """

    def __init__(
        self,
        shared: SharedParts,
        mix: ErrorMix,
        count: int,
        seed: int,
        frames: Sequence[Atoms],
        share: float = 1.0,
    ) -> None:
        self.model = shared.model
        self.alpha = mix.alpha
        self.reason = mix.reason
        shared.errors.measure(frames)
        self.factor = NormalDist().inv_cdf(1 - self.model.settings.alpha / 2) / share
        self._potentials = []
        for index in range(count):
            # Two members share each draw. To first order, they differ in the sign of the gap, so
            # that the two signals add in squares. Otherwise they are opposite, as those of a
            # posterior are.
            draw, is_second = divmod(index, 2)
            sign = -1 if is_second else 1
            signs = (1, sign) if share < 1 else (sign, sign * (-1) ** draw)
            of_pairs, of_gap = np.divide(signs, self.factor)
            pair_shares = PartWeights(of_pairs * mix.pair_weight, of_pairs * mix.angle_weight)
            member = PairMember(shared, (seed, draw), pair_shares, of_gap * mix.gap_weight)
            self._potentials.append(member)
        self.calculators = list(map(UncertainCalculator, self._potentials))

    def energy_shifts(self, frames: Sequence[Atoms], mean_latents: np.ndarray) -> np.ndarray:
        """Return each member's energy less their mean, as (frames, members) in eV."""
        energies = np.array(
            [[one.predict(atoms).energy for one in self._potentials] for atoms in frames]
        )
        return energies - energies.mean(axis=1, keepdims=True)
