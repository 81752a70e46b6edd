"""The readers of LAMMPS's data and dump files, of n2p2's data, and of DeePMD's folders.

Each of these formats leaves something open that a frame needs. LAMMPS gives atom types and no
elements, and n2p2 states no units. DeePMD's format is read through the optional package dpdata.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms, units
from ase.data import atomic_numbers

from ase_uq.data.codes.steps import Unreadable, labelled, parsed, text_of, whole_text
from ase_uq.data.labels import with_results
from ase_uq.data.units import in_ev
from ase_uq.errors import InputError
from ase_uq.runtime.optional import require
from ase_uq.structures.ions import NOBLE_GASES
from ase_uq.structures.neighbors import find_pairs

UNNAMED = "unnamed_types"
"""The key of ``info`` that marks a frame whose file gives atom types, and no elements."""
_MASS_TOLERANCE = 0.01
"""The relative difference within which a mass in a LAMMPS data file identifies an element."""


@dataclass(frozen=True)
class LengthUnitGuess:
    """How bond lengths show whether an n2p2 file is in Å or Bohr. The values were set by hand."""

    shortest_bond: float = 0.72
    """The least that the median distance to the nearest atom can be, in sums of covalent radii."""
    longest_bond: float = 1.35
    """The most that it can be. The ratio of the two limits is just under that of Å to Bohr."""
    cutoff: float = 4.0
    """Å within which the nearest atom is sought."""
    sampled_frames: int = 20
    """The most frames that are looked at."""


LENGTH_GUESS = LengthUnitGuess()


def lammps_data_frames(path: Path) -> list[Atoms]:
    """Return the structure of a LAMMPS data file. Its masses name the elements, if they fit."""
    atoms = parsed(whole_text(path), "lammps-data")[0]
    masses_fit = False
    if atoms.has("masses"):
        ratios = atoms.get_masses() / Atoms(atoms.numbers).get_masses()
        masses_fit = np.allclose(ratios, 1, atol=_MASS_TOLERANCE)
    atoms.info[UNNAMED] = not masses_fit
    return [atoms]


def lammps_dump_frames(path: Path) -> Iterator[Atoms]:
    """Yield the frames of a LAMMPS dump, without labels. Velocities are taken in metal units."""
    with text_of(path) as stream:
        columns = next(line for line in stream if line.startswith("ITEM: ATOMS")).split()
        stream.seek(0)
        for atoms in ase.io.iread(stream, ":", format="lammps-dump-text"):
            atoms.calc = None
            atoms.info[UNNAMED] = not {"element", "mass"} & set(columns)
            if atoms.info[UNNAMED] and not atoms.has("type"):
                atoms.new_array("type", atoms.numbers)
            yield atoms


def assign_elements(atoms: Atoms, elements: Sequence[str] | None, path: Path) -> Atoms:
    """Give LAMMPS's atom types their elements, in place. Frames of other formats pass unchanged."""
    is_unnamed = atoms.info.pop(UNNAMED, None)
    if is_unnamed is None:
        return atoms
    if is_unnamed or (elements and atoms.has("type")):
        _set_elements_by_type(atoms, elements, path)
    elif elements:
        unexpected = sorted(set(atoms.symbols) - set(elements))
        if unexpected:
            raise InputError(
                f"{path} names {unexpected[0]}, which is not among the elements given. LAMMPS "
                "writes C for every atom unless the script has 'dump_modify ... element'"
            )
    return atoms


def _set_elements_by_type(atoms: Atoms, elements: Sequence[str] | None, path: Path) -> None:
    types = atoms.arrays["type"]
    if not elements or len(elements) < types.max():
        raise InputError(
            f"{path} has {types.max()} atom types and names no elements for them; give one for "
            "each with elements= (--elements)"
        )
    unknown = [symbol for symbol in elements if symbol not in atomic_numbers]
    if unknown:
        raise InputError(f"{unknown[0]!r} is no element")
    # ASE stores momenta, so new masses would change the velocities.
    velocities = atoms.get_velocities() if atoms.has("momenta") else None
    atoms.numbers = np.array([atomic_numbers[symbol] for symbol in elements])[types - 1]
    if velocities is not None:
        atoms.set_velocities(velocities)


