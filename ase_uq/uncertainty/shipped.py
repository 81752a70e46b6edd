"""Opening the calibrations that ship with the package.

They give some pretrained potentials error bars without any labels from the user.
benchmarks/fit_pretrained.py makes them.

`PACKAGED` lists their names. ``supplied`` holds what the user gives for opening one, such as a
device or a loaded calculator.
"""

from __future__ import annotations

from pathlib import Path

from ase_uq.errors import InputError, ModelFileError
from ase_uq.potentials.base import Supplied
from ase_uq.potentials.pretrained.presets import PACKAGED, PRESETS
from ase_uq.storage.files import PathLike
from ase_uq.uncertainty.file import read_model
from ase_uq.uncertainty.model import CalibratedModel

FOLDER = Path(__file__).with_name("calibrations")
"""The folder that holds one model file for each pretrained potential."""


def is_shipped(model: PathLike) -> bool:
    """Tell whether this is the name of a shipped model, and not of an existing file."""
    return str(model) in PACKAGED and not Path(model).is_file()


def shipped_model(name: str, supplied: Supplied) -> CalibratedModel:
    """Return a pretrained model with its bars. Weights that were not calibrated are refused."""
    if name not in PACKAGED:
        raise InputError(
            f"bars without labels exist for {' and '.join(map(repr, PACKAGED))}, not for {name!r}. "
            "Wrap any other model in CalculatorPotential, and calibrate it on your own labels"
        )
    try:
        return read_model(FOLDER / f"{name}.uq", supplied)
    except ModelFileError as error:
        raise ModelFileError(
            f"the bars of {name!r} hold only for the weights {PRESETS[name].weights}: "
            f"it {error.fault}. "
            "Wrap other weights in CalculatorPotential, and calibrate them on your own labels"
        ) from None
