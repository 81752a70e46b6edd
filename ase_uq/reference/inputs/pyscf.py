"""PySCF as the oracle for molecules, by a name such as ``pyscf:PBE/def2-SVP``."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from ase import Atoms, units
from ase.calculators.calculator import Calculator, all_changes
from ase.data import atomic_numbers

from ase_uq.data.level_names import Level
from ase_uq.errors import InputError
from ase_uq.reference.inputs.oracle import JobFailed
from ase_uq.runtime.optional import require
from ase_uq.structures.electronic_state import charge_and_multiplicity, lowest_multiplicity

PREFIX = "pyscf:"
"""How the name of such an oracle begins."""
ENERGY_TOLERANCE = 1e-10
"""Hartree. The SCF is tighter than PySCF's default, since forces converge slower than energies."""
MAX_CYCLES = 150
"""An SCF that has not converged after this many cycles is a failed job."""
CORE_EXPONENT = 1.5
"""A basis set for all electrons has an s exponent of over this many times Z², in 1/Bohr². Even
STO-3G has twice Z², while the sets for valence electrons have far less."""
_FOR_OTHER_POTENTIALS = re.compile("gth|ccecp|bfd", re.I)
"""The basis sets that are made for pseudopotentials which PySCF keeps under other names."""


@dataclass(frozen=True)
class PySCFOracle:
    """An oracle that computes molecules with this functional, or "hf", and this basis set."""

    functional: str
    basis: str

    def __call__(self) -> PySCFCalculator:
        return PySCFCalculator(self)

    def check_covers(self, atoms: Atoms) -> None:
        """Refuse a structure that is periodic, has an element with no basis, or an odd state."""
        if atoms.pbc.any():
            raise InputError(
                f"PySCF is the oracle for molecules only, and this {atoms.get_chemical_formula()} "
                "is periodic. For a molecule in a box, set atoms.pbc = False"
            )
        for element in sorted(set(atoms.symbols)):
            _core_potential(self.basis, element)
        _charge_and_unpaired(atoms)


def is_pyscf_name(name: str) -> bool:
    """Tell whether an oracle's name asks for PySCF."""
    return name.lower().startswith(PREFIX)


@lru_cache
def pyscf_oracle(name: str) -> PySCFOracle:
    """Return the oracle of a name, and refuse a functional or a basis set that PySCF lacks."""
    functional, _, basis = (part.strip() for part in name[len(PREFIX) :].partition("/"))
    if not functional or not basis:
        raise InputError(
            f"{name!r} must name a functional and a basis set, as in pyscf:PBE/def2-SVP"
        )
    _check_functional(functional)
    if _FOR_OTHER_POTENTIALS.search(basis):
        raise InputError(f"{basis} needs a pseudopotential that is not set here. Use a def2 basis")
    if not any(_shells(basis, element) for element in atomic_numbers):
        raise InputError(f"PySCF does not know the basis set {basis!r}")
    return PySCFOracle(functional, basis)


class PySCFCalculator(Calculator):
    """The ASE calculator of a `PySCFOracle`. It is restricted for singlets, and else not."""

    implemented_properties = ["energy", "free_energy", "forces"]  # noqa: RUF012
    sets_charge_and_spin = True

    def __init__(self, oracle: PySCFOracle) -> None:
        super().__init__()
        self.oracle = oracle

    def check_state(self, atoms: Atoms, tol: float = 1e-15) -> list[str]:
        """Return what has changed. ASE itself would overlook a new charge or spin in ``info``."""
        changes = super().check_state(atoms, tol)
        if changes or self.atoms is None:
            return changes
        is_same = charge_and_multiplicity(self.atoms) == charge_and_multiplicity(atoms)
        return [] if is_same else ["info"]

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = all_changes,
    ) -> None:
        """Run the SCF, and take the exact slope of its energy."""
        super().calculate(atoms, properties, system_changes)
        assert self.atoms is not None
        self.oracle.check_covers(self.atoms)
        molecule = self._molecule(self.atoms)
        is_hartree_fock = self.oracle.functional.lower() == "hf"
        if is_hartree_fock:
            scf = _pyscf("scf").HF(molecule)
        else:
            scf = _pyscf("dft").KS(molecule, xc=self.oracle.functional)
        scf.run(conv_tol=ENERGY_TOLERANCE, max_cycle=MAX_CYCLES, chkfile=None)
        if not scf.converged:
            raise JobFailed(f"PySCF's SCF did not converge in {MAX_CYCLES} cycles")
        gradients = scf.nuc_grad_method()
        if not is_hartree_fock:
            gradients.grid_response = True  # the grid moves with the atoms
        energy = float(scf.e_tot) * units.Hartree
        forces = -gradients.kernel() * units.Hartree / units.Bohr
        self.results = {"energy": energy, "free_energy": energy, "forces": forces}

    def _molecule(self, atoms: Atoms) -> Any:
        charge, unpaired = _charge_and_unpaired(atoms)
        basis = self.oracle.basis
        cores = {element: _core_potential(basis, element) for element in set(atoms.symbols)}
        return _pyscf("gto").M(
            atom=list(zip(atoms.symbols, atoms.positions / units.Bohr, strict=True)),
            unit="Bohr",
            basis=basis,
            ecp={element: core for element, core in cores.items() if core},
            charge=charge,
            spin=unpaired,
            verbose=0,
        )


