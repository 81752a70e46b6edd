"""Recording which structures a user's function evaluates, to know which of them need labels.

`ActiveLearner.learn_property` gives the function a `RecordingCalculator`. That looks at the call
stack to sort the structures into two groups. The steps of an optimiser form a path, and the result
depends only on its end. A structure that the function evaluates directly, as in a scan or in finite
differences, is a point, and the result may depend on every one.

A label is the reference's result for one structure. Structures are of one "kind" if they differ
only in their geometry.
"""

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
from ase_uq.learning.searching.search import max_displacement
from ase_uq.structures.geometry import geometry_bytes
from ase_uq.structures.identity import kind_of
from ase_uq.structures.symmetry import Symmetry

ResultSource = Callable[[Atoms, "OptimiserPath | None"], dict[str, Any]]
"""Returns ASE's results for a structure. It is also told which path that lies on, if any."""


@dataclass
class OptimiserPath:
    """The path of one structure under one optimiser."""

    optimiser: Any
    """ASE's optimiser object, or the stack frame of SciPy's function."""
    moving: Atoms
    """The object that the optimiser moves. It is kept so that no other object gets its ``id``."""
    start: Atoms
    end: Atoms
    last_step: float = 0.0
    """The largest displacement in the latest step, in Å."""
    steps: list[Atoms] = field(default_factory=list)
    """The structures that an ASE optimiser has passed. SciPy's jump about, so none are kept."""
    symmetry: Symmetry | None = None
    """The symmetry of the latest step, once the source of the results has looked for it."""
    keeps_symmetry: bool = False
    """Whether the reference's forces have that symmetry too, as far as its labels show."""

    @property
    def fmax(self) -> float:
        """The force in eV/Å at which the optimiser stops, or zero if that is not known."""
        return getattr(self.optimiser, "fmax", None) or 0.0

    @property
    def moves_the_cell(self) -> bool:
        """Whether the cell has changed along the path."""
        return not np.array_equal(self.start.cell, self.end.cell)

    def was_cut_off(self, resting_step: float) -> bool:
        """Tell whether it ran out of steps while they were longer than ``resting_step`` in Å."""
        limit = getattr(self.optimiser, "max_steps", None)
        is_spent = limit is not None and self.optimiser.nsteps >= limit
        return is_spent and self.last_step > resting_step

    def move_to(self, atoms: Atoms) -> None:
        """Make a structure the end of the path, unless it is the end already."""
        if atoms is not self.end:
            self.last_step = max_displacement(atoms, self.end)
            self.end = atoms
        is_new_step = not self.steps or atoms is not self.steps[-1]
        if isinstance(self.optimiser, Dynamics) and is_new_step:
            self.steps.append(atoms)


class RecordingCalculator(BaseCalculator):
    """An ASE calculator that takes its results from ``source``, and records the structures."""

    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012

    def __init__(self, source: ResultSource) -> None:
        super().__init__()
        self._source = source
        self._seen: dict[Any, tuple[Atoms, dict[str, Any]]] = {}
        """A copy of each structure and its results, by its kind and geometry."""
        self._evaluated_directly: dict[Any, Atoms] = {}
        self._paths: dict[Any, OptimiserPath] = {}
        self.kinds_needing_stress: set[Any] = set()
        """The `kind_of` each structure whose stress the function has asked for."""

    def __deepcopy__(self, memo: Any) -> RecordingCalculator:
        return self  # so that what a copy evaluates is recorded here too

    @property
    def structures(self) -> list[Atoms]:
        """All different structures that were evaluated, in order."""
        return [atoms for atoms, _ in self._seen.values()]

    @property
    def paths(self) -> list[OptimiserPath]:
        """One path for each structure that each optimiser has moved."""
        return list(self._paths.values())

    @property
    def points(self) -> list[Atoms]:
        """The structures that the function evaluated directly, apart from the ends of paths."""
        ends = {id(path.end) for path in self.paths}
        return [atoms for atoms in self._evaluated_directly.values() if id(atoms) not in ends]

    def set_atoms(self, atoms: Atoms) -> None:
        """Remember the atoms that this is attached to, for calls that name no structure."""
        self._attached = atoms

    def get_property(self, name: str, atoms: Any = None, allow_calculation: bool = True) -> Any:
        """Return one result, as ASE's protocol asks, and record the structure."""
        if atoms is None:
            atoms = self._attached
        kind = kind_of(atoms)
        key = kind, geometry_bytes(atoms)
        if allow_calculation:
            self._record(key, atoms)
        if key not in self._seen:
            return None
        self.atoms, self.results = self._seen[key]
        if name not in self.results:
            if not allow_calculation:
                return None
            raise PropertyNotImplementedError(f"there is no {name} for this structure")
        if allow_calculation and name == "stress":
            self.kinds_needing_stress.add(kind)
        value = self.results[name]
        return value.copy() if hasattr(value, "copy") else value

    def calculate(self, atoms: Any = None, properties: Any = ("energy",), *_: Any) -> None:
        """Compute these properties, and record the structure."""
        for name in properties:
            self.get_property(name, atoms)

    def _record(self, key: Any, moving: Atoms) -> None:
        """File a structure as a point or as a step of a path, and get its results if it is new."""
        kind, _ = key
        atoms = self._seen[key][0] if key in self._seen else _bare_copy(moving)
        optimiser = _calling_optimiser(sys._getframe())
        path = None
        if optimiser is None:
            self._evaluated_directly[key] = atoms
        else:
            # ASE's optimisers move one object for each image, and SciPy's functions make new ones.
            image = id(moving) if isinstance(optimiser, Dynamics) else None
            new_path = OptimiserPath(optimiser, moving, start=atoms, end=atoms)
            path = self._paths.setdefault((id(optimiser), image, kind), new_path)
            path.move_to(atoms)
        # The source may treat a path differently, also where its start was evaluated before.
        if key not in self._seen or (path and atoms is path.start):
            self._seen[key] = atoms, self._source(atoms, path)


def _bare_copy(atoms: Atoms) -> Atoms:
    """Return a copy without results, constraints or momenta."""
    bare = without_labels(atoms)
    bare.constraints = []
    bare.arrays.pop("momenta", None)
    return bare


def _calling_optimiser(frame: FrameType | None) -> Any:
    """Return the outermost optimiser on the call stack: ASE's object, SciPy's frame, or None.

    ASE's takes precedence. The walk ends at the module ``property``, which has called the function.
    """
    optimiser: Any = None
    while frame and frame.f_globals.get("__name__") != f"{__package__}.property":
        module = frame.f_globals.get("__name__", "")
        caller = frame.f_locals.get("self") if module.startswith("ase.") else None
        if isinstance(caller, MolecularDynamics):
            raise InputError(
                "the function runs MD, whose result rests on no few structures. Use learn_from_md, "
                "and then thermal_average"
            )
        if isinstance(caller, Dynamics):
            optimiser = caller
        elif module.startswith("scipy.optimize") and not isinstance(optimiser, Dynamics):
            optimiser = frame
        frame = frame.f_back
    return optimiser
