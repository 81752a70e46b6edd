"""A folder with VASP's INCAR, POTCAR, POSCAR and KPOINTS as the oracle."""

from __future__ import annotations

import io
import math
import re
from copy import copy
from itertools import groupby
from pathlib import Path
from typing import Self

import numpy as np
from ase import Atoms
from ase.io.vasp import write_vasp

from ase_uq.errors import InputError
from ase_uq.reference.inputs import vasp_cell, vasp_files, vasp_tags
from ase_uq.reference.inputs.base import KBAR_PER_GPA, DFTInput, Files, text_if_any
from ase_uq.reference.inputs.meshes import Mesh, MeshedCell
from ase_uq.reference.inputs.vasp_files import Tags, as_words, is_on, number_of, numbers
from ase_uq.structures.geometry import has_stress

SINGLE_POINT = {"NSW": "0", "IBRION": "-1", "ISTART": "0", "ICHARG": "2"}
"""The tags that every job has. The last two start it from the atoms, and from no old file."""
NO_RESTART_FILES = {"LWAVE": ".FALSE.", "LCHARG": ".FALSE."}
"""The tags that a job has unless the input says otherwise, since those files are large."""
NEED_POSCAR = ("NELECT", "NBANDS", "MAGMOM", "NUPDOWN", *vasp_cell.GRID, *vasp_cell.FINE_GRID)
"""The tags that have no meaning without the input's own structure."""
KERNEL = "vdw_kernel.bindat"
"""The table of a van der Waals functional, which takes VASP hours to make."""
DEFAULT_SYMPREC = 1e-5
"""VASP's tolerance for symmetry. A looser one could take a small displacement for none."""
DEFAULT_MOMENT = 1.0
"""Bohr magnetons. VASP starts each atom with this moment, unless it is given another."""
LIKE_MOMENTS = 0.5
"""Bohr magnetons. First guesses that differ by less than this stand for the same state."""
_ERROR_BOX = re.compile(r"(?s)EEEEEEE  R     R[^\n]*\n(.*?)-+> +I REFUSE")
_ERROR_LINE = re.compile(
    r"(?m)^.*(?:VERY BAD NEWS.*\n.*|internal error|ERROR|Error (?:EDD|reading)|fatal|LAPACK: "
    r"|forrtl: severe|self-consistency was not achieved).*"
)


