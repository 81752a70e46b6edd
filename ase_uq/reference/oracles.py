"""Oracles: the functions that make a new reference calculator for each job.

A job is one single-point calculation. This module turns what a user passes, such as the name
``"emt"``, into an oracle, and makes a calculator whose files go to the job's folder.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import InputError
from ase_uq.potentials.pretrained.calculator import CalculatorPotential
from ase_uq.potentials.pretrained.hooks import inner_networks, parts
from ase_uq.potentials.pretrained.presets import PACKAGED
from ase_uq.reference.inputs.codes import may_be_input
from ase_uq.reference.inputs.oracle import InputCalculator, input_oracle
from ase_uq.reference.inputs.pyscf import is_pyscf_name, pyscf_oracle
from ase_uq.runtime.optional import require
from ase_uq.uncertainty.file import is_model_file
from ase_uq.uncertainty.model import CalibratedModel

Oracle = Callable[[], Any]
"""Makes a new ASE calculator."""
BUILT_IN = ("emt", "xtb", "tblite")
"""The names of the calculators that need no settings."""
_WORKING_DIRECTORY_LOCK = threading.Lock()
"""Held while a calculator is made in its job's folder, since threads share a working directory."""
MAX_PATH_LENGTH = 120
"""Fortran codes cut long names, so a folder with a longer path is given as a relative one."""


@dataclass(frozen=True)
class NamedOracle:
    """An oracle that is given by its name.

    The name is ``"emt"``, ``"xtb"`` or ``"tblite"`` (both GFN2-xTB),
    ``"pyscf:FUNCTIONAL/BASIS"``, ``"module:function"``, a model file, or the name of a pretrained
    model. Only the name travels to a worker, and each process loads a model once.
    """

    name: str

    def __post_init__(self) -> None:
        if Path(self.name).suffix:
            path = Path(self.name).expanduser()
            if path.is_file():
                object.__setattr__(self, "name", str(path.absolute()))  # jobs run in other folders
        self._factory()  # so that a bad name is refused at once

    def __call__(self) -> Any:
        return self._factory()()

    @property
    def is_imported(self) -> bool:
        """Whether the name is that of a user's function, as ``module:function``."""
        return ":" in self.name and not is_pyscf_name(self.name) and not os.path.isfile(self.name)

    def check_covers(self, atoms: Atoms) -> None:
        """Refuse a structure that the oracle is known not to take, before any job is run."""
        if is_pyscf_name(self.name):
            pyscf_oracle(self.name).check_covers(atoms)

    def _factory(self) -> Oracle:
        if is_pyscf_name(self.name):
            return pyscf_oracle(self.name)
        if self.name.lower() == "emt":
            return resolve_name("ase.calculators.emt:EMT")
        if self.name.lower() in ("xtb", "tblite"):
            tblite = require("tblite.ase", "xtb")
            return lambda: tblite.TBLite(method="GFN2-xTB", verbosity=0)
        path = Path(self.name)
        if path.is_absolute() and path.is_file():
            return partial(UncertainCalculator.of, _load_model(self.name, path.stat().st_mtime_ns))
        # `PACKAGED` lists the pretrained models whose packages ship their weights.
        if self.name in PACKAGED or self.name.startswith("GemNet"):
            return partial(UncertainCalculator.of, _load_model(self.name))
        if not self.is_imported:
            raise InputError(
                f"a calculator's name must be emt, xtb, {', '.join(PACKAGED)}, "
                "pyscf:FUNCTIONAL/BASIS, module:function, or a model file or DFT input that "
                f"exists, not {self.name!r}"
            )
        try:
            return resolve_name(self.name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"cannot import {self.name}: {error}") from error


@lru_cache(maxsize=2)
def _load_model(name: str, modified_ns: int = 0) -> CalibratedModel:
    """Load a model. ``modified_ns`` only keys the cache, so that a changed file is read again."""
    if name in PACKAGED:
        return UncertainCalculator(CalculatorPotential(name)).model
    if is_model_file(name):
        return UncertainCalculator.load(name).model
    from ase_uq.potentials.pretrained.gemnet.potential import GemNetOCPotential

    return UncertainCalculator(GemNetOCPotential(name)).model


def teacher_name(oracle: Oracle, calculator: Any) -> str | None:
    """Return what to call a calculator that is a machine-learned model, or None if it is not."""
    if isinstance(calculator, UncertainCalculator) or inner_networks(calculator):
        return Path(getattr(oracle, "name", type(calculator).__name__)).name
    return None


def names_an_input(name: str | os.PathLike[str]) -> bool:
    """Tell whether an oracle's name is the path of a DFT input, and not that of a calculator."""
    text = os.fspath(name)
    if text.lower() in (*BUILT_IN, *PACKAGED) or text.startswith("GemNet"):
        return False  # even if a folder here has that name
    return may_be_input(text)


def as_oracle(oracle: Oracle | str | os.PathLike[str] | None) -> Oracle | None:
    """Return what a user passed as an oracle, or refuse it. None stays None."""
    if isinstance(oracle, str | os.PathLike):
        if names_an_input(oracle):
            return input_oracle(oracle)
        return NamedOracle(os.fspath(oracle))
    if isinstance(oracle, UncertainCalculator):
        return partial(UncertainCalculator.of, oracle.model)
    if oracle is not None and not callable(oracle):
        raise InputError(
            "the oracle must make a new calculator for each job: pass the class or a function, "
            f"such as EMT, not a {type(oracle).__name__} object"
        )
    return oracle


def made_in(oracle: Oracle, folder: Path, will_enter: bool) -> Any:
    """Return a new calculator whose files go to the folder.

    It is made inside the folder, since some calculators fix their directory at that moment.
    ``will_enter`` says that the folder will also be the working directory during the calculation.
    """
    with _WORKING_DIRECTORY_LOCK:
        try:
            with chdir(folder):
                calculator = oracle()
        except OSError:  # the oracle reads a file by a path that is relative to the user's folder
            calculator = oracle()
    _set_directory(calculator, folder, will_enter)
    return calculator


def _set_directory(calculator: Any, folder: Path, will_enter: bool) -> None:
    """Point a calculator, and all that it wraps, to the folder."""
    if isinstance(calculator, InputCalculator):
        calculator.directory = str(folder)  # its program sees only the names of files
    elif hasattr(calculator, "directory"):
        # Fortran codes cut long names, and split them at spaces.
        is_awkward_path = len(str(folder)) > MAX_PATH_LENGTH or " " in str(folder)
        needs_short_path = is_awkward_path or type(calculator).__name__ == "CP2K"
        directory = Path("..", folder.name) if needs_short_path and will_enter else folder
        path_type = type(calculator.directory or "")
        calculator.directory = path_type(directory)
    for part in parts(calculator):
        _set_directory(part, folder, will_enter)
