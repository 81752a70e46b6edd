"""Reading and writing the model file (``.uq``).

The file is a zip archive of a header and named arrays. It holds a potential, the settings of its
error bars, and its calibration. ``upgrade.py`` converts the contents of older formats.

``model.stored`` is the calibration that a model holds, even if its weights have changed since. A
potential is ``stored_whole`` if its saved state is known to determine all its results. Any other is
recognised by "probes": its predictions on a few structures, which the calibration keeps.
"""

from __future__ import annotations

import warnings
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ase_uq.errors import AseUqWarning, InputError, ModelFileError
from ase_uq.potentials.base import Supplied
from ase_uq.potentials.probes import faithful_copy
from ase_uq.potentials.registry import packed, unpacked
from ase_uq.storage.archive import HEADER, Archive
from ase_uq.storage.arrays import prefixed, under
from ase_uq.storage.files import PathLike
from ase_uq.uncertainty.calibration import Calibration
from ase_uq.uncertainty.model import CalibratedModel
from ase_uq.uncertainty.settings import Settings
from ase_uq.uncertainty.upgrade import upgraded

MODEL = Archive("ase-uq model", version=4)
"""The kind of archive that a model file is, with the present version of its format."""


def write_model(path: PathLike, model: CalibratedModel) -> None:
    """Write a model file atomically. A calibration for other weights is left out."""
    reason = model.why_no_bars() if model.stored else None
    if reason:
        message = f"{path} is saved without error bars ({reason}; call calibrate())"
        warnings.warn(message, AseUqWarning, stacklevel=3)
    potential, weights = packed(model.potential)
    header: dict[str, Any] = {
        "settings": vars(model.settings),
        "calibration": None,
        "potential": potential,
    }
    arrays = prefixed("potential", weights)
    # A calibration whose settings were changed is kept, since it still holds the energy offsets.
    calibration = model.matching_calibration()
    if not model.potential.stored_whole:
        # This refuses a potential that would predict otherwise after loading.
        faithful_copy(model.potential, calibration.probes if calibration else None)
    if calibration:
        header["calibration"], calibration_arrays = calibration.state()
        arrays |= prefixed("calibration", calibration_arrays)
    MODEL.write(path, header, arrays)


def read_model(path: PathLike, supplied: Supplied) -> CalibratedModel:
    """Read a model file of this or any earlier format version.

    ``supplied`` holds what a file cannot store, such as the ASE calculator that a potential wraps.
    """
    supplied = replace(supplied, folder=Path(path).expanduser().parent)
    model = MODEL.read(path, lambda header, arrays: _unpack(*upgraded(header, arrays), supplied))
    _refuse_unused_calculators(path, model, supplied)
    _refuse_other_weights(path, model)
    return model


def _refuse_unused_calculators(path: PathLike, model: CalibratedModel, supplied: Supplied) -> None:
    """Raise `InputError` if a built-in backend was given a calculator that it does not wrap."""
    # ``taken`` holds the ids of the calculators that went to the members of an ensemble.
    used = supplied.taken | set(map(id, model.potential.supplied().calculators))
    unused = [calculator for calculator in supplied.calculators if id(calculator) not in used]
    if unused and type(model.potential).__module__.startswith("ase_uq."):
        raise InputError(
            f"{path} wraps no {type(unused[0]).__name__}, so leave it out of calculator="
        )


def _refuse_other_weights(path: PathLike, model: CalibratedModel) -> None:
    """Raise `ModelFileError` if the potential does not repeat the calibration's predictions."""
    if not model.stored or not model.stored.probes:
        return
    difference = model.stored.probes.mismatch(model.potential)
    if difference:
        fault = (
            f"was calibrated for other weights or settings than this potential has: {difference}"
        )
        advice = "Load it with the same ones, or calibrate anew"
        raise ModelFileError(f"{path} {fault}. {advice}", fault=fault)


def is_model_file(path: PathLike) -> bool:
    """Tell a model file from a data file by its name or its contents."""
    if Path(path).suffix == ".uq":
        return True
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return HEADER in archive.namelist()


def _unpack(
    header: dict[str, Any], arrays: dict[str, np.ndarray], supplied: Supplied
) -> CalibratedModel:
    """Build the model from the contents of a file in the present format."""
    potential = unpacked(header["potential"], under("potential", arrays), supplied)
    settings = Settings(**header["settings"])
    calibration = None
    if header["calibration"] is not None:
        calibration = Calibration.from_state(
            header["calibration"], under("calibration", arrays), supplied
        )
        if calibration.training.fingerprint != potential.fingerprint:
            raise ValueError("its calibration belongs to other weights")
        calibration = replace(calibration, pulay=potential.pulay)
    model = CalibratedModel(potential, settings, calibration)
    if calibration and not model.changed_setting:
        calibration.check(potential, settings)
    return model
