"""Uncertainty-biased MD, which pulls atoms towards surroundings that the model does not know.

The method is that of van der Oord et al., arXiv:2210.04225. Walkers use it if ``bias`` is set.

An atom's "latent" is the vector that describes it in the network's last layer.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import InputError
from ase_uq.learning.storage.choices import StoredChoices
from ase_uq.potentials.base import LastLayer, Potential, Prediction
from ase_uq.uncertainty.results import Results


@dataclass(frozen=True)
class UncertaintyBiasChoices(StoredChoices):
    """How the bias is scaled to the model's forces. All were set by hand."""

    averaging_steps: int = 100
    """The time constant, in steps, of the running means of the force and bias magnitudes."""
    largest_ratio: float = 3.0
    """No atom's bias is more than this factor times the mean bias."""
    division_floor: float = 1e-6
    """It is added to the mean bias before dividing by it, since that may be zero."""


class BiasedCalculator(UncertainCalculator):
    """Adds forces and a stress that raise the atoms' Mahalanobis distances from the training set.

    The guard and the trajectory get the model's unbiased results. The bias does work, so it needs a
    thermostat. Hydrogen gets none, because its bonds would take it all.
    """

    _bias = 0.0
    _choices: UncertaintyBiasChoices
    _mean_magnitudes: np.ndarray | None = None
    _latest: tuple[Results, dict[str, Any]] | None = None

    @classmethod
    def around(
        cls, calculator: UncertainCalculator, bias: float, choices: UncertaintyBiasChoices
    ) -> Self:
        """Return the same model with a bias whose mean size is ``bias`` times the mean force."""
        biased = cls.of(calculator.model)
        biased._bias = bias
        biased._choices = choices
        return biased

    def get_property(
        self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True
    ) -> Any:
        """Return a property as ASE asks for it, with the bias added to forces and stress."""
        value = super().get_property(name, atoms, allow_calculation)
        if name not in ("forces", "stress") or value is None:
            return value
        results = self.results_of(atoms)
        if self._latest is None or self._latest[0] is not results:
            self._latest = results, self._bias_terms(results)
        return value + self._latest[1][name]

    def _bias_terms(self, results: Results) -> dict[str, Any]:
        """Return the bias on the forces (N, 3) in eV/Å and on the stress (6,) in eV/Å³."""
        choices = self._choices
        atoms = results.frames[0]
        signals = results.bars.signals
        # The slopes are the derivatives of each atom's Mahalanobis distance by its latent. With a
        # minus sign they act as an energy, whose forces lead away from the training set.
        slopes = signals.training.space.atom_slopes(signals.latents, atoms.numbers)
        uphill: Prediction = last_layer_of(self.potential).along_latents(atoms, -slopes)
        is_biased = (atoms.numbers > 1) | (atoms.numbers.max() == 1)

        # Row 0 is for the model's forces, and row 1 for the unscaled bias.
        magnitudes = np.linalg.norm(np.array([results.values[0]["forces"], uphill.forces]), axis=2)
        means = magnitudes[:, is_biased].mean(axis=1)
        if self._mean_magnitudes is not None:
            earlier = self._mean_magnitudes
            means = earlier + (means - earlier) / choices.averaging_steps
        self._mean_magnitudes = means
        mean_force, mean_bias = means

        strength = self._bias * mean_force / (mean_bias + choices.division_floor)
        cap = choices.largest_ratio * mean_bias + choices.division_floor
        weights = is_biased / np.maximum(magnitudes[1] / cap, 1)
        forces = strength * weights[:, None] * uphill.forces
        # Leaving atoms out gives a net force, which would only drag the whole along.
        forces[is_biased] -= forces[is_biased].mean(axis=0)
        stress = None if uphill.stress is None else strength * uphill.stress
        return {"forces": forces, "stress": stress}


def last_layer_of(potential: Potential) -> LastLayer:
    """Return the potential whose latents the bias differentiates: an ensemble's first member.

    Raise `InputError` if its latents have no gradient.
    """
    network = getattr(potential, "members", [potential])[0]
    if not isinstance(network, LastLayer):
        raise InputError(
            f"bias needs the gradient of the latents, which {type(network).__name__} lacks"
        )
    return network
