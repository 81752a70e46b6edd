"""`DFTInput`: what every code's input file offers, so that it can serve as the oracle.

An input is read once. For each job, which is one single point, it gives the files of a new input.
Those keep the user's settings, and have the job's structure, charge, spin and k-mesh.
"""

from __future__ import annotations

import hashlib
import shutil
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from ase import Atoms

from ase_uq.data.reading import read_dataset
from ase_uq.errors import AseUqWarning, InputError
from ase_uq.reference.inputs.meshes import GAMMA, Mesh, MeshedCell, at_density, shared_within_run
from ase_uq.structures.electronic_state import (
    MOLECULE_VACUUM,
    charge_and_multiplicity,
    is_molecule,
)

Files = dict[str, str | Path]
"""The files of one job by their names. Each is a text, or an existing file to copy."""
KPTS = "kpts"
"""The setting of a job that holds its mesh, under ASE's name for it."""
CENTRED = "centred"
"""The setting of a job that replaces a shifted mesh by a Γ-centred one of twice the points.

If a shifted mesh lacks the symmetry of the lattice, the code adds the missing points. A strain ends
the symmetry and so removes them, and the energy and the stress jump. The doubled mesh holds all of
those points at any strain.
"""
KBAR_PER_GPA = 10
QUOTED_LINES = 5
"""How many of its last lines a failed program is quoted with, if it names no reason."""
DOUBLET = 2
"""The multiplicity of one unpaired electron."""
OPPOSED_MOMENT = 0.5
"""Bohr magnetons. Initial moments over this, in both directions, ask for broken spin symmetry."""


class State(NamedTuple):
    """The total charge and the spin of one job."""

    charge: float
    """In elementary charges. A cation's is positive."""
    multiplicity: float | None
    """2S + 1. With None, the input's own treatment of spin stays: none, or a free moment."""


