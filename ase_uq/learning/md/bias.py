"""Forces that pull MD towards the unknown (van der Oord et al., arXiv:2210.04225)."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import InputError
from ase_uq.potentials.base import LastLayer, Potential, Prediction
from ase_uq.uncertainty.results import Results

MEMORY = 100
"""Steps that the sizes of the forces are averaged over."""
STRONGEST = 3.0
"""No atom's bias is over this many times the usual one."""


class BiasedCalculator(UncertainCalculator):
    """Its forces and stress also climb the atoms' Mahalanobis distances from the training set.

    The guard and the trajectory get the model's own results. The bias does work, so it needs a
    thermostat. Hydrogen gets none, because its bonds would take it all.
    """

    _bias = 0.0
    _sizes: np.ndarray | None = None
    _latest: tuple[Results, dict[str, Any]] | None = None

    @classmethod
    def around(cls, calculator: UncertainCalculator, bias: float) -> Self:
        own = cls.of(calculator.model)
        own._bias = bias
        return own

    def get_property(
        self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True
    ) -> Any:
        value = super().get_property(name, atoms, allow_calculation)
        if name not in ("forces", "stress") or value is None:
            return value
        results = self.results_of(atoms)
        if self._latest is None or self._latest[0] is not results:
            self._latest = results, self._pull(results)
        return value + self._latest[1][name]

    def _pull(self, results: Results) -> dict[str, Any]:
        atoms = results.frames[0]
        signals = results.bars.signals
        slopes = signals.training.space.atom_slopes(signals.latents, atoms.numbers)
        own: Prediction = differentiable(self.potential).along_latents(atoms, -slopes)
        heavy = (atoms.numbers > 1) | (atoms.numbers.max() == 1)
        lengths = np.linalg.norm(np.array([results.values[0]["forces"], own.forces]), axis=2)
        sizes = lengths[:, heavy].mean(axis=1)
        if self._sizes is not None:
            sizes = self._sizes + (sizes - self._sizes) / MEMORY
        self._sizes, strength = sizes, self._bias * sizes[0] / (sizes[1] + 1e-6)
        shares = heavy / np.maximum(lengths[1] / (STRONGEST * sizes[1] + 1e-6), 1)
        forces = strength * shares[:, None] * own.forces
        # Leaving atoms out gives a net force, which would only drag the whole along.
        forces[heavy] -= forces[heavy].mean(axis=0)
        return {"forces": forces, "stress": None if own.stress is None else strength * own.stress}


def differentiable(potential: Potential) -> LastLayer:
    """Return what gives the potential's latents, or raise `InputError` if they have no gradient."""
    own = getattr(potential, "members", [potential])[0]
    if not isinstance(own, LastLayer):
        raise InputError(
            f"bias needs the gradient of the latents, which {type(own).__name__} lacks"
        )
    return own
