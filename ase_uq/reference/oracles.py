"""Reference calculators: by name, and made ready for one job."""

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

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import InputError
from ase_uq.potentials.pretrained.calculator import CalculatorPotential
from ase_uq.potentials.pretrained.hooks import inner_networks, parts
from ase_uq.potentials.pretrained.presets import PACKAGED
from ase_uq.runtime.optional import require
from ase_uq.uncertainty.file import is_model_file
from ase_uq.uncertainty.model import CalibratedModel

Oracle = Callable[[], Any]
"""Makes a new ASE calculator."""
_MAKING = threading.Lock()


@dataclass(frozen=True)
class NamedOracle:
    """``"emt"``, ``"xtb"`` (or ``"tblite"``: GFN2-xTB), ``"module:function"``, or a model.

    A model is a file or a pretrained name, and each process loads it once. Only the name travels to
    a worker.
    """

    name: str

    def __post_init__(self) -> None:
        if Path(self.name).suffix and (path := Path(self.name).expanduser()).is_file():
            object.__setattr__(self, "name", str(path.absolute()))  # jobs run in other folders
        self._factory()

    def __call__(self) -> Any:
        return self._factory()()

    def _factory(self) -> Oracle:
        if self.name.lower() == "emt":
            return resolve_name("ase.calculators.emt:EMT")
        if self.name.lower() in ("xtb", "tblite"):
            tblite = require("tblite.ase", "xtb")
            return lambda: tblite.TBLite(method="GFN2-xTB", verbosity=0)
        if (path := Path(self.name)).is_absolute() and path.is_file():
            return partial(UncertainCalculator.of, _model(self.name, path.stat().st_mtime_ns))
        if self.name in PACKAGED or self.name.startswith("GemNet"):
            return partial(UncertainCalculator.of, _model(self.name))
        if ":" not in self.name:
            raise InputError(
                f"a calculator's name must be emt, xtb, {', '.join(PACKAGED)}, a model file or "
                f"module:function, not {self.name!r}"
            )
        try:
            return resolve_name(self.name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"cannot import {self.name}: {error}") from error


@lru_cache(maxsize=2)
def _model(name: str, version: int = 0) -> CalibratedModel:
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


def as_oracle(oracle: Oracle | str | None) -> Oracle | None:
    """Check what a user passed as the oracle."""
    if isinstance(oracle, str | os.PathLike):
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
    """Return a new calculator whose files go to the folder. Some fix that when they are made."""
    with _MAKING:
        try:
            with chdir(folder):
                calculator = oracle()
        except OSError:  # the factory reads a file by a path from the user's own folder
            calculator = oracle()

    def send(own: Any) -> None:
        if hasattr(own, "directory"):
            # Fortran codes cut long names, and split them at spaces.
            awkward = type(own).__name__ == "CP2K" or len(str(folder)) > 120 or " " in str(folder)
            place = Path("..", folder.name) if awkward and will_enter else folder
            own.directory = type(own.directory or "")(place)
        for part in parts(own):
            send(part)

    send(calculator)
    return calculator