class DFTInput(ABC):
    """A user's input for one code. The constructor reads it, and refuses one that cannot serve."""

    code: ClassVar[str]
    """The code's name, for messages."""
    programs: tuple[str, ...]
    """The usual names of its program. The first that is on the PATH is the default command."""
    ase_section: ClassVar[str | None] = None
    """The section of ASE's configuration file whose ``command`` starts the program."""
    ase_variables: ClassVar[tuple[str, ...]] = ()
    """The environment variables in which ASE finds that command."""
    arguments: ClassVar[tuple[str, ...]] = ()
    """The words that follow the command, such as the name of the job's input."""
    stdin: ClassVar[str | None] = None
    """The job's file that goes to the program's standard input, if any."""
    stdout: ClassVar[str]
    """The file in the job's folder that gets the program's standard output."""
    output_suffixes: ClassVar[tuple[str, ...]] = (".out", ".log")
    """The endings under which a finished output may lie beside the input."""

    def __init__(self, path: Path) -> None:
        self.path = path
        """The input, as an absolute path."""
        self.atoms: Atoms | None = None
        """The input's own structure with its moments, if that could be read."""
        self.mesh: Mesh | None = None
        """The input's own k-mesh, if it gives one for that structure."""
        self.charge = 0.0
        """The total charge that it states."""
        self.multiplicity: float | None = None
        """The multiplicity that it fixes, if any."""
        self.has_free_spin = False
        """Whether it is spin-polarised, and leaves the total moment to the calculation."""
        self.pressure = 0.0
        """The pressure in GPa to which it would relax a cell. No job uses this."""
        self.side_files: list[Path] = []
        """The other files that decide the results, such as pseudopotentials."""

    @classmethod
    @abstractmethod
    def recognises(cls, path: Path, text: str) -> bool:
        """Tell whether this is an input of the code. For a folder, the ``text`` is empty."""

    @abstractmethod
    def files(self, atoms: Atoms, mesh: Mesh) -> Files:
        """Return the files of a single point that prints forces, and the stress if there is one.

        This raises `InputError` for a structure that the input cannot describe, such as one with an
        element for which it has no pseudopotential.
        """

    @abstractmethod
    def failure(self, folder: Path) -> str:
        """Return the code's own reason for a failed job in this folder, or else an empty text."""

    def check_can_run(self) -> None:
        """Refuse an input that names a file which this machine lacks."""
        for path in self.side_files:
            if not path.is_file():
                raise InputError(f"{self.path} needs {path}, which does not exist")

    def full_command(self, words: list[str]) -> list[str]:
        """Return all words that start a job, given those that start the program."""
        return [*words, *self.arguments]

    def output(self, folder: Path) -> Path:
        """Return the file or the folder from which a job's result is read."""
        return folder / self.stdout

    def finished_output(self) -> Path | None:
        """Return the output that lies beside the input, if there is one."""
        names = [self.path.stem + suffix for suffix in self.output_suffixes]
        names += [self.path.name + suffix for suffix in self.output_suffixes]
        paths = (self.path.with_name(name) for name in names)
        return next((path for path in paths if path.is_file() and path != self.path), None)

    @property
    def density(self) -> float | None:
        """The density of k-points in Å (see ``meshes.py``), or None for a code without them."""
        if self.atoms is None or self.mesh is None:
            return None
        return MeshedCell.of(self.atoms, self.mesh).density

    def meshed(self, atoms: Atoms) -> MeshedCell:
        """Return a structure's cell with the mesh that it gets if no other job matters."""
        if self.density is None:
            return MeshedCell.of(atoms, GAMMA)
        cell = at_density(atoms, self.density)
        if self.atoms is None or self.mesh is None or not cell.sampled.any():
            return cell
        users_mesh = shared_within_run(cell, [MeshedCell.of(self.atoms, self.mesh)])
        return cell._replace(mesh=users_mesh or cell.mesh)

    def shift(self, mesh: Mesh) -> np.ndarray:
        """Return (3,) by how many steps a mesh is off Γ, if the code symmetrises its k-points."""
        return np.zeros(3)

    def without_shift(self) -> Self:
        """Return a copy whose meshes are centred on Γ. A code that has a `shift` overrides this."""
        return self

    def state(self, atoms: Atoms) -> State:
        """Return a job's charge and spin: the structure's, and else the input's own."""
        stated = charge_and_multiplicity(atoms)
        charge = stated.get("charge", self.charge)
        if "multiplicity" in stated:
            multiplicity = stated["multiplicity"]
            if is_molecule(atoms) and not _is_possible(multiplicity, atoms, charge):
                origin = "" if "charge" in stated else f", which is that of {self.path.name},"
                raise InputError(
                    f"{atoms.get_chemical_formula()} with charge {charge:g}{origin} cannot have "
                    f"multiplicity {multiplicity:g}"
                )
            return State(charge, multiplicity)
        if is_molecule(atoms):
            return State(charge, self._multiplicity_of_molecule(atoms, charge))
        return State(charge, self._multiplicity_of_solid(atoms))

    def state_of_molecule(self, atoms: Atoms) -> tuple[int, int]:
        """Return a job's charge and multiplicity, for a code that takes only molecules."""
        formula = atoms.get_chemical_formula()
        if atoms.pbc.any():
            raise InputError(
                f"{self.code} takes only molecules, and this {formula} is periodic. If it is a "
                "whole molecule in a box, set atoms.pbc = False"
            )
        moments = atoms.get_initial_magnetic_moments()
        if min(moments.max(), -moments.min()) > OPPOSED_MOMENT:
            raise InputError(
                f"{formula} has opposed initial moments, and {self.code} is given only their sum. "
                "Remove them, and state atoms.info['multiplicity']"
            )
        charge, multiplicity = self.state(atoms)
        multiplicity = multiplicity or 1
        if charge % 1 or multiplicity % 1:
            raise InputError(f"{self.code} needs a whole charge and multiplicity for {formula}")
        return int(charge), int(multiplicity)

    def state_it_adds(self, atoms: Atoms) -> dict[str, Any]:
        """Return the ``info`` that says which charge and spin the input gives this structure.

        It is empty if the structure states them itself, or they go without saying.
        """
        stated = charge_and_multiplicity(atoms)
        charge, multiplicity = self.state(atoms)
        added = {}
        if charge and "charge" not in stated:
            added["charge"] = charge
        if multiplicity and multiplicity > DOUBLET and "multiplicity" not in stated:
            added["multiplicity"] = multiplicity
        return {name: int(value) if value % 1 == 0 else value for name, value in added.items()}

    def in_a_cell(self, atoms: Atoms) -> Atoms:
        """Return a periodic copy, for a code that needs a cell. A molecule gets the input's box."""
        periodic = atoms.copy()
        periodic.pbc = True
        if atoms.cell.rank == 3:
            return periodic
        if atoms.pbc.any() or self.atoms is None or not is_molecule(self.atoms):
            raise InputError(
                f"{self.code} needs three cell vectors, and {self.path.name} has no box for a "
                "molecule. Give the structure a cell with vacuum, as by atoms.center(vacuum=5)"
            )
        periodic.cell = self.atoms.cell
        periodic.center()
        spans = np.ptp(periodic.get_scaled_positions(wrap=False), axis=0)
        vacuum = (1 - spans) * MeshedCell.of(periodic, GAMMA).plane_spacings
        if vacuum.min() < MOLECULE_VACUUM:
            raise InputError(
                f"{atoms.get_chemical_formula()} leaves under {MOLECULE_VACUUM:g} Å of vacuum in "
                f"the box of {self.path.name}. Give the input or the structure a larger cell"
            )
        return periodic

    def check_elements(self, atoms: Atoms, covered: Iterable[str], what: str) -> None:
        """Refuse an element that is not among those ``covered`` by a pseudopotential or basis."""
        lacking = sorted(set(atoms.symbols) - set(covered))
        if lacking:
            raise InputError(f"{self.path} has no {what} for {' or '.join(lacking)}")

    def write(self, folder: Path, atoms: Atoms, settings: Mapping[str, Any]) -> None:
        """Write a job's files into a folder. Its ``settings`` may hold `KPTS` and `CENTRED`."""
        mesh = settings.get(KPTS)
        mesh = self.meshed(atoms).mesh if mesh is None else tuple(map(int, mesh))
        if settings.get(CENTRED):
            is_shifted = (self.shift(mesh) != 0) & MeshedCell.of(atoms, mesh).sampled
            doubled = np.where(is_shifted, 2, 1) * mesh
            files = self.without_shift().files(atoms, tuple(doubled.tolist()))
        else:
            files = self.files(atoms, mesh)
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            if isinstance(content, Path):
                shutil.copyfile(content, folder / name)
            else:
                (folder / name).write_text(content, encoding="utf-8")

    @property
    def digest(self) -> str:
        """A hash of the input and its `side_files`."""
        digest = hashlib.sha256()
        for path in (self.path, *self.side_files):
            if path.is_file():
                digest.update(path.read_bytes())
        return digest.hexdigest()

    def _multiplicity_of_molecule(self, atoms: Atoms, charge: float) -> float | None:
        """Return the input's multiplicity if the electrons allow it, and else the lowest."""
        own = self.multiplicity
        if own is not None and _is_possible(own, atoms, charge):
            return own
        if own is not None and own > DOUBLET:
            raise InputError(
                f"{self.path.name} has multiplicity {own:g}, which "
                f"{atoms.get_chemical_formula()} with charge {charge:g} cannot have. State the "
                "structure's own, as in atoms.info['multiplicity']"
            )
        if self.has_free_spin:
            return None
        if not _is_possible(1, atoms, charge):
            return DOUBLET
        return None if own is None else 1

    def _multiplicity_of_solid(self, atoms: Atoms) -> float | None:
        """Return the input's multiplicity, unless it is unclear what that means for these atoms."""
        own = self.multiplicity
        if own in (None, 1) or self.atoms is None or _formula(self.atoms) == _formula(atoms):
            return own
        raise InputError(
            f"{self.path.name} fixes the total moment of {self.atoms.get_chemical_formula()}, "
            f"which need not be that of {atoms.get_chemical_formula()}. Leave the moment free in "
            "the input, or state the structure's own, as in atoms.info['multiplicity']"
        )


