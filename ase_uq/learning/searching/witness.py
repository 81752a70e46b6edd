"""Which of the structures that a function asks about its result can rest on."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ase import Atoms
from ase.calculators.calculator import BaseCalculator, PropertyNotImplementedError
from ase.md.md import MolecularDynamics
from ase.optimize.optimize import Dynamics

from ase_uq.data.keys import without_labels
from ase_uq.errors import InputError
from ase_uq.structures.geometry import geometry_bytes
from ase_uq.structures.identity import kind_of


class Witness(BaseCalculator):
    """A calculator that takes its results from ``answer``, and notes the structures.

    Of an optimiser's steps, only the last counts. The way there does not matter to the result.
    """

    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012

    def __init__(self, answer: Callable[[Atoms], dict[str, Any]]) -> None:
        super().__init__()
        self._answer, self._seen = answer, dict[Any, tuple[Atoms, dict[str, Any]]]()
        self._direct, self._latest = dict[Any, Atoms](), dict[Any, Atoms]()
        self._alive = dict[Any, Any]()
        self.stressed: set[Any] = set()
        """The `kind_of` each structure whose stress the function has asked for."""

    def __deepcopy__(self, memo: Any) -> Witness:
        return self  # so that copies report here too

    @property
    def asked(self) -> list[Atoms]:
        """All different structures, in order."""
        return [atoms for atoms, _ in self._seen.values()]

    @property
    def ends(self) -> list[Atoms]:
        """Where each optimiser left each of its structures."""
        return list({id(atoms): atoms for atoms in self._latest.values()}.values())

    @property
    def others(self) -> list[Atoms]:
        """The structures that the function asked about itself."""
        ends = set(map(id, self._latest.values()))
        return [atoms for atoms in self._direct.values() if id(atoms) not in ends]

    def set_atoms(self, atoms: Atoms) -> None:
        self._subject = atoms

    def get_property(self, name: str, atoms: Any = None, allow_calculation: bool = True) -> Any:
        atoms = self._subject if atoms is None else atoms
        if (key := (kind_of(atoms), geometry_bytes(atoms))) not in self._seen:
            if not allow_calculation:
                return None
            own = without_labels(atoms)
            own.constraints = []
            own.arrays.pop("momenta", None)
            self._seen[key] = own, self._answer(own)
        own, self.results = self._seen[key]
        self.atoms = own
        if name not in self.results:
            if not allow_calculation:
                return None
            raise PropertyNotImplementedError(f"there is no {name} for this structure")
        if allow_calculation:
            self._note(key, own, atoms)
            if name == "stress":
                self.stressed.add(key[0])
        return getattr(self.results[name], "copy", lambda: self.results[name])()

    def calculate(self, atoms: Any = None, properties: Any = ("energy",), *_: Any) -> None:
        for name in properties:
            self.get_property(name, atoms)

    def _note(self, key: Any, own: Atoms, moving: Atoms) -> None:
        if (driver := _driver(sys._getframe())) is None:
            self._direct[key] = own
            return
        # ASE's optimisers move one object for each image, and SciPy's functions make new ones.
        place = id(driver), id(moving) if isinstance(driver, Dynamics) else key[0]
        self._latest[place], self._alive[place] = own, (driver, moving)


def _driver(frame: FrameType | None) -> Any:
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
