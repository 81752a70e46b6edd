"""The model file: a zip of one JSON header and NumPy arrays. Nothing in it is ever run."""

from __future__ import annotations

import io
import json
import math
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ase_uq.arrays import prefixed, under
from ase_uq.calibration import Calibration
from ase_uq.conformal.settings import Settings
from ase_uq.errors import InputError, MissingPackageError, ModelFileError
from ase_uq.files import PathLike, replacing
from ase_uq.potentials.backends import packed, unpacked
from ase_uq.potentials.base import Potential, Supplied

FORMAT = "ase-uq model"
FORMAT_VERSION = 1
HEADER = "header.json"
MAX_BYTES = 8 * 2**30


@dataclass(frozen=True)
class Model:
    """Everything that a model file holds."""

    potential: Potential
    settings: Settings
    calibration: Calibration | None


def write_model(path: PathLike, model: Model) -> None:
    """Write the file atomically."""
    potential, weights = packed(model.potential)
    header: dict[str, Any] = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "settings": vars(model.settings),
        "calibration": None,
        "potential": potential,
    }
    arrays = prefixed("potential", weights)
    if model.calibration is not None:
        header["calibration"], calibration = model.calibration.state()
        arrays |= prefixed("calibration", calibration)
    # Stored uncompressed with a fixed date, so that one model always gives the same bytes.
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        archive.writestr(zipfile.ZipInfo(HEADER), json.dumps(header))
        for name, values in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, values, allow_pickle=False)


def read_model(path: PathLike, supplied: Supplied) -> Model:
    """Read a file of this or any earlier format version."""
    with Path(path).expanduser().open("rb") as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                return _unpack(archive, Path(path).expanduser().stat().st_size, supplied)
        except ModelFileError as error:
            raise ModelFileError(f"{path} {error}") from None
        except MissingPackageError:
            raise
        except Exception as error:  # damage can show as any error, in zipfile, NumPy or a backend
            cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            raise ModelFileError(f"{path} is damaged, or is not a model file ({cause})") from error


def is_model_file(path: PathLike) -> bool:
    """Tell a model file from a data file by its name or its contents."""
    if Path(path).suffix == ".uq":
        return True
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return HEADER in archive.namelist()


def _unpack(archive: zipfile.ZipFile, file_size: int, supplied: Supplied) -> Model:
    size = sum(member.file_size for member in archive.infolist())
    if size > min(MAX_BYTES, 2**26 + 20 * file_size):
        raise ModelFileError(f"would unpack to {size / 2**20:,.0f} MiB, too large for its kind")
    header = json.loads(archive.read(HEADER))
    if header["format"] != FORMAT or header["format_version"] < 1:
        raise ValueError("unknown format")
    if header["format_version"] > FORMAT_VERSION:
        raise ModelFileError(
            f"was written by a newer ase-uq (format version {header['format_version']}); "
            f"this one reads up to version {FORMAT_VERSION}, so upgrade it"
        )
    arrays = {
        name.removesuffix(".npy"): _array(archive.read(name))
        for name in archive.namelist()
        if name != HEADER
    }
    potential = unpacked(header["potential"], under("potential", arrays), supplied)
    settings, calibration = Settings(**header["settings"]), None
    if header["calibration"] is not None:
        calibration = Calibration.from_state(
            header["calibration"], under("calibration", arrays), supplied
        )
        if calibration.reference.fingerprint != potential.fingerprint:
            raise ValueError("its calibration belongs to other weights")
        calibration.quantiles(potential, settings).check()
    return Model(potential, settings, calibration)


def _array(content: bytes) -> np.ndarray:
    """Read one .npy, but only once its stated shape is known to fit its size."""
    stream = io.BytesIO(content)
    np.lib.format.read_magic(stream)
    shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    if math.prod(shape) * dtype.itemsize != len(content) - stream.tell():
        raise ValueError("an array's size does not match its shape")
    return np.load(io.BytesIO(content), allow_pickle=False)