def n2p2_frames(path: Path, energy_unit: str | None = None) -> Iterator[Atoms]:
    """Yield the frames of an n2p2 or RuNNer data file, with the units of their labels in ``info``.

    The format fixes no units. Å is taken to go with eV, and Bohr with Hartree.
    """
    frames = parsed(whole_text(path), "runnerdata")
    length_unit = _n2p2_length_unit(frames, energy_unit)
    unit = energy_unit or ("Hartree" if length_unit == "Bohr" else "eV")
    for atoms in frames:
        # ASE has taken the numbers for Bohr and Hartree, so its conversion is undone.
        results = {"energy": atoms.calc.results["energy"] / units.Hartree}
        if "forces" in atoms.calc.results:
            results["forces"] = atoms.calc.results["forces"] * units.Bohr / units.Hartree
        if length_unit == "Å":
            atoms.positions = atoms.positions / units.Bohr
            atoms.cell = atoms.cell.array / units.Bohr
        atoms.info |= {"energy_unit": unit, "force_unit": f"{unit}/{length_unit}"}
        yield with_results(atoms, results)


def _n2p2_length_unit(frames: list[Atoms], energy_unit: str | None) -> str:
    """Return "Å" or "Bohr" for frames that were read as if in Bohr.

    The bond lengths tell which it is. Without bonds, as in argon, only the ``energy_unit`` does.
    """
    sample = frames[:: 1 + len(frames) // LENGTH_GUESS.sampled_frames]
    bond = np.median([_relative_bond_length(atoms) for atoms in sample])
    fits_bohr = LENGTH_GUESS.shortest_bond < bond < LENGTH_GUESS.longest_bond
    fits_angstrom = bond / units.Bohr < LENGTH_GUESS.longest_bond
    if fits_bohr != fits_angstrom:
        return "Bohr" if fits_bohr else "Å"
    by_energy_unit = {1.0: "Å", units.Hartree: "Bohr"}
    if energy_unit and in_ev(energy_unit) in by_energy_unit:
        return by_energy_unit[in_ev(energy_unit)]
    raise Unreadable(
        "it states no unit, and no bonds show it. Give energy_unit= (--energy-unit): eV if "
        "its lengths are in Å, or Hartree if they are in Bohr"
    )


def _relative_bond_length(atoms: Atoms) -> float:
    """Return the median distance to the nearest atom, in sums of covalent radii.

    Noble gases have no bonds, and are left out.
    """
    pairs = find_pairs(atoms, LENGTH_GUESS.cutoff)
    nearest = np.full(len(atoms), np.inf)
    lengths = pairs.relative_distances(atoms.numbers)
    np.minimum.at(nearest, pairs.ends, lengths[:, None])
    bonding = ~np.isin(atoms.numbers, list(NOBLE_GASES))
    return float(np.median(nearest[bonding])) if bonding.any() else np.inf


def deepmd_frames(path: Path) -> Iterator[Atoms]:
    """Yield the labelled frames of one DeePMD system, given the path of its type.raw."""
    if not path.with_name("type_map.raw").exists():
        raise InputError(
            f"{path.parent} is DeePMD's format without a type_map.raw to name its elements"
        )
    kind = "deepmd/npy" if any(path.parent.glob("set.*")) else "deepmd/raw"
    return _read_with_dpdata(path.parent, kind, "DeePMD's format")


def _read_with_dpdata(path: Path, kind: str, description: str) -> Iterator[Atoms]:
    try:
        dpdata = require("dpdata", "dpdata")
    except ImportError as error:
        raise InputError(f"{path} is {description}, and {error}") from None
    system = dpdata.LabeledSystem(str(path), fmt=kind)
    for atoms in system.to_ase_structure():
        atoms.pbc = not system.nopbc
        yield labelled(with_results(atoms, atoms.calc.results))
