"""An input of Quantum ESPRESSO's pw.x as the oracle."""

from __future__ import annotations

import math
import os
import re
from copy import copy
from pathlib import Path
from typing import Self

import numpy as np
from ase import Atoms
from ase.config import Config

from ase_uq.data.codes.espresso_structure import LATTICE_SETTINGS, structure_of
from ase_uq.data.codes.namelists import Card, Namelist, as_text, is_on, number, parse, word
from ase_uq.errors import InputError
from ase_uq.reference.inputs.base import KBAR_PER_GPA, DFTInput, Files, refuse_settings, text_if_any
from ase_uq.reference.inputs.espresso_species import Species, species_for, take_species
from ase_uq.reference.inputs.meshes import GAMMA, Mesh, MeshedCell
from ase_uq.structures.geometry import has_stress

_FIELD = "applies a field or a constraint, and a label is the energy of the atoms alone"
_FIXED_POTENTIAL = "fixes the potential, and a label has a fixed charge"
REFUSED = {
    "eamp": _FIELD,
    "lelfield": _FIELD,
    "gate": _FIELD,
    "b_field": _FIELD,
    "constrained_magnetization": _FIELD,
    "ATOMIC_FORCES": _FIELD,
    "lfcp": _FIXED_POTENTIAL,
    "lgcscf": _FIXED_POTENTIAL,
    "twochem": "excites carriers, and a label is of the ground state",
    "OCCUPATIONS": "lists the bands of one structure",
    "hubbard_v": "names the atoms of one structure",
    "space_group": "hides the cell that the k-points are meant for. List all atoms instead",
}
"""The settings and cards that no job can keep, each with the reason."""
DROPPED = (
    *LATTICE_SETTINGS,
    *(f"nr{axis}{grid}" for axis in "123" for grid in ("", "s", "b")),
    "wfcdir",
    "nstep",
    "lberry",
    "scf_must_converge",
)
"""The settings that belong to the old cell, or to another kind of job."""
SINGLE_POINT = {
    "calculation": "'scf'",
    "restart_mode": "'from_scratch'",
    "outdir": "'./scratch'",
    "tprnfor": ".true.",
}
"""The settings of &CONTROL that every job has."""
MOLECULE_CORRECTIONS = ("makov-payne", "m-p", "mp", "martyna-tuckerman", "m-t", "mt")
"""The values of ``assume_isolated`` that hold for a molecule in a box alone."""
DIPOLE_LAYER = 1.0
"""Å. The thickness of the layer in the vacuum across which a dipole correction jumps."""
_ERROR = re.compile(r"(?s)%{20,}\s*(.*?)\s*%{20,}")
_STOP = re.compile(r"convergence NOT achieved.*|Maximum CPU time exceeded")


