"""An input of CP2K as the oracle."""

from __future__ import annotations

import math
import re
import warnings
from copy import deepcopy
from itertools import product
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from ase_uq.errors import AseUqWarning, InputError
from ase_uq.reference.inputs.base import DFTInput, Files, refuse_settings, text_if_any
from ase_uq.reference.inputs.cp2k_files import slater_koster_files, take_along
from ase_uq.reference.inputs.cp2k_kinds import Kinds, moment_of
from ase_uq.reference.inputs.cp2k_sections import Section, number, parse
from ase_uq.reference.inputs.cp2k_structure import (
    axes_without_vacuum,
    fit_to_solver,
    is_as_printed,
    periodic_axes,
    structure_of,
    write_structure,
)
from ase_uq.reference.inputs.meshes import GAMMA, MESHES, Mesh, MeshedCell
from ase_uq.structures.electronic_state import MOLECULE_VACUUM
from ase_uq.structures.geometry import has_stress, join_across_vacuum

_FIELD = "applies a field or a restraint, and a label is the energy of the atoms alone"
_OLD_ATOMS = "belongs to the atoms of one structure"
_EXCITED = "leaves the ground state, and a label is of the ground state"
REFUSED = {
    "&EFIELD": _FIELD,
    "&PERIODIC_EFIELD": _FIELD,
    "&EXTERNAL_POTENTIAL": _FIELD,
    "&EXTERNAL_DENSITY": _FIELD,
    "&EXTERNAL_VXC": _FIELD,
    "&DIRICHLET_BC": _FIELD,
    "&TRANSPORT": _FIELD,
    "&RESTRAINT": _FIELD,
    "&METADYN": _FIELD,
    "&MULLIKEN_RESTRAINT": _FIELD,
    "&DDAPC_RESTRAINT": _FIELD,
    "&S2_RESTRAINT": _FIELD,
    "&CDFT": _FIELD,
    "&BSSE": _OLD_ATOMS,
    "&SCRF": _OLD_ATOMS,
    "&ALMO_SCF": _OLD_ATOMS,
    "&KG_METHOD": _OLD_ATOMS,
    "&LOW_SPIN_ROKS": _OLD_ATOMS,
    "&ACTIVE_SPACE": _OLD_ATOMS,
    "&DIELEC_AA_CUBOIDAL": _OLD_ATOMS,
    "&DIELEC_XAA_ANNULAR": _OLD_ATOMS,
    "ATOM_COORDINATION_NUMBERS": _OLD_ATOMS,
    "KIND_COORDINATION_NUMBERS": _OLD_ATOMS,
    "D3_EXCLUDE_KIND": _OLD_ATOMS,
    "D3_EXCLUDE_KIND_PAIR": _OLD_ATOMS,
    "MOLECULE_CORRECTION": _OLD_ATOMS,
    "GHOST": _OLD_ATOMS,
    "FLOATING_BASIS_CENTER": _OLD_ATOMS,
    "CORE_CORRECTION": "changes the charge of the nuclei, which a label cannot state",
    "&EXCITED_STATES": _EXCITED,
    "&MOM": _EXCITED,
    "&REAL_TIME_PROPAGATION": _EXCITED,
    "&RESCALE_FORCES": "changes the forces, so that they are not the slope of the energy",
    "LS_SCF": "has an output in which an SCF that did not converge is not recognised",
    "&SMEAR METHOD LIST": "lists the occupations of one structure",
    "&KPOINTS SCHEME GENERAL": "lists k-points that cannot follow the cell. Use MONKHORST-PACK",
}
"""The sections and keywords that no job can keep, each with the reason."""
ANALYSES = ("PRINT", "PROGRAM_RUN_INFO", "HF_INFO", "PROPERTIES", "LOCALIZE", "XAS", "XAS_TDP")
"""The sections that only decide what is printed or analysed. A job has none of the user's."""
DROPPED = (
    "OUTPUT_FILE_NAME",
    "WALLTIME",
    "WFN_RESTART_FILE_NAME",
    "IGNORE_CONVERGENCE_FAILURE",
    "SURF_DIP_POS",
    "SURF_DIP_SWITCH",
)
"""The keywords that belong to the old run, or would let an SCF end before it has converged."""
GRID_METHODS = ("GPW", "GAPW", "GAPW_XC", "LRIGPW", "RIGPW", "OFGPW")
"""The methods that need a basis set and a grid. The others are tight binding or semi-empirical."""
K_POINT_METHODS = ("GPW", "GAPW", "GAPW_XC", "XTB", "DFTB")
"""The methods for which CP2K has k-points."""
GAMMA_ONLY = ("&OT", "&HF", "&WF_CORRELATION", "&SCCS", "&SIC", "&ENERGY_CORRECTION", "ROKS")
"""The settings that keep a job from getting k-points where the input has none."""
XTB_ELEMENTS = chemical_symbols[1:87]
"""xTB has parameters up to radon."""
SHELL_FLAGS = ("-s", "--shell", "--shell-posix")
"""The flags with which CP2K waits for the commands of ASE's calculator, and reads no input."""
_ABORT = re.compile(r"(?m)^ \*{70,}\n((?: \*.*\*\n)*? \* \[ABORT\].*\n(?: \*.*\*\n)*?) \*{70,}")
_BAD_ADVICE = re.compile(r"To continue the calculation regardless.*IGNORE_CONVERGENCE_FAILURE\.")
"""What CP2K suggests for an SCF that did not converge. No job keeps that keyword."""
_DRAWING_WIDTH = 11
"""The columns of CP2K's error box that hold its frame and a drawing."""
PRESSURE_UNITS = {"BAR": 1e-4, "ATM": 1.01325e-4, "KBAR": 0.1, "PA": 1e-9, "MPA": 1e-3, "GPA": 1.0}
"""Each of CP2K's units of pressure in GPa. The first is its default."""


