"""The potentials that a model file can hold, by name.

Defining a subclass of `Potential` registers it. A package that wants its own found without an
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
"""As (module, class), imported on use."""
ENTRY_POINTS = "ase_uq.backends"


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
    """Return the class of this name. A file can make nothing be imported that is not registered."""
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
    name = name if name and name not in BUILT_IN else kind.__name__
    USER_BACKENDS[name] = kind  # of two classes with one name, the one in use
    return name
