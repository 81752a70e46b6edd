"""The codes whose inputs can be the oracle, and telling which of them a file is for."""

from __future__ import annotations

from pathlib import Path

from ase_uq.errors import InputError
from ase_uq.reference.inputs.base import DFTInput, text_if_any
from ase_uq.reference.inputs.cp2k import CP2KInput
from ase_uq.reference.inputs.espresso import EspressoInput
from ase_uq.reference.inputs.gaussian import GaussianInput
from ase_uq.reference.inputs.orca import OrcaInput
from ase_uq.reference.inputs.vasp import VaspInput
from ase_uq.storage.files import PathLike

CODES: tuple[type[DFTInput], ...] = (EspressoInput, CP2KInput, VaspInput, OrcaInput, GaussianInput)
"""A file is taken for an input of the first of these that recognises it."""
LARGEST_INPUT = 20_000_000
"""Bytes. A larger file is no input, and is not read."""
SNIFFED_BYTES = 4096
"""A file with a zero among this many of its first bytes is binary, as a model is."""


def may_be_input(path: PathLike) -> bool:
    """Tell whether this is a folder or a text file, and so no model."""
    path = Path(path).expanduser()
    if not path.is_file():
        return path.is_dir()
    with path.open("rb") as stream:
        return b"\0" not in stream.read(SNIFFED_BYTES)


def read_input(path: PathLike) -> DFTInput:
    """Read the input of any of the `CODES`."""
    path = Path(path).expanduser().absolute()
    if not path.exists():
        raise InputError(f"the input {path} does not exist")
    if path.stat().st_size <= LARGEST_INPUT:
        text = text_if_any(path)
        for code in CODES:
            if code.recognises(path, text):
                return code(path)
    raise InputError(
        f"{path} is no input of Quantum ESPRESSO's pw.x, CP2K, ORCA or Gaussian, and no folder "
        "with VASP's INCAR"
    )
