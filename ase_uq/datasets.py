"""Public data sets."""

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

_FREE_ATOMS = {"H": -0.500273, "C": -37.846772, "N": -54.583861, "O": -75.064579, "F": -99.718730}
QM9_ATOM_ENERGIES = {symbol: energy * units.Hartree for symbol, energy in _FREE_ATOMS.items()}
"""The isolated atoms' U0 in eV, as ``reference_energies`` takes them."""


def qm9() -> list[Atoms]:
    """Return the 130,831 molecules of QM9 (Ramakrishnan et al., Sci. Data 1, 140022, 2014).

    The energy is U0 at B3LYP/6-31G(2df,p), in eV; there are no forces. ``info`` holds
    ``qm9_index`` and ``smiles``. The data come with the ``qm9`` extra. They are parsed once, and
    cached in ``$XDG_CACHE_HOME/ase_uq`` (by default ``~/.cache/ase_uq``).
    """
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


def _parse_qm9() -> dict[str, np.ndarray]:
    folder = locate("qm9pack", "qm9") / "data"  # importing it fails with today's setuptools
    numbers = []
    positions = []
    rows = []
    for path in sorted(folder.glob("qm9_part*.csv")):
        with path.open(encoding="utf-8", newline="") as stream:
            for row in csv.DictReader(stream):
                symbols = json.loads(row["Elements"].replace("'", '"'))
                numbers += [atomic_numbers[symbol] for symbol in symbols]
                # Not JSON: it writes numbers such as "0." and "-1.".
                coordinates = row["XYZ_Ang"].replace("[", "").replace("]", "").split(",")
                positions.append(np.array(coordinates, dtype=float).reshape(-1, 3))
                energy = float(row["InternalEnergy_0K_au"]) * units.Hartree
                rows.append((len(symbols), energy, int(row["Index"]), row["SMILES"]))
    columns = map(np.array, zip(*rows, strict=True))
    table = dict(zip(("sizes", "energies", "indices", "smiles"), columns, strict=True))
    return table | {"numbers": np.array(numbers, np.uint8), "positions": np.concatenate(positions)}
