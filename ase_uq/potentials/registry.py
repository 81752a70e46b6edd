"""The potentials that a model file can hold."""

from __future__ import annotations

import copy
from importlib import import_module
from typing import Any

import numpy as np

from ase_uq.errors import ModelFileError
from ase_uq.potentials.base import Potential, State, Supplied

BACKENDS = {
    "gmp": ("ase_uq.potentials.gmp_snn.potential", "GMPPotential"),
    "ibuq": ("ase_uq.potentials.gmp_snn.ibuq", "IBUQPotential"),
    "ensemble": ("ase_uq.potentials.combined.ensemble", "EnsemblePotential"),
    "dropout": ("ase_uq.potentials.gmp_snn.dropout", "DropoutPotential"),
    "gemnet-oc": ("ase_uq.potentials.pretrained.gemnet.potential", "GemNetOCPotential"),
    "calculator": ("ase_uq.potentials.pretrained.calculator", "CalculatorPotential"),
}
"""By name, as (module, class). A file can make nothing else be imported."""


def packed(potential: Potential) -> State:
    """Return the potential's state, with the name of its backend."""
    settings, arrays = potential.state()
    return {"backend": potential.backend, "settings": settings}, arrays


def unpacked(
    header: dict[str, Any], arrays: dict[str, np.ndarray], supplied: Supplied
) -> Potential:
    """Rebuild a potential from what `packed` gave."""
    if header["backend"] not in BACKENDS:
        raise ModelFileError(f"needs a newer ase-uq, with the backend {header['backend']!r}")
    return backend(header["backend"]).from_state(header["settings"], arrays, supplied)


def backend(name: str) -> Any:
    """Return the class of one of the `BACKENDS`."""
    module, attribute = BACKENDS[name]
    return getattr(import_module(module), attribute)


def rebuilt(potential: Potential) -> Potential:
    """Return a copy of the potential, as saving and loading would give it."""
    return unpacked(*copy.deepcopy(packed(potential)), potential.supplied())
