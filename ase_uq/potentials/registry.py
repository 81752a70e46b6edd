"""Saving and loading potentials by the name of their backend.

A model file stores that name beside the potential's state, and this module finds the class again.
Defining a subclass of `Potential` registers it. A package whose backend should be found without an
import lists it in the entry-point group ``ase_uq.backends``.
"""

from __future__ import annotations

import json
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

import numpy as np

from ase_uq.errors import InputError, ModelFileError
from ase_uq.potentials.base import USER_BACKENDS, Potential, State, Supplied

BUILT_IN = {
    "gmp": ("ase_uq.potentials.gmp_snn.potential", "GMPPotential"),
    "ibuq": ("ase_uq.potentials.gmp_snn.ibuq", "IBUQPotential"),
    "ensemble": ("ase_uq.potentials.combined.ensemble", "EnsemblePotential"),
    "corrected": ("ase_uq.potentials.adapted.corrected", "CorrectedPotential"),
    "tuned": ("ase_uq.potentials.adapted.tuned", "TunedPotential"),
    "dropout": ("ase_uq.potentials.gmp_snn.dropout", "DropoutPotential"),
    "gemnet-oc": ("ase_uq.potentials.pretrained.gemnet.potential", "GemNetOCPotential"),
    "calculator": ("ase_uq.potentials.pretrained.calculator", "CalculatorPotential"),
}
"""The module and the class of each backend in this package. They are imported on first use."""
ENTRY_POINTS = "ase_uq.backends"
"""The entry-point group in which other packages list their backends."""


def packed(potential: Potential) -> State:
    """Return the potential's state, with the name of its backend."""
    settings, arrays = potential.state()
    return {"backend": _name_of(type(potential)), "settings": settings}, arrays


def unpacked(
    header: dict[str, Any], arrays: dict[str, np.ndarray], supplied: Supplied
) -> Potential:
    """Rebuild a potential from what `packed` gave."""
    return backend(header["backend"]).from_state(header["settings"], arrays, supplied)


def backend(name: str) -> Any:
    """Return the class of this name. Only registered modules are imported, whatever a file says."""
    if name in BUILT_IN:
        module, attribute = BUILT_IN[name]
        return getattr(import_module(module), attribute)
    if name in USER_BACKENDS:
        return USER_BACKENDS[name]
    for entry in entry_points(group=ENTRY_POINTS, name=name):
        return entry.load()
    raise ModelFileError(
        f"needs the backend {name!r:.60}. Import the module that defines it, or upgrade ase-uq"
    )


def rebuilt(potential: Potential) -> Potential:
    """Return a copy of the potential, as saving and loading would give it."""
    header, arrays = packed(potential)
    arrays = {name: np.array(values) for name, values in arrays.items()}
    return unpacked(json.loads(json.dumps(header)), arrays, potential.supplied())


def _name_of(kind: type[Potential]) -> str:
    """Return the backend name to save a class under, and register it if it is the user's.

    A subclass is refused if it has a new constructor but inherits the way that it is saved.
    """
    name = vars(kind).get("backend")
    if BUILT_IN.get(name or "") == (kind.__module__, kind.__name__):
        return str(name)
    for base in kind.__mro__:
        if {"state", "from_state", "_arguments"} & vars(base).keys():
            break
        if "__init__" in vars(base):
            raise InputError(
                f"cannot save a {kind.__name__}: it has an __init__ of its own, so it needs its "
                "own state and from_state too"
            )
    if not name or name in BUILT_IN:
        name = kind.__name__
    USER_BACKENDS[name] = kind  # if two classes share a name, the one being saved wins
    return name
