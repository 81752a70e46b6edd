"""`IBUQPotential`: the built-in potential with information-bottleneck uncertainty (IB-UQ).

Each atom's code, a short vector that holds its energy, passes a gate that mixes in more noise the
less the atom resembles the training data. `bottleneck` trains that gate with torch, and `gate`
evaluates it with NumPy.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Self

import numpy as np
from ase import Atoms

from ase_uq.data.labels import training_examples
from ase_uq.errors import InputError
from ase_uq.gmp.descriptor import GMPDescriptor
from ase_uq.potentials.base import Deviations
from ase_uq.potentials.gmp_snn.gate import Gate
from ase_uq.potentials.gmp_snn.model import GMPModel
from ase_uq.potentials.gmp_snn.potential import GMPPotential
from ase_uq.potentials.training.batches import TrainingBatch
from ase_uq.potentials.training.budget import Budget
from ase_uq.storage.arrays import prefixed, under

BOTTLENECK_STEPS = 1000
"""The most steps that the bottleneck is trained for, after the network. It was set by hand."""


class IBUQPotential(GMPPotential):
    """IB-UQ (Guo et al., arXiv:2302.03271) on GMP features. It trains and wraps like its parent.

    Energy, forces and stress are those of the open gate: deterministic, smooth and conservative.
    The bottleneck's standard deviation sets the relative size of the error bars. A calculator also
    gives it raw, as ``energy_deviation`` and ``force_deviation``, and each atom's ``confidence``.

    Parameters
    ----------
    beta
        The weight of the penalty on the information that passes the gate.
    tau
        The penalty acts on features with this many times the variance seen for the element.
    latent_size
        The size of each atom's code.
    """

    backend = "ibuq"
    deviation_properties = ("energy_deviation", "force_deviation", "confidence")
    # Its gate is fitted to the bare network, which has neither a state nor a long range.
    learns_states = False
    # The share of a time limit that trains the network. The rest is for the bottleneck.
    _network_share = 0.85

    def __init__(
        self,
        descriptor: GMPDescriptor | None = None,
        *,
        hidden: Sequence[int] = (64, 64, 64),
        reference_energies: Mapping[str, float] | None = None,
        seed: int = 0,
        beta: float = 0.3,
        tau: float = 16.0,
        latent_size: int = 8,
        size: str = "standard",
        fixed_features: bool = False,
        message_layers: int = 0,
        charges: Mapping[str, float] | None = None,
    ) -> None:
        if charges:
            raise InputError("IB-UQ has no long-range electrostatics; use GMPPotential")
        super().__init__(
            descriptor,
            hidden=hidden,
            reference_energies=reference_energies,
            seed=seed,
            size=size,
            fixed_features=fixed_features,
            message_layers=message_layers,
            charges={},
        )
        for name, value, lowest in (("beta", beta, 0), ("tau", tau, 1)):
            if not isinstance(value, Real) or not lowest <= value <= 1e6:
                raise InputError(f"{name} must be a number from {lowest} to 1e6, not {value!r}")
        if latent_size not in range(2, 257):
            raise InputError(f"latent_size must be a whole number from 2 to 256, not {latent_size}")
        self.beta = float(beta)
        self.tau = float(tau)
        self.latent_size = int(latent_size)

    @classmethod
    def from_gmp(cls, potential: GMPPotential, training: Iterable[Atoms], **settings: Any) -> Self:
        """Add a bottleneck to a trained potential, given the frames that it was trained on."""
        model = potential.model
        if model.has_ions:
            raise InputError("IB-UQ takes no potential with several states or with a long range")
        cutoff = potential.descriptor.cutoff
        arguments = GMPPotential._arguments(potential)
        arguments["descriptor"] = potential.descriptor
        new = cls(**(arguments | settings))
        examples = training_examples(training).values()
        structures = [TrainingBatch.of(example, cutoff) for example in examples]
        for name in ("training_keys", "electronic_state", "level_of_theory", "ignores_stress"):
            setattr(new, name, getattr(potential, name))
        new._finish_fit(model, structures, Budget(BOTTLENECK_STEPS, None, None))
        return new

    def deviations(self, atoms: Atoms) -> Deviations:
        """Return the bottleneck's standard deviations and confidences for one structure."""
        return self._gate.deviations(atoms.numbers, self._neighbors.pairs(atoms))

    def _finish_fit(
        self, model: GMPModel, structures: Sequence[TrainingBatch], budget: Budget
    ) -> None:
        """Train the bottleneck on top of the network that was just trained."""
        from ase_uq.potentials.gmp_snn.bottleneck import TrainedBottleneck

        budget.max_steps = min(budget.max_steps or BOTTLENECK_STEPS, BOTTLENECK_STEPS)
        bottleneck = TrainedBottleneck(model, self.latent_size, self.tau, self.seed)
        bottleneck.prepare(model, structures)
        try:
            bottleneck.train(model, structures, self.beta, budget)
        finally:  # an interrupted bottleneck is rough, but calibration still makes its bars valid
            self._gate = Gate(model, bottleneck.arrays())
            self._adopt(model)

    def _arguments(self) -> dict[str, Any]:
        added = {"beta": self.beta, "tau": self.tau, "latent_size": self.latent_size}
        return super()._arguments() | added

    def _arrays(self) -> dict[str, np.ndarray]:
        return super()._arrays() | prefixed("gate", self._gate.arrays)

    def _restore(self, model: GMPModel, arrays: dict[str, np.ndarray]) -> None:
        self._gate = Gate(model, under("gate", arrays))
        self._adopt(model)