class VaspInput(DFTInput):
    """An input of VASP. Its ``path`` is that of the INCAR, and the other files lie beside that."""

    code = "VASP"
    programs = ("vasp_std", "vasp")
    ase_section = "vasp"
    ase_variables = ("ASE_VASP_COMMAND", "VASP_COMMAND")
    stdout = "vasp.out"

    @classmethod
    def recognises(cls, path: Path, text: str) -> bool:
        """Tell whether this is an INCAR, or a folder with one."""
        return (path / "INCAR").is_file() if path.is_dir() else path.name.startswith("INCAR")

    def __init__(self, path: Path) -> None:
        super().__init__(path / "INCAR" if path.is_dir() else path)
        paths = [self.path.with_name(name) for name in ("POTCAR", "POSCAR", "KPOINTS", KERNEL)]
        self.side_files = [path for path in paths if path.is_file()]
        try:
            self.tags = vasp_files.read_incar(text_if_any(self.path))
            vasp_tags.refuse_what_no_job_can_keep(self.path, self.tags)
            self._read_species_and_structure()
            self._read_charge_and_spin()
            self._read_sampling()
            self.pressure = number_of(self.tags, "PSTRESS") / KBAR_PER_GPA
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"cannot use {self.path}: {error}") from None
        except (IndexError, KeyError, AssertionError):
            raise InputError(f"cannot read the POSCAR or the KPOINTS beside {self.path}") from None

    @property
    def density(self) -> float | None:
        """The density of k-points in Å. KSPACING and an automatic length state it directly."""
        return self.sampling.density or super().density

    def files(self, atoms: Atoms, mesh: Mesh) -> Files:
        """Return the job's four files, with its atoms in the order of the input's POTCAR."""
        self.check_elements(atoms, self.potentials, "pseudopotential in its POTCAR")
        elements = [element for element in self.potentials if element in atoms.symbols]
        ranks = [elements.index(symbol) for symbol in atoms.symbols]
        atoms = atoms.copy()
        atoms.set_constraint()
        atoms = atoms[np.argsort(ranks, kind="stable")]
        periodic = vasp_cell.right_handed(self.in_a_cell(atoms))

        tags = self._kept_tags() | SINGLE_POINT
        tags["ISIF"] = "2" if has_stress(atoms) else "0"
        for name in self.lists[elements[0]]:
            tags[name] = as_words([self.lists[element][name] for element in elements])
        tags |= self._spin(atoms) | self._electrons_and_bands(atoms)
        tags |= vasp_cell.grids(self.tags, self.atoms, periodic)
        tags |= vasp_cell.exchange_mesh(self.tags, mesh)
        tags = vasp_cell.with_dipole_correction(tags, self.atoms, periodic)

        poscar = io.StringIO()
        write_vasp(poscar, periodic, direct=True)
        shift = np.array(self.sampling.shift) * MeshedCell.of(periodic, mesh).sampled
        files: Files = {
            "INCAR": "".join(f"{name} = {value}\n" for name, value in tags.items()),
            "POSCAR": poscar.getvalue(),
            "POTCAR": "".join(self.potentials[element].text for element in elements),
            "KPOINTS": f"Mesh\n0\n{self.sampling.style}\n{as_words(mesh)}\n{as_words(shift)}\n",
        }
        return files | {path.name: path for path in self.side_files if path.name == KERNEL}

    def output(self, folder: Path) -> Path:
        """Return the job's vasprun.xml, which has more digits than its OUTCAR."""
        return folder / "vasprun.xml"

    def finished_output(self) -> Path | None:
        """Return the folder's vasprun.xml or OUTCAR, unless the input is a copy such as INCAR.2."""
        paths = (self.path.with_name(name) for name in ("vasprun.xml", "OUTCAR"))
        return next(filter(Path.is_file, paths), None) if self.path.name == "INCAR" else None

    def shift(self, mesh: Mesh) -> np.ndarray:
        """Return (3,) by how many steps the mesh is off Γ."""
        is_even = np.array(mesh) % 2 == 0
        of_style = np.where(is_even & (self.sampling.style == "Monkhorst-Pack"), 0.5, 0.0)
        return (of_style + self.sampling.shift) % 1

    def without_shift(self) -> Self:
        """Return a copy whose meshes are centred on Γ."""
        centred = copy(self)
        centred.sampling = self.sampling._replace(style="Gamma", shift=(0.0, 0.0, 0.0))
        return centred

    def failure(self, folder: Path) -> str:
        """Return the message in VASP's box of errors, or else its first line that names one."""
        text = text_if_any(folder / self.stdout) + text_if_any(folder / "stderr.txt")
        box = _ERROR_BOX.search(text)
        line = _ERROR_LINE.search(text)
        message = box[1] if box else line[0] if line else ""
        return " ".join(message.replace("|", " ").split())

    def _text_of(self, name: str) -> str:
        return text_if_any(self.path.with_name(name))

    def _read_species_and_structure(self) -> None:
        if not self._text_of("POTCAR"):
            raise ValueError("there is no POTCAR beside it")
        potentials = vasp_files.read_potcar(self._text_of("POTCAR"))
        self.potentials = {potential.element: potential for potential in potentials}
        self.valences = {potential.element: potential.number("ZVAL") for potential in potentials}
        self.lists = vasp_tags.lists_by_element(self.tags, potentials)
        self.tags |= vasp_tags.implicit_cutoffs(self.tags, potentials)
        for name in (*NEED_POSCAR, *vasp_cell.REDUCTIONS, "IDIPOL", "SYMPREC"):
            number_of(self.tags, name)  # refuses a value that is no number, before any job
        if self._text_of("POSCAR").strip():
            elements = [potential.element for potential in potentials]
            self.atoms = vasp_files.read_poscar(self._text_of("POSCAR"), elements)
        elif self.tags.keys() & NEED_POSCAR:
            name = min(self.tags.keys() & NEED_POSCAR)
            raise ValueError(f"its {name} belongs to a structure, and there is no POSCAR")

    def _read_charge_and_spin(self) -> None:
        tags = self.tags
        self.is_noncollinear = any(is_on(tags.get(tag, "")) for tag in ("LNONCOLLINEAR", "LSORBIT"))
        self.is_polarised = self.is_noncollinear or number_of(tags, "ISPIN", 1) == 2
        unpaired = number_of(tags, "NUPDOWN", -1)
        if self.is_polarised and unpaired >= 0:
            self.multiplicity = unpaired + 1
        self.has_free_spin = self.is_polarised and self.multiplicity is None
        if self.is_noncollinear:
            self.programs = ("vasp_ncl", "vasp")
        if self.atoms is None:
            return
        if number_of(tags, "NELECT"):
            self.charge = round(self._valence(self.atoms) - number_of(tags, "NELECT"), 6)
        if self.is_polarised and "MAGMOM" in tags:
            shape = (len(self.atoms), 3) if self.is_noncollinear else (len(self.atoms),)
            moments = numbers(tags["MAGMOM"])
            if len(moments) != math.prod(shape):
                raise ValueError(
                    f"MAGMOM has {len(moments)} values, and the POSCAR needs {math.prod(shape)}"
                )
            self.atoms.set_initial_magnetic_moments(np.reshape(moments, shape))

    def _read_sampling(self) -> None:
        if self._text_of("KPOINTS").strip():
            self.sampling = vasp_files.read_kpoints(self._text_of("KPOINTS"), self.atoms)
        else:
            self.sampling = vasp_files.sampling_by_spacing(self.tags, self.atoms)
        self.mesh = self.sampling.mesh
        if self.density is None:
            raise ValueError("its KPOINTS belongs to a cell, and there is no POSCAR")

    def _kept_tags(self) -> Tags:
        """Return the input's tags, without those of its own structure and its own kind of job."""
        names = [name for name in self.tags if not vasp_tags.DROPPED.fullmatch(name)]
        if number_of(self.tags, "SYMPREC") > DEFAULT_SYMPREC:
            names.remove("SYMPREC")
        return NO_RESTART_FILES | {name: self.tags[name] for name in names}

    def _valence(self, atoms: Atoms) -> float:
        return sum(self.valences[symbol] for symbol in atoms.symbols)

    def _electrons_and_bands(self, atoms: Atoms) -> Tags:
        """Return NELECT for a charge, and as many bands for each electron as the input has."""
        charge, multiplicity = self.state(atoms)
        electrons = self._valence(atoms) - charge
        tags = {"NELECT": as_words([electrons])} if charge else {}
        if self.atoms is not None and "NBANDS" in self.tags:
            before = self._valence(self.atoms) - self.charge
            bands = number_of(self.tags, "NBANDS") * electrons / before
            unpaired = max((multiplicity or 1) - 1, abs(atoms.get_initial_magnetic_moments().sum()))
            tags["NBANDS"] = str(math.ceil(round(max(bands, (electrons + unpaired) / 2), 6)))
        return tags

    def _spin(self, atoms: Atoms) -> Tags:
        """Return the tags that give a job its total spin and its first guess of the moments."""
        multiplicity = self.state(atoms).multiplicity
        moments = atoms.get_initial_magnetic_moments()
        if not (self.is_polarised or moments.any() or multiplicity not in (None, 1)):
            return {}
        has_guess = moments.any() or (self.is_polarised and "MAGMOM" in self.tags)
        if has_guess and not moments.any():
            moments = self._moments_by_element(atoms)
        if self.is_noncollinear:
            if multiplicity not in (None, 1) or self.multiplicity is not None:
                raise InputError(f"{self.path} is noncollinear, so it cannot fix a multiplicity")
            vectors = moments if moments.ndim > 1 else np.outer(moments, (0, 0, 1))
            return {"MAGMOM": _with_repeats(vectors.ravel())} if has_guess else {}
        if moments.ndim > 1:
            raise InputError(f"the structure's moments are not collinear, and {self.path} is")
        tags = {"ISPIN": "2"}
        if multiplicity is not None:
            tags["NUPDOWN"] = as_words([multiplicity - 1])
            if moments.sum() < 0:  # NUPDOWN makes spin up the majority
                moments = -moments
        if has_guess:
            tags["MAGMOM"] = _with_repeats(moments)
        return tags

    def _moments_by_element(self, atoms: Atoms) -> np.ndarray:
        """Return for each atom the moment that MAGMOM gives to its element."""
        assert self.atoms is not None
        given = self.atoms.get_initial_magnetic_moments()
        moments = np.full((len(atoms), *given.shape[1:]), DEFAULT_MOMENT)
        for element in sorted(set(atoms.symbols) & set(self.atoms.symbols)):
            of_element = given[self.atoms.symbols == element]
            if np.ptp(of_element, axis=0).max() > LIKE_MOMENTS:
                raise InputError(
                    f"MAGMOM in {self.path} gives the {element} atoms different moments, and the "
                    "structure has none. Give its atoms initial magnetic moments, as in an extxyz "
                    "file's column initial_magmoms"
                )
            moments[atoms.symbols == element] = of_element.mean(axis=0)
        return moments


def _with_repeats(values: np.ndarray) -> str:
    """Return a list as in "4*5 8*0.6", since VASP reads only so much of a line."""
    runs = groupby(as_words(values.round(4)).split())
    counted = [(len(list(run)), word) for word, run in runs]
    return " ".join(f"{count}*{word}" if count > 1 else word for count, word in counted)