def _charge_and_unpaired(atoms: Atoms) -> tuple[int, int]:
    """Return the charge and the unpaired electrons. If no spin is stated, it is the lowest."""
    stated = charge_and_multiplicity(atoms)
    charge = stated.get("charge", 0)
    unpaired = stated.get("multiplicity", lowest_multiplicity(atoms)) - 1
    paired = atoms.numbers.sum() - charge - unpaired
    if charge % 1 or paired % 2 or paired < 0 or unpaired < 0:
        raise InputError(
            f"{atoms.get_chemical_formula()} with charge {charge:g} cannot have multiplicity "
            f"{unpaired + 1:g}"
        )
    moments = atoms.get_initial_magnetic_moments()
    if not unpaired and moments.min() < 0 < moments.max():
        raise InputError(
            "the structure's opposite moments ask for a broken-symmetry singlet, and PySCF is run "
            "with a closed shell here. Remove the moments, or write an oracle of your own"
        )
    return int(charge), int(unpaired)


def _check_functional(functional: str) -> None:
    """Refuse a functional that is unknown, has no energy, or needs a package that is missing."""
    libxc = _pyscf("dft.libxc")
    try:
        with warnings.catch_warnings(action="ignore"):
            name, _, dispersion = _pyscf("scf.dispersion").parse_dft(functional)
            libxc.parse_xc(name)
    except (KeyError, ValueError, IndexError, NotImplementedError) as error:
        raise InputError(f"PySCF cannot use the functional {functional!r}: {error}") from None
    if not Level(name).has_energy:
        raise InputError(f"{functional} is a potential with no energy, so it gives no label")
    if dispersion and find_spec("pyscf.dispersion") is None:
        raise InputError(
            f"{functional} has a dispersion correction; run: pip install pyscf-dispersion"
        )


@lru_cache
def _core_potential(basis: str, element: str) -> list[Any]:
    """Return the effective core potential (ECP) that belongs to a basis set, which may be none."""
    shells = _shells(basis, element)
    if not shells:
        raise InputError(f"PySCF's basis set {basis} has no functions for {element}")
    # All def2 sets share their potentials, but not each of their files lists them.
    source = "def2-svp" if "def2" in basis.lower() else basis.lower().removeprefix("aug-")
    try:
        with warnings.catch_warnings(action="ignore"):
            core = _pyscf("gto").basis.load_ecp(source, element)
    except (RuntimeError, OSError, TypeError):  # how PySCF says that a basis set has none
        core = []
    tightest = max(row[0] for shell in shells for row in shell[1:] if not isinstance(row, int))
    if not core and tightest < CORE_EXPONENT * atomic_numbers[element] ** 2:
        raise InputError(
            f"the basis set {basis} lacks the core electrons of {element}, and PySCF has no core "
            "potential under that name. Use another, such as def2-SVP"
        )
    return core


def _shells(basis: str, element: str) -> list[Any]:
    """Return an element's basis functions, which are none if PySCF does not have them."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return _pyscf("gto").format_basis({element: basis})[element]
    except (RuntimeError, KeyError, ValueError, OSError, AssertionError):
        return []


def _pyscf(module: str) -> ModuleType:
    return require(f"pyscf.{module}", "pyscf")
