"""The container format of saved models: a zip file of one JSON header and NumPy arrays.

Nothing is pickled, so opening a file never runs code from it. This module knows only the
container. Its callers decide what the header and the arrays mean.
"""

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
"""The name of the JSON header within the zip file."""

T = TypeVar("T")


@dataclass(frozen=True)
class UnpackingLimits:
    """Limits that keep a damaged or hostile file from filling the memory. All were set by hand."""

    total_bytes: int = 8 * 2**30
    """No archive may unpack to more than this."""
    compression_ratio: int = 20
    """Nor may it unpack to more than this many times its file size, plus ``allowance_bytes``."""
    allowance_bytes: int = 2**26
    """An archive may unpack to this size however small its file is."""
    header_bytes: int = 2**26
    """How much of a header is read to find out what kind of file it belongs to."""


LIMITS = UnpackingLimits()


@dataclass(frozen=True)
class Archive:
    """Reads and writes one kind of file, such as a model file."""

    kind: str
    """The name of the format, which is stored in the header."""
    version: int
    """The format version that is written. Files of this version or an older one can be read."""
    suffix: str = ".uq"
    """The usual suffix of such a file."""

    def check_replaceable(self, path: PathLike) -> None:
        """Raise `InputError` if a file of another kind is at this path."""
        file = Path(path).expanduser()
        if file.exists() and not (file.is_file() and self._is_of_this_kind(file)):
            raise InputError(f"{path} exists, and is no {self.kind} file; choose another name")

    def _is_of_this_kind(self, file: Path) -> bool:
        """Judge by the header. A file without a readable one counts if empty or of this suffix."""
        try:
            with zipfile.ZipFile(file) as archive, archive.open(HEADER) as header:
                return json.loads(header.read(LIMITS.header_bytes))["format"] == self.kind
        except (zipfile.BadZipFile, KeyError, TypeError, ValueError):
            return file.suffix == self.suffix or not file.stat().st_size

    def write(
        self, path: PathLike, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
    ) -> None:
        """Write the file atomically. It replaces only a file of the same kind."""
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
                    return build(*self._read_contents(archive, file.stat().st_size))
            except ModelFileError as error:
                raise ModelFileError(f"{path} {error}", fault=error.fault) from None
            except MissingPackageError:
                raise
            except Exception as error:  # damage can show as any error, in any library
                has_plain_message = isinstance(error, InputError)
                cause = error if has_plain_message else f"{type(error).__name__}: {error}"
                fault = f"is damaged, or is not a model file ({cause})"
                raise ModelFileError(f"{path} {fault}", fault=fault) from error

    def _read_contents(
        self, archive: zipfile.ZipFile, file_size: int
    ) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the header and the arrays, after checking the size, the kind and the version."""
        size = sum(member.file_size for member in archive.infolist())
        size_limit = LIMITS.allowance_bytes + LIMITS.compression_ratio * file_size
        if size > min(LIMITS.total_bytes, size_limit):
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
        arrays = {name.removesuffix(".npy"): _read_array(archive.read(name)) for name in names}
        return header, arrays


def _read_array(content: bytes) -> np.ndarray:
    """Read one .npy, but only once its stated shape is known to fit its size."""
    stream = io.BytesIO(content)
    np.lib.format.read_magic(stream)
    shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    if math.prod(shape) * dtype.itemsize != len(content) - stream.tell():
        raise ValueError("an array's size does not match its shape")
    return np.load(io.BytesIO(content), allow_pickle=False)
