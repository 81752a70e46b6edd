"""Opening the calibrations that ship with the package.

They give some pretrained potentials error bars without any labels from the user.
benchmarks/fit_pretrained.py makes them.

``supplied`` holds what the user gives for opening one, such as a device or a loaded calculator.
"""

from __future__ import annotations

from pathlib import Path

from ase_uq.errors import InputError, ModelFileError
from ase_uq.potentials.base import Supplied
from ase_uq.potentials.pretrained.calculator import CalculatorPotential
from ase_uq.potentials.pretrained.presets import PACKAGED
from ase_uq.storage.files import PathLike
from ase_uq.uncertainty.file import read_model
from ase_uq.uncertainty.model import CalibratedModel

FOLDER = Path(__file__).with_name("calibrations")
"""The folder that holds one model file for each pretrained potential."""
SHIPPED = ("chgnet", "sevennet", "sevennet-l3i5")
"""Their names. There are no data to calibrate the other packaged model, which gives r²SCAN."""


def is_shipped(model: PathLike) -> bool:
    """Tell whether this is the name of a shipped model, and not of an existing file."""
    return str(model) in PACKAGED and not Path(model).is_file()


def shipped_model(name: str, supplied: Supplied) -> CalibratedModel:
    """Return a pretrained model with its bars. Weights that were not calibrated are refused."""
    if name not in SHIPPED:
        advice = "Wrap any other model in CalculatorPotential, and calibrate it on your own labels"
        if name in PACKAGED:
            advice = f"Tune it on your own labels, with train(data, base={name!r}) or --base"
        raise InputError(
            f"bars without labels exist for {', '.join(map(repr, SHIPPED))}, not for {name!r}. "
            f"{advice}"
        )
    try:
        model = read_model(FOLDER / f"{name}.uq", supplied)
    except ModelFileError as error:
        raise ModelFileError(
            f"the bars of {name!r} hold only for the weights {PACKAGED[name].weights}: "
            f"it {error.fault}. "
            "Wrap other weights in CalculatorPotential, and calibrate them on your own labels"
        ) from None
    if isinstance(model.potential, CalculatorPotential):
        model.potential.packaged_name = name  # also if the user has supplied these weights
    return model
