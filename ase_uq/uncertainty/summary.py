"""A short description of a model, as ``ase-uq info`` prints it."""

from __future__ import annotations

from typing import Any

from ase.data import chemical_symbols

from ase_uq.uncertainty.model import CalibratedModel


def summarise_model(model: CalibratedModel) -> dict[str, Any]:
    """Return a model's potential, elements, settings and calibration size, in JSON types."""
    elements = model.potential.elements
    if not elements and model.calibrated:
        elements = model.calibration.training.space.elements
    summary: dict[str, Any] = {
        "potential": type(model.potential).__name__,
        "elements": [chemical_symbols[number] for number in sorted(elements or ())],
        "calibrated": model.calibrated,
        **vars(model.settings),
    }
    summary |= model.potential.optional_parts()
    if not model.calibrated:
        # These tell of any Pulay stress in the labels that it was trained on.
        notes = model.potential.pulay.notes
        return summary | {"note": notes} if notes else summary
    calibration = model.calibration
    summary |= {
        "scale": calibration.method,
        # These are the structures that distances are measured from, usually the training set.
        "reference_structures": len(calibration.training.keys),
        "calibration_structures": len(calibration.errors),
        "force_bars": model.quantiles().has_forces,
        "latent_distance_cutoff": model.quantiles().distance,
    }
    if calibration.caveats:
        summary["note"] = calibration.caveats
    return summary
