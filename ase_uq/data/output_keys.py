"""Writing a model's predictions and error bars into a frame without overwriting the user's data.

Predictions go under ``predicted_energy`` and the like, so that they are never taken for labels.
"""

from __future__ import annotations

import warnings

from ase import Atoms

from ase_uq.data.keys import label_keys
from ase_uq.data.labels import is_prediction, with_results
from ase_uq.data.properties import ADDED_PROPERTIES
from ase_uq.errors import AseUqWarning

_PREDICTED_KEYS = {name: f"predicted_{name}" for name in ("energy", "forces", "stress")}
_CLASH_PREFIX = "ase_uq_"
"""This is put before the name of an output if the user's frame already has that name."""


def drop_output_keys(atoms: Atoms) -> None:
    """Remove an earlier model's bars and predictions from ``info`` and ``arrays``, in place."""
    present = {*atoms.info, *atoms.arrays}
    # A frame that this package wrote has both of these. In any other, the keys are the user's.
    for marker in ("predicted_energy", "novelty"):
        if marker not in present and _CLASH_PREFIX + marker not in present:
            return
    for name in (*ADDED_PROPERTIES, *_PREDICTED_KEYS.values()):
        key = _CLASH_PREFIX + name if _CLASH_PREFIX + name in present else name
        atoms.info.pop(key, None)
        atoms.arrays.pop(key, None)


def beside_labels(predicted: Atoms, original: Atoms) -> Atoms:
    """Return a copy of the original frame, with the error bars and predictions beside its labels.

    A frame without any labels also gets the predictions as its calculator's results.
    """
    results = predicted.calc.results
    labels = original.calc.results if original.calc else {}
    if is_prediction(original, labels.get("energy")):
        labels = {}
    frame = with_results(original, labels)
    drop_output_keys(frame)
    taken = {*frame.info, *frame.arrays}
    is_unlabelled = not (frame.calc or label_keys(frame) or taken & results.keys())
    is_in_ev = frame.info.get("energy_unit", "eV") == "eV"
    if is_unlabelled and is_in_ev and "predicted_energy" not in taken:
        frame = with_results(frame, results)
    added = {key: results[name] for name, key in _PREDICTED_KEYS.items() if name in results}
    stored = predicted.info | predicted.arrays
    added |= {key: value for key, value in stored.items() if key in ADDED_PROPERTIES}
    for name, value in added.items():
        holder = frame.arrays if name in (*predicted.arrays, "predicted_forces") else frame.info
        key = name
        if name in taken:
            key = _CLASH_PREFIX + name
            message = f"the input has its own {name}, so the model's is under {key}"
            warnings.warn(message, AseUqWarning, stacklevel=2)
        holder[key] = value
    return frame