class CP2KInput(DFTInput):
    """An input of CP2K's Quickstep: DFT, tight binding or a semi-empirical method."""

    code = "CP2K"
    programs = ("cp2k.psmp", "cp2k.ssmp", "cp2k.popt", "cp2k.sopt", "cp2k")
    ase_section = "cp2k"
    ase_variables = ("ASE_CP2K_COMMAND",)
    arguments = ("-i", "job.inp")
    stdout = "job.out"

    @classmethod
    def recognises(cls, path: Path, text: str) -> bool:
        """Tell whether the text opens one of CP2K's main sections, or includes other files."""
        return bool(re.search(r"(?im)^\s*(&force_eval|&global|@include)\b", text))

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            self.root, included = parse(path)
            self.settings = self._settings_of_every_job()
            self.dft = self.settings.get("FORCE_EVAL", "DFT")
            self._refuse_what_no_job_can_keep()
            self._read_settings()
            self.pressure = _target_pressure(self.root.get("MOTION", "CELL_OPT"))
        except InputError:
            raise
        except (ValueError, IndexError, ZeroDivisionError) as error:
            raise InputError(f"cannot read {path}: {error}") from None
        data_files = take_along(deepcopy(self.dft), path.parent, chemical_symbols)
        self.side_files = [*included, *data_files.values()]

    def files(self, atoms: Atoms, mesh: Mesh) -> Files:
        """Return the job's input, and the data files that are not CP2K's own."""
        self._check_parameters(atoms)
        placed = self._placed(atoms)
        moments = self._moments(atoms)
        job = deepcopy(self.settings)
        force_eval = job.make("FORCE_EVAL")
        dft = force_eval.make("DFT")

        kinds, names = self.kinds.for_job(atoms, moments)
        write_structure(force_eval.make("SUBSYS"), placed, names)
        force_eval.make("SUBSYS").sections += kinds
        self._set_k_points(dft, placed, mesh)
        self._set_charge_and_spin(dft, atoms, moments)
        self._scale_with_size(dft, placed)
        self._ask_for_stress(force_eval, atoms)
        data_files = take_along(dft, self.path.parent, set(atoms.symbols))
        return {**data_files, "job.inp": job.as_text()}

    def failure(self, folder: Path) -> str:
        """Return the message in CP2K's ABORT box, or its note that the SCF did not converge."""
        text = text_if_any(folder / self.stdout)
        box = _ABORT.search(text)
        if box:
            lines = [line[_DRAWING_WIDTH:-1] for line in box[1].splitlines()]
            return _BAD_ADVICE.sub("Raise MAX_SCF, or smear.", " ".join(" ".join(lines).split()))
        return "SCF run NOT converged" if "SCF run NOT converged" in text else ""

    def full_command(self, words: list[str]) -> list[str]:
        """Return the words that start a job. The shell that ASE starts becomes CP2K itself."""
        places = [index for index, word in enumerate(words) if Path(word).name.startswith("cp2k")]
        if not places:
            return super().full_command(words)
        program, *flags = words[places[-1] :]
        program = re.sub(r"cp2k_shell(?=(\.[sp](smp|opt|dbg))?$)", "cp2k", program)
        flags = [flag for flag in flags if flag not in SHELL_FLAGS]
        return super().full_command([*words[: places[-1]], program, *flags])

    def finished_output(self) -> Path | None:
        """Return the log beside the input. Of a relaxation, the steps are in another file."""
        log = super().finished_output()
        if log and self.root.get("FORCE_EVAL", "SUBSYS", "CELL").has("CELL_REF"):
            message = f"{log} is not repeated as a check: &CELL_REF gave it another grid"
            warnings.warn(message, AseUqWarning, stacklevel=2)
            return None
        settings = self.root.get("GLOBAL")
        project = "".join(settings.values("PROJECT")[:1]) or "PROJECT"
        steps = self.path.parent / f"{project}-pos-1.xyz"
        is_relaxation = settings.word("RUN_TYPE") in ("GEO_OPT", "GEOMETRY_OPTIMIZATION")
        return steps if log and is_relaxation and steps.is_file() else log

    def _settings_of_every_job(self) -> Section:
        """Return the input as a single point that prints its forces, and starts from nothing."""
        job = Section("", sections=deepcopy([self.root.get("GLOBAL"), self.root.get("FORCE_EVAL")]))
        for section in job.walk():
            section.drop_sections(*ANALYSES)
            section.drop(*DROPPED)
        job.make("GLOBAL").set("PROJECT", "job")
        job.make("GLOBAL").set("RUN_TYPE", "ENERGY_FORCE")
        job.make("GLOBAL").set("PRINT_LEVEL", "MEDIUM")  # a lower one hides the coordinates
        job.make("FORCE_EVAL", "PRINT", "FORCES").parameter = "ON"
        scf = job.make("FORCE_EVAL", "DFT", "SCF")
        scf.make("PRINT", "RESTART").parameter = "OFF"
        if "RESTART" in scf.word("SCF_GUESS"):
            scf.drop("SCF_GUESS")
        return job

    def _refuse_what_no_job_can_keep(self) -> None:
        count = len(self.root.all("FORCE_EVAL"))
        if count != 1:
            raise InputError(f"{self.path} has {count} &FORCE_EVAL sections, and an oracle has one")
        method = self.root.get("FORCE_EVAL").word("METHOD", "QS")
        if method not in ("QS", "QUICKSTEP"):
            raise InputError(
                f"{self.path} has METHOD {method}. Only Quickstep can be the oracle, since it "
                "treats all atoms of any structure alike"
            )
        found = _in_use(self.settings)
        found += [f"&{section.name}" for section in self.root.get("MOTION").walk()]
        found.append(f"&KPOINTS SCHEME {self.dft.get('KPOINTS').word('SCHEME')}")
        if self.dft.get("SCF").has("SMEAR"):
            found.append(f"&SMEAR METHOD {self.dft.get('SCF', 'SMEAR').word('METHOD')}")
        refuse_settings(self.path, found, REFUSED)

    def _read_settings(self) -> None:
        subsys = self.root.get("FORCE_EVAL", "SUBSYS")
        self.method = self.dft.get("QS").word("METHOD", "GPW")
        self.kinds = Kinds(self.settings.get("FORCE_EVAL", "SUBSYS").all("KIND"))
        self.atoms, names = structure_of(subsys, self.path.parent, self.kinds)
        self.atoms.pbc = periodic_axes(subsys.get("CELL")) & periodic_axes(self.dft.get("POISSON"))
        moments = [moment_of(self.kinds.note_use(name)) for name in names]
        self.charge = number(self.dft.word("CHARGE", "0"))
        self._read_spin()
        if self.is_polarised and any(moments):
            self.atoms.set_initial_magnetic_moments(moments)

        scheme, *numbers = self.dft.get("KPOINTS").values("SCHEME") or ["NONE"]
        self.has_k_points = scheme.upper() != "NONE"
        self.mesh = tuple(int(count) for count in numbers[:3]) or GAMMA
        self.shifts = np.array([number(shift) for shift in numbers[3:6]] or [0, 0, 0])
        self.added_orbitals = [int(count) for count in self.dft.get("SCF").values("ADDED_MOS")]

    def _read_spin(self) -> None:
        """Find out whether MULTIPLICITY fixes the total moment, or only says where it starts."""
        self.is_polarised = self.dft.says_yes("UKS") or self.dft.says_yes("ROKS")
        self.stated_multiplicity = int(self.dft.word("MULTIPLICITY", "0"))
        if not self.is_polarised:
            if self.stated_multiplicity > 1:
                raise ValueError(f"MULTIPLICITY {self.stated_multiplicity} needs UKS or ROKS")
            return
        fixed_moment = number(self.dft.get("SCF", "SMEAR").word("FIXED_MAGNETIC_MOMENT", "-1"))
        if _has_fermi_level(self.dft) and fixed_moment >= 0:
            self.multiplicity = fixed_moment + 1
        elif _has_fermi_level(self.dft) or number(self.dft.word("RELAX_MULTIPLICITY", "0")) > 0:
            self.has_free_spin = True
        else:
            self.multiplicity = self.stated_multiplicity or None

    def _check_parameters(self, atoms: Atoms) -> None:
        """Refuse an element for which the method has no basis set or parameters."""
        elements = sorted(set(atoms.symbols))
        if self.method in GRID_METHODS:
            covered = filter(self.kinds.has_basis, elements)
            self.check_elements(atoms, covered, "&KIND with a basis set")
        elif self.method == "XTB":
            self.check_elements(atoms, XTB_ELEMENTS, "xTB parameters")
        elif self.method == "DFTB":
            known = slater_koster_files(self.dft.get("QS", "DFTB", "PARAMETER"), self.path.parent)
            for pair in product(elements, repeat=2):
                if known and pair not in known:
                    raise InputError(f"{self.path} has no Slater-Koster file for {'-'.join(pair)}")

    def _placed(self, atoms: Atoms) -> Atoms:
        """Return a periodic copy that has vacuum wherever it or the input does not repeat."""
        assert self.atoms is not None
        open_axes = ~self.atoms.pbc
        is_cell_open = not periodic_axes(self.root.get("FORCE_EVAL", "SUBSYS", "CELL")).any()
        if self.method not in GRID_METHODS and is_cell_open and not atoms.pbc.any():
            boxed = Atoms(atoms.numbers, atoms.positions, pbc=True)  # any box that holds it
            boxed.center(vacuum=MOLECULE_VACUUM)
            return boxed
        placed = self.in_a_cell(atoms)
        if is_as_printed(placed, self.atoms):
            placed.cell = self.atoms.cell
        filled = axes_without_vacuum(placed, open_axes | ~atoms.pbc)
        if filled:
            cause = f"{self.path.name} is" if open_axes.any() else "the structure is"
            raise InputError(
                f"{cause} not periodic along {filled}, where the cell of this "
                f"{atoms.get_chemical_formula()} has under {MOLECULE_VACUUM:g} Å of vacuum. Give "
                "it a larger cell, or make both it and the input periodic (PERIODIC XYZ)"
            )
        join_across_vacuum(placed, open_axes & atoms.pbc)
        if self.method in GRID_METHODS:
            fit_to_solver(placed, self.dft.get("POISSON").word("POISSON_SOLVER"), open_axes)
        return placed

    def _moments(self, atoms: Atoms) -> np.ndarray:
        """Return the initial moments (N,), turned so that spin up has the majority, as in CP2K."""
        moments = atoms.get_initial_magnetic_moments()
        if moments.ndim > 1:
            raise InputError("the structure's moments are not collinear, and CP2K takes no such")
        return -moments if round(moments.sum()) < 0 else moments

    def _set_k_points(self, dft: Section, atoms: Atoms, mesh: Mesh) -> None:
        shifts = self.shifts * MeshedCell.of(atoms, mesh).sampled
        if tuple(mesh) == GAMMA and not shifts.any():
            dft.drop_sections("KPOINTS")
            return
        obstacles = [name for name in _in_use(dft) if name in GAMMA_ONLY]
        if self.method not in K_POINT_METHODS:
            obstacles.append(f"METHOD {self.method}")
        if obstacles and not self.has_k_points:
            raise InputError(
                f"this cell of {atoms.get_chemical_formula()} is smaller than that of "
                f"{self.path.name}, so it needs {'×'.join(map(str, mesh))} k-points, and with "
                f"{obstacles[0]} CP2K has only Γ. Use larger cells (--max-atoms), or an input "
                "with &KPOINTS"
            )
        k_points = dft.make("KPOINTS")
        k_points.drop("SYMMETRY", "WAVEFUNCTIONS")  # real ones hold at special points only
        if shifts.any():
            k_points.set("SCHEME", "MACDONALD", *mesh, *shifts)
        else:
            k_points.set("SCHEME", "MONKHORST-PACK", *mesh)

    def _set_charge_and_spin(self, dft: Section, atoms: Atoms, moments: np.ndarray) -> None:
        charge, multiplicity = self.state(atoms)
        if charge % 1:
            raise InputError(f"CP2K takes only whole charges, and the structure has {charge:g}")
        dft.set("CHARGE", int(charge))
        dft.drop("MULTIPLICITY")
        if not (self.is_polarised or moments.any() or multiplicity not in (None, 1)):
            return
        if not dft.says_yes("ROKS"):
            dft.set("UKS", "T")
        unpaired = self._starting_moment(atoms) if multiplicity is None else multiplicity - 1
        parity = int(atoms.numbers.sum() - charge) % 2
        possible = parity + 2 * max(round((unpaired - parity) / 2), 0)
        dft.set("MULTIPLICITY", possible + 1)
        if multiplicity is None:
            return
        dft.drop("RELAX_MULTIPLICITY")
        if _has_fermi_level(dft) and dft.has("KPOINTS"):
            raise InputError(
                "with smearing and k-points, CP2K cannot hold the multiplicity at "
                f"{multiplicity:g}. Leave the moment free, or use an input without &SMEAR"
            )
        if _has_fermi_level(dft):
            dft.make("SCF", "SMEAR").set("FIXED_MAGNETIC_MOMENT", unpaired)
        elif possible != unpaired:
            raise InputError(
                f"{atoms.get_chemical_formula()} with charge {charge:g} cannot have multiplicity "
                f"{multiplicity:g}. State the structure's own, as in atoms.info['multiplicity']"
            )

    def _starting_moment(self, atoms: Atoms) -> float:
        """Return the sum of a job's moments. If they are the input's, scale its multiplicity."""
        assert self.atoms is not None
        size = len(atoms) / len(self.atoms)
        moments = atoms.get_initial_magnetic_moments()
        own_total = self.atoms.get_initial_magnetic_moments().sum()
        is_as_in_input = own_total and np.isclose(moments.sum(), own_total * size)
        if moments.any() and not is_as_in_input:
            return float(abs(moments.sum()))
        return max(self.stated_multiplicity - 1, 0) * size

    def _scale_with_size(self, dft: Section, atoms: Atoms) -> None:
        """Give a larger structure more empty orbitals, and more points for an Ewald sum."""
        assert self.atoms is not None
        size = max(len(atoms) / len(self.atoms), 1)
        if self.added_orbitals:  # a negative count asks for all that there are
            counts = [
                math.ceil(count * size) if count > 0 else count for count in self.added_orbitals
            ]
            dft.make("SCF").set("ADDED_MOS", *counts)
        ewald = dft.get("POISSON", "EWALD")
        growth = atoms.cell.lengths() / self.atoms.cell.lengths()
        factors = np.ceil(growth / (1 + MESHES.strain_within_run)).astype(int)
        if ewald.values("GMAX") and factors.max() > 1:
            points = np.array(ewald.values("GMAX"), dtype=int) * factors
            ewald.set("GMAX", *(points // 2 * 2 + 1))  # the plain sum takes odd counts only

    def _ask_for_stress(self, force_eval: Section, atoms: Atoms) -> None:
        """Have the stress printed, unless the structure or the electrostatics have none."""
        assert self.atoms is not None
        dft = force_eval.get("DFT")
        axis = "XYZ".find(dft.word("SURF_DIP_DIR", "Z"))
        if MeshedCell.of(atoms, GAMMA).sampled[axis]:  # a bulk has no dipole to correct
            dft.drop("SURFACE_DIPOLE_CORRECTION")
        is_periodic = self.atoms.pbc.all() and not dft.says_yes("SURFACE_DIPOLE_CORRECTION")
        own = force_eval.word("STRESS_TENSOR", "NONE")
        force_eval.drop("STRESS_TENSOR")
        if has_stress(atoms) and (is_periodic or own != "NONE"):
            force_eval.set("STRESS_TENSOR", "NUMERICAL" if "NUMERICAL" in own else "ANALYTICAL")
            force_eval.make("PRINT", "STRESS_TENSOR").parameter = "ON"


def _in_use(outermost: Section) -> list[str]:
    """Return the sections, as &NAME, and the keywords that are not switched off."""
    names = []
    for section in outermost.walk():
        names.append(f"&{section.name}")
        if section.name != "COORD":
            names += [keyword for keyword in section.keywords if section.says_yes(keyword)]
    return names


def _has_fermi_level(dft: Section) -> bool:
    """Tell whether smearing fills both spins up to one level, and so leaves the moment free."""
    scf = dft.get("SCF")
    return scf.has("SMEAR") and scf.get("SMEAR").word("METHOD") not in ("", "ENERGY_WINDOW")


def _target_pressure(cell_optimisation: Section) -> float:
    """Return the pressure in GPa that a relaxation of the cell states. Ambient pressure is zero."""
    words = cell_optimisation.values("EXTERNAL_PRESSURE")
    unit = words.pop(0).strip("[]").upper() if words and words[0].startswith("[") else "BAR"
    return round(number(words[0]) * PRESSURE_UNITS.get(unit, 1.0), 2) if words else 0.0
