"""The tags of an INCAR that follow a job's cell: its grids, and its dipole correction."""

from __future__ import annotations

import math

import numpy as np
from ase import Atoms
from scipy.fft import next_fast_len

from ase_uq.errors import InputError
from ase_uq.reference.inputs.meshes import GAMMA, MESHES, Mesh, MeshedCell
from ase_uq.reference.inputs.vasp_files import Tags, as_words, number_of

GRID = ("NGX", "NGY", "NGZ")
"""The tags that count the points of the orbitals' grid along each cell vector."""
FINE_GRID = ("NGXF", "NGYF", "NGZF")
"""The same for the grid of the density."""
REDUCTIONS = ("NKRED", "NKREDX", "NKREDY", "NKREDZ")
"""The tags that divide the k-mesh for exact exchange, along all axes or along one."""
DIPOLE_TAGS = ("IDIPOL", "LDIPOL", "DIPOL")
ALL_AXES = 4
"""The value of IDIPOL for a molecule. The values 1 to 3 name the axis across a slab."""


def right_handed(atoms: Atoms) -> Atoms:
    """Return the bare geometry on the same lattice, with the handedness that VASP asks for."""
    cell = atoms.cell.array * atoms.cell.handedness
    return Atoms(atoms.numbers, atoms.positions, cell=cell, pbc=True)


def grids(tags: Tags, original: Atoms | None, atoms: Atoms) -> Tags:
    """Return the grids that the input states, as fine in the job's cell as in the ``original``."""
    if original is None:
        return {}
    before = original.cell.lengths()
    lengths = atoms.cell.lengths()
    if np.allclose(lengths, before, rtol=MESHES.strain_within_run):
        return {}
    scaled = {}
    for names in (GRID, FINE_GRID):
        points_per_length = (np.array([number_of(tags, name) for name in names]) / before).max()
        for name, length in zip(names, lengths, strict=True):
            if name in tags:
                pairs = math.ceil(round(points_per_length * length / 2, 6))
                # VASP wants an even count with small prime factors.
                scaled[name] = str(2 * next_fast_len(pairs, real=True))
    return scaled


def exchange_mesh(tags: Tags, mesh: Mesh) -> Tags:
    """Return a hybrid's reductions of the k-mesh: divisors of it, no larger than in the input."""
    if not tags.keys() & REDUCTIONS:
        return {}
    common = number_of(tags, "NKRED", 1)
    pairs = zip(REDUCTIONS[1:], mesh, strict=True)
    return {name: str(math.gcd(int(number_of(tags, name, common)), count)) for name, count in pairs}


def with_dipole_correction(tags: Tags, original: Atoms | None, atoms: Atoms) -> Tags:
    """Return the tags with their dipole correction centred on the job, or without it for a bulk."""
    direction = int(number_of(tags, "IDIPOL"))
    if not direction:
        return tags
    axes = slice(None) if direction >= ALL_AXES else slice(direction - 1, direction)
    filled = MeshedCell.of(atoms, GAMMA).sampled
    # An input may correct a cell with no vacuum on purpose, as for a charged defect.
    is_like_input = (
        original is not None and (MeshedCell.of(original, GAMMA).sampled == filled).all()
    )
    if filled[axes].any() and not is_like_input:
        if filled.all():
            return {name: value for name, value in tags.items() if name not in DIPOLE_TAGS}
        raise InputError(
            f"the INCAR has IDIPOL = {direction}, and the vacuum of this "
            f"{atoms.get_chemical_formula()} lies in other directions"
        )
    return tags | {"DIPOL": as_words(_centre(atoms).round(5))} if "DIPOL" in tags else tags


def _centre(atoms: Atoms) -> np.ndarray:
    """Return (3,) in fractions of the cell: the point opposite the middle of the vacuum."""
    heights = np.sort(atoms.get_scaled_positions(), axis=0)
    gaps = np.diff(heights, axis=0, append=heights[:1] + 1)
    below_vacuum = heights[gaps.argmax(axis=0), range(3)]
    return (below_vacuum + gaps.max(axis=0) / 2 + 0.5) % 1
