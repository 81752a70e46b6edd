"""The model file: a potential, the settings of its bars, and its calibration."""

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


def write_model(path: PathLike, model: CalibratedModel) -> None:
    """Write the file atomically. A calibration for other weights is left out."""
    if model.stored and (reason := model.why_no_bars()):
        message = f"{path} is saved without error bars ({reason}; call calibrate())"
        warnings.warn(message, AseUqWarning, stacklevel=3)
    potential, weights = packed(model.potential)
    header: dict[str, Any] = {
        "settings": vars(model.settings),
        "calibration": None,
        "potential": potential,
    }
    arrays = prefixed("potential", weights)
    # One that only waits for its settings to come back still holds the energy offsets.
    own = model.own_calibration()
    if not model.potential.stored_whole:
        faithful_copy(model.potential, own.probes if own else None)
    if own:
        header["calibration"], calibration = own.state()
        arrays |= prefixed("calibration", calibration)
    MODEL.write(path, header, arrays)


def read_model(path: PathLike, supplied: Supplied) -> CalibratedModel:
    """Read a file of this or any earlier format version."""
    supplied = replace(supplied, folder=Path(path).expanduser().parent)
    model = MODEL.read(path, lambda header, arrays: _unpack(*upgraded(header, arrays), supplied))
    used = supplied.taken | set(map(id, model.potential.supplied().calculators))
    unused = [own for own in supplied.calculators if id(own) not in used]
    if unused and type(model.potential).__module__.startswith("ase_uq."):
        raise InputError(
            f"{path} wraps no {type(unused[0]).__name__}, so leave it out of calculator="
        )
    probes = model.stored and model.stored.probes
    if probes and (difference := probes.mismatch(model.potential)):
        fault = (
            f"was calibrated for other weights or settings than this potential has: {difference}"
        )
        advice = "Load it with the same ones, or calibrate anew"
        raise ModelFileError(f"{path} {fault}. {advice}", fault=fault)
    return model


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
