"""Which of the structures that a function asks about its result can rest on."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import BaseCalculator, PropertyNotImplementedError
from ase.md.md import MolecularDynamics
from ase.optimize.optimize import Dynamics

from ase_uq.data.keys import without_labels
from ase_uq.errors import InputError
from ase_uq.learning.searching.search import gap
from ase_uq.structures.geometry import geometry_bytes
from ase_uq.structures.identity import kind_of

STILL_MOVING = 0.02
"""Å. An optimiser whose last allowed step is longer has not come to rest."""
Answering = Callable[[Atoms, "Path | None"], dict[str, Any]]
"""Gives ASE's results for a structure. It is told which optimiser's path that is on, if any."""


@dataclass
class Path:
    """The way of one structure under one optimiser."""

    optimiser: Any
    """ASE's object, or SciPy's frame."""
    moving: Atoms
    """It is held, so that no other object takes its identity."""
    start: Atoms
    end: Atoms
    last_step: float = 0.0
    """Å."""
    steps: list[Atoms] = field(default_factory=list)
    """The structures that one of ASE's optimisers has passed. SciPy's jump about, and have none."""

    @property
    def fmax(self) -> float:
        """The force in eV/Å at which the optimiser stops, or zero if that is not known."""
        return getattr(self.optimiser, "fmax", None) or 0.0

    @property
    def moves_the_cell(self) -> bool:
        """Whether the cell has changed on the way."""
        return not np.array_equal(self.start.cell, self.end.cell)

    @property
    def ran_out_of_steps(self) -> bool:
        """Whether it was cut off, so that its end depends on every step."""
        limit = getattr(self.optimiser, "max_steps", None)
        is_spent = limit is not None and self.optimiser.nsteps >= limit
        return is_spent and self.last_step > STILL_MOVING


class RecordingCalculator(BaseCalculator):
    """A calculator that takes its results from ``answer``, and notes the structures.

    Of an optimiser's steps, only the last counts. The way there does not matter to the result.
    """

    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012

    def __init__(self, answer: Answering) -> None:
        super().__init__()
        self._answer = answer
        self._seen: dict[Any, tuple[Atoms, dict[str, Any]]] = {}
        self._direct: dict[Any, Atoms] = {}
        self._paths: dict[Any, Path] = {}
        self.stressed: set[Any] = set()
        """The `kind_of` each structure whose stress the function has asked for."""

    def __deepcopy__(self, memo: Any) -> RecordingCalculator:
        return self  # so that copies report here too

    @property
    def asked(self) -> list[Atoms]:
        """All different structures, in order."""
        return [atoms for atoms, _ in self._seen.values()]

    @property
    def paths(self) -> list[Path]:
        """One for each structure of each optimiser."""
        return list(self._paths.values())

    @property
    def points(self) -> list[Atoms]:
        """The structures that the function asked about itself, as in a scan, apart from ends."""
        ends = {id(path.end) for path in self.paths}
        return [atoms for atoms in self._direct.values() if id(atoms) not in ends]

    def set_atoms(self, atoms: Atoms) -> None:
        self._subject = atoms

    def get_property(self, name: str, atoms: Any = None, allow_calculation: bool = True) -> Any:
        atoms = self._subject if atoms is None else atoms
        key = kind_of(atoms), geometry_bytes(atoms)
        if allow_calculation:
            self._note(key, atoms)
        if key not in self._seen:
            return None
        self.atoms, self.results = self._seen[key]
        if name not in self.results:
            if not allow_calculation:
                return None
            raise PropertyNotImplementedError(f"there is no {name} for this structure")
        if allow_calculation and name == "stress":
            self.stressed.add(key[0])
        return getattr(self.results[name], "copy", lambda: self.results[name])()

    def calculate(self, atoms: Any = None, properties: Any = ("energy",), *_: Any) -> None:
        for name in properties:
            self.get_property(name, atoms)

    def _note(self, key: Any, moving: Atoms) -> None:
        atoms = self._seen[key][0] if key in self._seen else _bare(moving)
        optimiser = _optimiser(sys._getframe())
        path = None
        if optimiser is None:
            self._direct[key] = atoms
        else:
            # ASE's optimisers move one object for each image, and SciPy's functions make new ones.
            place = id(optimiser), id(moving) if isinstance(optimiser, Dynamics) else None, key[0]
            path = self._paths.setdefault(place, Path(optimiser, moving, atoms, atoms))
            if atoms is not path.end:
                path.last_step = gap(atoms, path.end)
                path.end = atoms
            if isinstance(optimiser, Dynamics) and not any(
                atoms is last for last in path.steps[-1:]
            ):
                path.steps.append(atoms)
        if key not in self._seen:
            self._seen[key] = atoms, self._answer(atoms, path)


def _bare(atoms: Atoms) -> Atoms:
    bare = without_labels(atoms)
    bare.constraints = []
    bare.arrays.pop("momenta", None)
    return bare


def _optimiser(frame: FrameType | None) -> Any:
    """Return the outermost optimiser that this call comes from: ASE's object, or SciPy's frame."""
    found: Any = None
    while frame and frame.f_globals.get("__name__") != f"{__package__}.property":
        module = frame.f_globals.get("__name__", "")
        owner = frame.f_locals.get("self") if module.startswith("ase.") else None
        if isinstance(owner, MolecularDynamics):
            raise InputError(
                "the function runs MD, whose result rests on no few structures. Use learn_from_md, "
                "and then thermal_average"
            )
        if isinstance(owner, Dynamics):
            found = owner
        elif module.startswith("scipy.optimize") and not isinstance(found, Dynamics):
            found = frame
        frame = frame.f_back
    return found