class EspressoInput(DFTInput):
    """An input of pw.x."""

    code = "Quantum ESPRESSO"
    programs = ("pw.x",)
    ase_section = "espresso"
    ase_variables = ("ASE_ESPRESSO_COMMAND",)
    arguments = ("-in", "job.pwi")
    stdout = "job.pwo"
    output_suffixes = (".pwo", ".out", ".log")

    @classmethod
    def recognises(cls, path: Path, text: str) -> bool:
        """Tell whether the text has pw.x's list of species and its namelist &SYSTEM."""
        return bool(re.search(r"(?im)^\s*&system\b", text)) and "ATOMIC_SPECIES" in text.upper()

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.namelists, self.cards = parse(text_if_any(path))
        self._refuse_what_no_job_can_keep()
        try:
            self._read_settings()
        except KeyError as error:
            raise InputError(f"cannot read {path}: {error} is missing or unknown") from None
        except (ValueError, IndexError) as error:
            raise InputError(f"cannot read {path}: {error}") from None

    def files(self, atoms: Atoms, mesh: Mesh) -> Files:
        """Return the job's input, and its pseudopotentials if this machine has them."""
        self.check_elements(atoms, (kind.element for kind in self.species), "pseudopotential")
        species, labels = species_for(atoms, self.species)
        periodic = self.in_a_cell(atoms)
        system = self._system(periodic, species) | self._charge_and_spin(atoms)
        system |= self._exchange_mesh(mesh)
        control = _without(self.namelists.get("control", {}), DROPPED) | SINGLE_POINT
        control["tstress"] = ".true." if has_stress(atoms) else ".false."
        control.setdefault("disk_io", "'none'")
        self._fit_to_vacuum(periodic, control, system)

        files: Files = {kind.pseudopotential.name: kind.pseudopotential for kind in species}
        if all(kind.pseudopotential.is_file() for kind in species):
            control["pseudo_dir"] = "'./'"
        else:  # the job may be meant for another machine
            files = {}
        electrons = _without(self.namelists.get("electrons", {}), DROPPED)
        electrons = {name: value for name, value in electrons.items() if word(value) != "file"}
        namelists = {"control": control, "system": system, "electrons": electrons}
        if "rism" in self.namelists:
            namelists["rism"] = self.namelists["rism"]
        return files | {"job.pwi": as_text(namelists, self._cards(periodic, species, labels, mesh))}

    def shift(self, mesh: Mesh) -> np.ndarray:
        """Return (3,) by how many steps the mesh is off Γ. With nosym, no point is added to it."""
        keeps_its_points = is_on(self.namelists["system"].get("nosym", "F"))
        return np.zeros(3) if keeps_its_points else self.shifts / 2

    def without_shift(self) -> Self:
        """Return a copy whose meshes are centred on Γ."""
        centred = copy(self)
        centred.shifts = np.zeros(3, dtype=int)
        return centred

    def failure(self, folder: Path) -> str:
        """Return pw.x's error message, or its note that it stopped early."""
        text = text_if_any(folder / self.stdout) + text_if_any(folder / "CRASH")
        error = _ERROR.search(text)
        stop = _STOP.search(text)
        if error:
            return " ".join(error[1].split())
        return " ".join(stop[0].split()) if stop else ""

    def _refuse_what_no_job_can_keep(self) -> None:
        settings = [item for namelist in self.namelists.values() for item in namelist.items()]
        in_use = [name.partition("(")[0] for name, value in settings if is_on(value)]
        hubbard = self.cards.get("HUBBARD", Card("", []))
        if any(row[0].upper() == "V" for row in hubbard.rows):
            in_use.append("hubbard_v")
        refuse_settings(self.path, [*in_use, *self.cards], REFUSED)
        calculation = word(self.namelists.get("control", {}).get("calculation", "")).lower()
        if calculation in ("nscf", "bands"):
            raise InputError(
                f"{self.path} is for calculation = '{calculation}', which is not self-consistent. "
                "Give the input of the scf run"
            )
        sampling = self.cards.get("K_POINTS", Card("gamma", [])).option
        if sampling not in ("automatic", "gamma"):
            raise InputError(
                f"{self.path} lists its k-points, which cannot follow another cell. Use K_POINTS "
                "automatic or gamma"
            )

    def _read_settings(self) -> None:
        system = self.namelists["system"]
        rows = self.cards["ATOMIC_SPECIES"].rows[: int(system["ntyp"])]
        hubbard = self.cards.get("HUBBARD", Card("", [])).rows
        self.species = take_species(system, rows, hubbard, self._pseudopotential_folder())
        self.side_files = [kind.pseudopotential for kind in self.species]

        by_label = {kind.label.lower(): kind for kind in self.species}
        elements = {label: kind.element for label, kind in by_label.items()}
        self.atoms = structure_of(system, self.cards, elements)
        self.is_noncollinear = is_on(system.get("noncolin", "F")) or system.get("nspin") == "4"
        is_collinear = system.get("nspin") == "2"
        if is_collinear:
            rows = self.cards["ATOMIC_POSITIONS"].rows[: len(self.atoms)]
            moments = [by_label[row[0].lower()].moment for row in rows]
            self.atoms.set_initial_magnetic_moments(moments)
        self.pressure = number(self.namelists.get("cell", {}).get("press", "0")) / KBAR_PER_GPA
        self.charge = number(system.get("tot_charge", "0"))
        if is_collinear and "tot_magnetization" in system:
            self.multiplicity = abs(number(system["tot_magnetization"])) + 1
        self.has_free_spin = (is_collinear or self.is_noncollinear) and self.multiplicity is None

        sampling, rows = self.cards.get("K_POINTS", Card("gamma", []))
        counts = [int(count) for row in rows for count in row] if sampling == "automatic" else []
        self.mesh = tuple(counts[:3]) or GAMMA
        self.shifts = np.array([*counts[3:], 0, 0, 0][:3])
        self.is_gamma_only = sampling == "gamma"

    def _pseudopotential_folder(self) -> Path:
        """Return where pw.x would look for the pseudopotentials, if it ran beside the input."""
        choices = [
            word(self.namelists.get("control", {}).get("pseudo_dir", "")),
            os.environ.get("ESPRESSO_PSEUDO"),
            Config.read().parser.get("espresso", "pseudo_dir", fallback=None),
        ]
        folder = next(filter(None, choices), "~/espresso/pseudo")
        return self.path.parent / os.path.expanduser(folder)

    def _system(self, atoms: Atoms, species: list[Species]) -> Namelist:
        """Return &SYSTEM for a job's atoms, apart from their charge and spin."""
        system = _without(self.namelists["system"], DROPPED)
        system |= {"ibrav": "0", "nat": str(len(atoms)), "ntyp": str(len(species))}
        for index, kind in enumerate(species, 1):
            system |= {name.format(index): value for name, value in kind.settings.items()}
        if not any(name.startswith("hubbard_") for name in system):
            system.pop("lda_plus_u", None)  # pw.x refuses it if no species of the job has a U
        if "nbnd" in system:
            system["nbnd"] = str(self._bands(atoms))
        return system

    def _bands(self, atoms: Atoms) -> int:
        """Return as many bands for each electron as the input has, and enough for any spin."""
        assert self.atoms is not None
        bands = int(self.namelists["system"]["nbnd"])
        valences = {kind.element: kind.valence or 0.0 for kind in self.species}
        if not all(valences.values()):
            return math.ceil(bands * len(atoms) / len(self.atoms))
        charge, multiplicity = self.state(atoms)
        before = sum(valences[symbol] for symbol in self.atoms.symbols) - self.charge
        electrons = sum(valences[symbol] for symbol in atoms.symbols) - charge
        majority_spin = (electrons + (multiplicity or 1) - 1) / 2
        return math.ceil(round(max(bands * electrons / before, majority_spin), 6))

    def _charge_and_spin(self, atoms: Atoms) -> Namelist:
        """Return the settings of &SYSTEM that give a job its charge and spin."""
        system = self.namelists["system"]
        charge, multiplicity = self.state(atoms)
        moments = atoms.get_initial_magnetic_moments()
        settings = {"tot_charge": f"{charge:g}"} if charge or "tot_charge" in system else {}
        is_polarised = moments.any() or multiplicity not in (None, 1)
        if self.is_noncollinear and is_polarised:
            raise InputError(
                f"{self.path.name} is noncollinear, so it cannot take a structure's spin or "
                "moments. Remove those from the structure, and the input's own hold"
            )
        if not is_polarised and system.get("nspin") != "2":
            return settings
        settings["nspin"] = "2"
        if multiplicity is not None:
            unpaired = multiplicity - 1
            settings["tot_magnetization"] = f"{-unpaired if moments.sum() < 0 else unpaired:g}"
        elif word(system.get("occupations", "fixed")).lower() == "fixed":
            settings["tot_magnetization"] = str(round(moments.sum()))  # no band is partly filled
        return settings

    def _exchange_mesh(self, mesh: Mesh) -> Namelist:
        """Return a hybrid's q-mesh: a divisor of the k-mesh, no coarser than in the input."""
        assert self.mesh is not None
        settings = {}
        for axis, (count, before) in enumerate(zip(mesh, self.mesh, strict=True), 1):
            if f"nqx{axis}" in self.namelists["system"]:
                least = min(int(self.namelists["system"][f"nqx{axis}"]) * count / before, count)
                divisors = (q for q in range(1, count + 1) if count % q == 0 and q >= least)
                settings[f"nqx{axis}"] = str(next(divisors))
        return settings

    def _fit_to_vacuum(self, atoms: Atoms, control: Namelist, system: Namelist) -> None:
        """Check a correction for periodic images against the job, and move a dipole layer."""
        cell = MeshedCell.of(atoms, GAMMA)
        correction = word(system.get("assume_isolated", "none")).lower()
        if correction in MOLECULE_CORRECTIONS:
            fits = not cell.sampled.any()
        else:
            fits = correction == "none" or (correction == "2d" and not cell.sampled[2])
        if not fits:
            raise InputError(
                f"{self.path.name} has assume_isolated = '{correction}', which is not known to "
                f"hold for the vacuum of this {atoms.get_chemical_formula()}"
            )
        if not is_on(control.get("dipfield", "F")):
            return
        axis = int(system.get("edir", "3")) - 1
        if cell.sampled[axis]:  # a bulk has no dipole to correct
            control |= {"dipfield": ".false.", "tefield": ".false."}
            return
        heights = np.sort(atoms.get_scaled_positions()[:, axis])
        gaps = np.diff(heights, append=heights[0] + 1)
        layer = DIPOLE_LAYER / cell.plane_spacings[axis]
        start = (heights[gaps.argmax()] + (gaps.max() - layer) / 2) % 1
        system |= {"eamp": "0", "emaxpos": f"{start:.5f}", "eopreg": f"{layer:.5f}"}
        control["tstress"] = ".false."  # pw.x has none with this correction

    def _cards(
        self, atoms: Atoms, species: list[Species], labels: list[str], mesh: Mesh
    ) -> dict[str, Card]:
        """Return the job's cards. The positions carry no flags, so no force is zeroed."""
        listed = [[kind.label, kind.mass, kind.pseudopotential.name] for kind in species]
        pairs = zip(labels, atoms.positions, strict=True)
        positions = [[label, *_words(position)] for label, position in pairs]
        shifts = self.shifts * MeshedCell.of(atoms, mesh).sampled
        k_points = Card("automatic", [[str(count) for count in (*mesh, *shifts)]])
        cards = {
            "ATOMIC_SPECIES": Card("", listed),
            "CELL_PARAMETERS": Card("angstrom", [_words(vector) for vector in atoms.cell]),
            "ATOMIC_POSITIONS": Card("angstrom", positions),
            "K_POINTS": Card("gamma", []) if self.is_gamma_only and mesh == GAMMA else k_points,
        }
        hubbard = [
            [entry.format(kind.label) for entry in row] for kind in species for row in kind.hubbard
        ]
        if hubbard:
            cards["HUBBARD"] = Card(self.cards["HUBBARD"].option, hubbard)
        if "SOLVENTS" in self.cards:
            cards["SOLVENTS"] = self.cards["SOLVENTS"]
        return cards


def _without(namelist: Namelist, names: tuple[str, ...]) -> Namelist:
    """Return a copy without these settings, whatever their indices."""
    return {key: value for key, value in namelist.items() if key.partition("(")[0] not in names}


def _words(vector: np.ndarray) -> list[str]:
    return [f"{value:.10f}" for value in vector]
