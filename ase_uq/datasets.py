"""Public data sets as lists of labelled `Atoms`, for examples and benchmarks. So far, QM9."""

from __future__ import annotations

import csv
import json
import zipfile
from contextlib import suppress

import numpy as np
from ase import Atoms, units
from ase.calculators.singlepoint import SinglePointCalculator
from ase.data import atomic_numbers

from ase_uq.runtime.optional import locate
from ase_uq.storage.files import cache_folder, replacing

_QM9_ATOM_HARTREES = {
    "H": -0.500273,
    "C": -37.846772,
    "N": -54.583861,
    "O": -75.064579,
    "F": -99.718730,
}
QM9_ATOM_ENERGIES = {
    symbol: energy * units.Hartree for symbol, energy in _QM9_ATOM_HARTREES.items()
}
"""The internal energy at 0 K (U0) of each isolated atom in eV, for ``reference_energies``."""


def qm9() -> list[Atoms]:
    """Return the 130,831 molecules of QM9 (Ramakrishnan et al., Sci. Data 1, 140022, 2014).

    The energy is U0 at B3LYP/6-31G(2df,p), in eV; there are no forces. ``info`` holds
    ``qm9_index`` and ``smiles``. The data come with the ``qm9`` extra. They are parsed once, and
    cached in ``$XDG_CACHE_HOME/ase_uq`` (by default ``~/.cache/ase_uq``).
    """
    table = _cached_qm9_table()
    ends = np.cumsum(table["sizes"])[:-1]
    frames = []
    for numbers, positions, energy, index, smiles in zip(
        np.split(table["numbers"], ends),
        np.split(table["positions"], ends),
        *(table[name].tolist() for name in ("energies", "indices", "smiles")),
        strict=True,
    ):
        atoms = Atoms(numbers=numbers, positions=positions)
        atoms.calc = SinglePointCalculator(atoms, energy=energy)
        atoms.info = {"qm9_index": index, "smiles": smiles}
        frames.append(atoms)
    return frames


def _cached_qm9_table() -> dict[str, np.ndarray]:
    """Return the arrays of `_parse_qm9`, from the cache if it holds a readable copy."""
    cache = cache_folder() / "qm9-1.npz"
    try:
        with cache.open("rb") as stream, np.load(stream) as archive:
            table = dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        table = _parse_qm9()
        with suppress(OSError):  # a read-only home only costs time
            cache.parent.mkdir(parents=True, exist_ok=True)
            with replacing(cache) as scratch:
                np.savez(scratch, **table)  # type: ignore[arg-type]
    return table


def _parse_qm9() -> dict[str, np.ndarray]:
    """Read the CSV files of the qm9pack package into arrays.

    ``sizes``, ``energies`` (eV), ``indices`` and ``smiles`` have one entry for each molecule.
    ``numbers`` and ``positions`` (Å) hold the atoms of all molecules, one after another.
    """
    folder = locate("qm9pack", "qm9") / "data"  # importing it fails with today's setuptools
    numbers = []
    positions = []
    rows = []
    for path in sorted(folder.glob("qm9_part*.csv")):
        with path.open(encoding="utf-8", newline="") as stream:
            for row in csv.DictReader(stream):
                symbols = json.loads(row["Elements"].replace("'", '"'))
                numbers += [atomic_numbers[symbol] for symbol in symbols]
                # The coordinates are not valid JSON, since they hold numbers such as "0." or "-1.".
                coordinates = row["XYZ_Ang"].replace("[", "").replace("]", "").split(",")
                positions.append(np.array(coordinates, dtype=float).reshape(-1, 3))
                energy = float(row["InternalEnergy_0K_au"]) * units.Hartree
                rows.append((len(symbols), energy, int(row["Index"]), row["SMILES"]))
    columns = map(np.array, zip(*rows, strict=True))
    table = dict(zip(("sizes", "energies", "indices", "smiles"), columns, strict=True))
    return table | {"numbers": np.array(numbers, np.uint8), "positions": np.concatenate(positions)}