def frames_of(output: Path) -> list[Atoms]:
    """Return the labelled frames of an output. The notes on steps that it lacks are not shown."""
    with warnings.catch_warnings(action="ignore", category=AseUqWarning):
        return read_dataset(output)


def last_lines(path: Path) -> str:
    """Return the end of a file as one line, or an empty text if there is no such file."""
    lines = [" ".join(line.split()) for line in text_if_any(path).splitlines()]
    return " / ".join([line for line in lines if line][-QUOTED_LINES:])


def text_if_any(path: Path) -> str:
    """Return the text of a file, which is empty if the file does not exist."""
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""


def refuse_settings(path: Path, found: Iterable[str], reasons: Mapping[str, str]) -> None:
    """Refuse an input if one of the settings ``found`` in it has an entry among the ``reasons``."""
    for name in found:
        if name in reasons:
            raise InputError(f"{path} cannot be the oracle, since {name} {reasons[name]}")


def _is_possible(multiplicity: float, atoms: Atoms, charge: float) -> bool:
    """Tell whether the electrons can have this multiplicity. Fractions are left to the code."""
    total = atoms.numbers.sum() - charge + multiplicity
    return bool(total % 2 == 1 or total % 1)


def _formula(atoms: Atoms) -> str:
    return atoms.get_chemical_formula()
