"""The model file: a potential, the settings of its bars, and its calibration."""

from __future__ import annotations

import warnings
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ase_uq.errors import AseUqWarning
from ase_uq.model.calibration import Calibration
from ase_uq.model.model import CalibratedModel
from ase_uq.model.settings import Settings
from ase_uq.potentials.base import Supplied
from ase_uq.potentials.registry import packed, unpacked
from ase_uq.storage.archive import HEADER, Archive
from ase_uq.storage.arrays import prefixed, under
from ase_uq.storage.files import PathLike

MODEL = Archive("ase-uq model", version=1)


def write_model(path: PathLike, model: CalibratedModel) -> None:
    """Write the file atomically. A calibration for other weights is left out."""
    if model.stored and (reason := model.why_no_bars()):
        message = f"{path} is saved without error bars ({reason.removeprefix('no error bars: ')})"
        warnings.warn(message, AseUqWarning, stacklevel=3)
    potential, weights = packed(model.potential)
    header: dict[str, Any] = {
        "settings": vars(model.settings),
        "calibration": None,
        "potential": potential,
    }
    arrays = prefixed("potential", weights)
    if model.calibrated:
        header["calibration"], calibration = model.calibration.state()
        arrays |= prefixed("calibration", calibration)
    MODEL.write(path, header, arrays)


def read_model(path: PathLike, supplied: Supplied) -> CalibratedModel:
    """Read a file of this or any earlier format version."""
    supplied = replace(supplied, folder=Path(path).expanduser().parent)
    return MODEL.read(path, lambda header, arrays: _unpack(header, arrays, supplied))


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
    settings, calibration = Settings(**header["settings"]), None
    if header["calibration"] is not None:
        calibration = Calibration.from_state(
            header["calibration"], under("calibration", arrays), supplied
        )
        if calibration.training.fingerprint != potential.fingerprint:
            raise ValueError("its calibration belongs to other weights")
        calibration.check(potential, settings)
    return CalibratedModel(potential, settings, calibration)
