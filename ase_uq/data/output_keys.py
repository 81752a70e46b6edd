"""The keys that ase-uq writes into a frame, told apart from the user's own."""

from __future__ import annotations

import warnings

from ase import Atoms

from ase_uq.data.keys import label_keys
from ase_uq.data.labels import is_prediction, with_results
from ase_uq.data.properties import OWN_PROPERTIES
from ase_uq.errors import AseUqWarning

_PREDICTED = {name: f"predicted_{name}" for name in ("energy", "forces", "stress")}
_ASIDE = "ase_uq_"
"""Put before a name that the user has taken."""


def drop_output_keys(atoms: Atoms) -> None:
    """Remove an earlier model's bars and predictions from ``info`` and ``arrays``, in place."""
    present = {*atoms.info, *atoms.arrays}
    if not all({name, _ASIDE + name} & present for name in ("predicted_energy", "novelty")):
        return
    for name in (*OWN_PROPERTIES, *_PREDICTED.values()):
        for holder in (atoms.info, atoms.arrays):
            holder.pop(_ASIDE + name if _ASIDE + name in present else name, None)


def beside_labels(predicted: Atoms, original: Atoms) -> Atoms:
    """Return the original with bars and ``predicted_`` keys, and the results if it had none."""
    results = predicted.calc.results
    own = original.calc.results if original.calc else {}
    frame = with_results(original, {} if is_prediction(original, own.get("energy")) else own)
    drop_output_keys(frame)
    taken = {*frame.info, *frame.arrays}
    bare = not (frame.calc or label_keys(frame) or taken & results.keys())
    if bare and frame.info.get("energy_unit", "eV") == "eV" and "predicted_energy" not in taken:
        frame = with_results(frame, results)
    added = {key: results[name] for name, key in _PREDICTED.items() if name in results}
    added |= {k: v for k, v in (predicted.info | predicted.arrays).items() if k in OWN_PROPERTIES}
    for name, value in added.items():
        holder = frame.arrays if name in (*predicted.arrays, "predicted_forces") else frame.info
        if name in taken:
            message = f"the input has its own {name}, so the model's is under {_ASIDE}{name}"
            warnings.warn(message, AseUqWarning, stacklevel=2)
        holder[_ASIDE * (name in taken) + name] = value
    return frame
