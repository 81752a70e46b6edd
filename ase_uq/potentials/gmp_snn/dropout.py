"""`DropoutPotential`: the built-in potential with Monte Carlo dropout as its error scale.

A mask is one random choice of hidden units to drop. The error bars are proportional to the error
scale, which here is the spread of the predictions over several masks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.errors import InputError, NotFittedError
from ase_uq.gmp.descriptor import GMPDescriptor
from ase_uq.potentials.base import Deviations, disagreement
from ase_uq.potentials.gmp_snn.model import GMPModel
from ase_uq.potentials.gmp_snn.potential import GMPPotential
from ase_uq.potentials.gmp_snn.predicting import predictions
from ase_uq.potentials.training.batches import TrainingBatch
from ase_uq.potentials.training.budget import Budget
from ase_uq.storage.arrays import checked


class DropoutPotential(GMPPotential):
    """A GMP network trained with dropout, with the spread over some masks as the error scale.

    Results come from the whole network. The ``samples`` masks are fixed and shared by all atoms, so
    that the bars are invariant and repeatable. ``rate`` is the share of the hidden units that a
    mask drops. The other arguments are those of `GMPPotential`.
    """

    backend = "dropout"
    deviation_properties = ("energy_deviation", "force_deviation")

    def __init__(
        self,
        descriptor: GMPDescriptor | None = None,
        *,
        hidden: Sequence[int] = (64, 64, 64),
        reference_energies: Mapping[str, float] | None = None,
        seed: int = 0,
        rate: float = 0.2,
        samples: int = 4,
        size: str = "standard",
        fixed_features: bool = False,
        message_layers: int = 0,
        charges: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(
            descriptor,
            hidden=hidden,
            reference_energies=reference_energies,
            seed=seed,
            size=size,
            fixed_features=fixed_features,
            message_layers=message_layers,
            charges=charges,
        )
        if not 0 < rate < 1 or samples not in range(2, 1001):
            raise InputError("rate must lie between 0 and 1, and samples from 2 to 1000")
        self._dropout = float(rate)
        self.samples = int(samples)

    def deviations(self, atoms: Atoms) -> Deviations:
        """Return the standard deviations of the energy and the forces over the masks."""
        if not self.trained:
            raise NotFittedError("this DropoutPotential is not trained yet; call fit first")
        pairs = self._neighbors.pairs(atoms)
        return disagreement(
            [predictions(model, [atoms], pairs)[0] for model in self._masked_models]
        )

    def _finish_fit(
        self, model: GMPModel, structures: Sequence[TrainingBatch], budget: Budget
    ) -> None:
        """Draw the masks for the network that was just trained."""
        draws = np.random.default_rng(self.seed).random((self.samples, sum(self.hidden)))
        self._restore(model, {"masks": draws >= self._dropout})

    def _restore(self, model: GMPModel, arrays: dict[str, np.ndarray]) -> None:
        """Take a model and its masks, and build one copy of the model for each mask."""
        self._masks = checked(arrays, "masks", (self.samples, sum(self.hidden)), "b")
        first, *later = model.weights.layers
        self._masked_models = []
        for mask in self._masks / (1 - self._dropout):
            factors = np.split(mask, np.cumsum(self.hidden)[:-1])
            # Dropping a unit zeroes its row in the next layer. The last row is the bias, and stays.
            layers = [
                np.r_[factor, 1][:, None] * layer
                for factor, layer in zip(factors, later, strict=True)
            ]
            weights = replace(model.weights, layers=(first, *layers))
            self._masked_models.append(replace(model, weights=weights))
        self._adopt(model)

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"rate": self._dropout, "samples": self.samples}

    def _arrays(self) -> dict[str, np.ndarray]:
        return super()._arrays() | {"masks": self._masks}
