"""LAMMPS's files, n2p2's, and those that dpdata reads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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
BONDED = 0.72, 1.35
"""The range of the usual distance to the nearest atom, in bond lengths."""


def lammps_data_frames(path: Path) -> list[Atoms]:
    text = whole_text(path)
    atoms = parsed(text, "lammps-data")[0]
    masses = atoms.has("masses") and atoms.get_masses() / Atoms(atoms.numbers).get_masses()
    atoms.info[UNNAMED] = masses is False or not np.allclose(masses, 1, atol=0.01)
    return [atoms]


def lammps_dump_frames(path: Path) -> Iterator[Atoms]:
    """Its velocities are taken to be in metal units. It holds no energy, and so no labels."""
    with text_of(path) as stream:
        columns = next(line for line in stream if line.startswith("ITEM: ATOMS")).split()
        stream.seek(0)
        for atoms in ase.io.iread(stream, ":", format="lammps-dump-text"):
            atoms.calc = None
            atoms.info[UNNAMED] = not {"element", "mass"} & set(columns)
            if atoms.info[UNNAMED] and not atoms.has("type"):
                atoms.new_array("type", atoms.numbers)
            yield atoms


def named(atoms: Atoms, elements: Sequence[str] | None, path: Path) -> Atoms:
    """Give LAMMPS's atom types their elements. Other frames pass as they are."""
    unnamed = atoms.info.pop(UNNAMED, None)
    by_symbol = unnamed is False and not atoms.has("type")
    if by_symbol and elements and (others := sorted(set(atoms.symbols) - set(elements))):
        raise InputError(
            f"{path} names {others[0]}, which is not among the elements given. LAMMPS writes C for "
            "every atom unless the script has 'dump_modify ... element'"
        )
    if unnamed is None or not (unnamed or (elements and atoms.has("type"))):
        return atoms
    types = atoms.arrays["type"]
    if not elements or len(elements) < types.max():
        raise InputError(
            f"{path} has {types.max()} atom types and names no elements for them; give one for "
            "each with elements= (--elements)"
        )
    if unknown := [symbol for symbol in elements if symbol not in atomic_numbers]:
        raise InputError(f"{unknown[0]!r} is no element")
    velocities = atoms.get_velocities() if atoms.has("momenta") else None
    atoms.numbers = np.array([atomic_numbers[symbol] for symbol in elements])[types - 1]
    if velocities is not None:
        atoms.set_velocities(velocities)
    return atoms


def n2p2_frames(path: Path, energy_unit: str | None = None) -> Iterator[Atoms]:
    """The format fixes no units. Å goes with eV, and Bohr with Hartree.

    Bonds tell which it is. Without any, as in argon, only the ``energy_unit`` does.
    """
    frames = parsed(whole_text(path), "runnerdata")  # ASE takes them for Bohr and Hartree
    stretch = np.median([_stretch(atoms) for atoms in frames[:: 1 + len(frames) // 20]])
    fits = {"Bohr": BONDED[0] < stretch < BONDED[1], "Å": stretch / units.Bohr < BONDED[1]}
    if sum(fits.values()) != 1:
        pairs = {1.0: "Å", units.Hartree: "Bohr"}
        if not (length := pairs.get(in_ev(energy_unit)) if energy_unit else None):
            raise Unreadable(
                "it states no unit, and no bonds show it. Give energy_unit= (--energy-unit): eV if "
                "its lengths are in Å, or Hartree if they are in Bohr"
            )
        fits = {length: True}
    length = "Bohr" if fits.get("Bohr") else "Å"
    unit = energy_unit or ("Hartree" if length == "Bohr" else "eV")
    for atoms in frames:
        results = {"energy": atoms.calc.results["energy"] / units.Hartree}
        if "forces" in atoms.calc.results:
            results["forces"] = atoms.calc.results["forces"] * units.Bohr / units.Hartree
        if length == "Å":
            atoms.positions, atoms.cell = (
                atoms.positions / units.Bohr,
                atoms.cell.array / units.Bohr,
            )
        atoms.info |= {"energy_unit": unit, "force_unit": f"{unit}/{length}"}
        yield with_results(atoms, results)


def _stretch(atoms: Atoms) -> float:
    """Return the usual distance to the nearest atom, in bond lengths. A noble gas has no bonds."""
    pairs = find_pairs(atoms, 4.0)
    nearest = np.full(len(atoms), np.inf)
    lengths = pairs.in_bonds(atoms.numbers)
    np.minimum.at(nearest, pairs.ends, lengths[:, None])
    bonding = ~np.isin(atoms.numbers, list(NOBLE_GASES))
    return float(np.median(nearest[bonding])) if bonding.any() else np.inf


def deepmd_frames(path: Path) -> Iterator[Atoms]:
    """``path`` is the type.raw of one system."""
    if not path.with_name("type_map.raw").exists():
        raise InputError(
            f"{path.parent} is DeePMD's format without a type_map.raw to name its elements"
        )
    kind = "deepmd/npy" if any(path.parent.glob("set.*")) else "deepmd/raw"
    return _by_dpdata(path.parent, kind, "DeePMD's format")


def _by_dpdata(path: Path, kind: str, what: str) -> Iterator[Atoms]:
    try:
        dpdata = require("dpdata", "dpdata")
    except ImportError as error:
        raise InputError(f"{path} is {what}, and {error}") from None
    system = dpdata.LabeledSystem(str(path), fmt=kind)
    for atoms in system.to_ase_structure():
        atoms.pbc = not system.nopbc
        yield labelled(with_results(atoms, atoms.calc.results))
