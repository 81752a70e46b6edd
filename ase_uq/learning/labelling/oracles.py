"""Reference calculators by name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from ase_uq.errors import InputError
from ase_uq.runtime.optional import require

Oracle = Callable[[], Any]
"""Makes a new ASE calculator."""


@dataclass(frozen=True)
class NamedOracle:
    """``"emt"``, ``"xtb"`` (or ``"tblite"``: GFN2-xTB), or ``"module:function"``.

    Only the name travels to a worker, which imports the factory itself.
    """

    name: str

    def __post_init__(self) -> None:
        self._factory()

    def __call__(self) -> Any:
        return self._factory()()

    def _factory(self) -> Oracle:
        if self.name.lower() == "emt":
            return resolve_name("ase.calculators.emt:EMT")
        if self.name.lower() in ("xtb", "tblite"):
            tblite = require("tblite.ase", "xtb")
            return lambda: tblite.TBLite(method="GFN2-xTB", verbosity=0)
        if ":" not in self.name:
            raise InputError(
                f"a calculator's name must be emt, xtb or module:function, not {self.name!r}"
            )
        try:
            return resolve_name(self.name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"cannot import {self.name}: {error}") from error


def as_oracle(oracle: Oracle | str | None) -> Oracle | None:
    """Check what a user passed as the oracle."""
    if isinstance(oracle, str):
        return NamedOracle(oracle)
    if oracle is not None and not callable(oracle):
        raise InputError(
            "the oracle must make a new calculator for each job: pass the class or a function, "
            f"such as EMT, not a {type(oracle).__name__} object"
        )
    return oracle
