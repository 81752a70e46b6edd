"""Saved models: a zip of one JSON header and NumPy arrays. Nothing in it is ever run."""

from __future__ import annotations

import io
import json
import math
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ase_uq.errors import InputError, MissingPackageError, ModelFileError
from ase_uq.storage.files import PathLike, replacing

HEADER = "header.json"
MAX_BYTES = 8 * 2**30
MAX_HEADER_BYTES = 2**26
T = TypeVar("T")


@dataclass(frozen=True)
class Archive:
    """One kind of file, and the format version that is written today."""

    kind: str
    version: int
    suffix: str = ".uq"

    def check_replaceable(self, path: PathLike) -> None:
        """Raise `InputError` if a file of another kind is at this path."""
        file = Path(path).expanduser()
        if file.exists() and not (file.is_file() and self._is_own(file)):
            raise InputError(f"{path} exists, and is no {self.kind} file; choose another name")

    def _is_own(self, file: Path) -> bool:
        """The header tells the kind. Only the name can tell it of a file that is damaged."""
        try:
            with zipfile.ZipFile(file) as archive, archive.open(HEADER) as header:
                return json.loads(header.read(MAX_HEADER_BYTES))["format"] == self.kind
        except (zipfile.BadZipFile, KeyError, TypeError, ValueError):
            return file.suffix == self.suffix or not file.stat().st_size

    def write(
        self, path: PathLike, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
    ) -> None:
        """Write the file atomically. It replaces only a file of its own kind."""
        self.check_replaceable(path)
        text = json.dumps({"format": self.kind, "format_version": self.version, **header})
        # Stored uncompressed with a fixed date, so that one model always gives the same bytes.
        with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
            archive.writestr(zipfile.ZipInfo(HEADER), text)
            for name, values in arrays.items():
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    np.save(member, values, allow_pickle=False)

    def read(
        self, path: PathLike, build: Callable[[dict[str, Any], dict[str, np.ndarray]], T]
    ) -> T:
        """Return ``build(header, arrays)``. Whatever goes wrong is a `ModelFileError`."""
        file = Path(path).expanduser()
        with file.open("rb") as stream:
            try:
                with zipfile.ZipFile(stream) as archive:
                    return build(*self._contents(archive, file.stat().st_size))
            except ModelFileError as error:
                raise ModelFileError(f"{path} {error}", fault=error.fault) from None
            except MissingPackageError:
                raise
            except Exception as error:  # damage can show as any error, in any library
                plain = isinstance(error, InputError)
                cause = error if plain else f"{type(error).__name__}: {error}"
                fault = f"is damaged, or is not a model file ({cause})"
                raise ModelFileError(f"{path} {fault}", fault=fault) from error

    def _contents(
        self, archive: zipfile.ZipFile, file_size: int
    ) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        size = sum(member.file_size for member in archive.infolist())
        if size > min(MAX_BYTES, 2**26 + 20 * file_size):
            raise ModelFileError(f"would unpack to {size / 2**20:,.0f} MiB, too large for its kind")
        header = json.loads(archive.read(HEADER))
        if header["format"] != self.kind:
            raise ModelFileError(f"holds {header['format']!r:.60}, not {self.kind!r}")
        if header["format_version"] < 1:
            raise ValueError("unknown format")
        if header["format_version"] > self.version:
            raise ModelFileError(
                f"was written by a newer ase-uq (format version {header['format_version']}); "
                f"this one reads up to version {self.version}, so upgrade it"
            )
        names = [name for name in archive.namelist() if name != HEADER]
        return header, {name.removesuffix(".npy"): _array(archive.read(name)) for name in names}


def _array(content: bytes) -> np.ndarray:
    """Read one .npy, but only once its stated shape is known to fit its size."""
    stream = io.BytesIO(content)
    np.lib.format.read_magic(stream)
    shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    if math.prod(shape) * dtype.itemsize != len(content) - stream.tell():
        raise ValueError("an array's size does not match its shape")
    return np.load(io.BytesIO(content), allow_pickle=False)
