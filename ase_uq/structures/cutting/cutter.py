"""`Cutter`: a cell of DFT size that holds the surroundings of one atom of a large structure."""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.cell import Cell
from ase.geometry import minkowski_reduce
from scipy.spatial.distance import cdist

from ase_uq.errors import InputError
from ase_uq.structures.cutting.box import commensurate, widths
from ase_uq.structures.cutting.rim import eased, usual_contacts
from ase_uq.structures.cutting.units import units_of
from ase_uq.structures.electronic_state import electronic_state
from ase_uq.structures.geometry import check_geometry

WIDEST = 40.0
"""The most Å that a box spans, as in a gas."""
GAP, VACUUM = 6.0, 12.0
"""Å of nothing that make a surface, and Å that a small cell gets there."""
SEAM, MARGIN = 2.2, 1.0
"""Å between the core and its images, and Å beyond the faces from which gaps are filled."""
HOPELESS, CLASH = 0.6, 0.88
"""Shares of a usual contact: a unit is not taken at the first, and is removed if it stays under
the second."""


class SmallCell(NamedTuple):
    """A cell that was cut from a large structure."""

    atoms: Atoms
    core_atoms: int
    """How many of its first atoms lie as they did in the large structure."""


class _Nearby(NamedTuple):
    """M images of units around an atom, the nearest first."""

    units: np.ndarray
    shifts: np.ndarray
    """(M, 3): what takes a unit's atoms to their places around the origin."""
    centres: np.ndarray


class Cutter:
    """Cuts cells of at most ``max_atoms`` from one structure.

    A cell is periodic where the structure is, with about its density. Molecules stay whole, ions
    add up to no charge, and a surface has its vacuum. What cannot be cut is refused here.

    >>> from ase.build import bulk
    >>> salt = bulk("NaCl", "rocksalt", a=5.64, cubic=True).repeat(4)
    >>> Cutter(salt, 64).around(0).atoms.get_chemical_formula()
    'Cl32Na32'
    """

    def __init__(self, atoms: Atoms, max_atoms: int) -> None:
        check_geometry(atoms)
        try:
            _check_state(atoms)
            self._owners, self._positions, self._charges = units_of(atoms, max_atoms)
        except InputError as error:
            raise InputError(
                f"these {len(atoms)} atoms cannot be cut to {max_atoms}: {error}. To label the "
                "whole structure, raise max_atoms (--max-atoms)"
            ) from None
        self._atoms = atoms
        self._most = max_atoms
        self._sizes = np.bincount(self._owners)
        self._members = np.split(np.argsort(self._owners, kind="stable"), self._sizes.cumsum()[:-1])
        self._centres = np.zeros((len(self._sizes), 3))
        np.add.at(self._centres, self._owners, self._positions / self._sizes[self._owners, None])
        self._contacts = usual_contacts(atoms, self._owners)
        self._axes, self._empty = _axes(atoms)

    def around(self, atom: int) -> SmallCell:
        """Return the cell around this atom, which comes first in it. It has no momenta."""
        box, count = self._plain_box(self._nearby(atom, None))
        near = self._nearby(atom, 2 * np.linalg.norm(box, axis=1).max() + SEAM)
        depths = near.centres @ np.linalg.inv(box) * widths(box)
        buried = np.minimum(depths.max(axis=0), -depths.min(axis=0)) > widths(box) / 2 + SEAM
        closed = self._atoms.pbc & (buried | ~self._empty)
        seams = closed & ~np.isclose(box, self._axes).all(axis=1)
        if not closed.any():  # a round cluster holds more of the surroundings than a cube
            rows = np.flatnonzero(self._sizes[near.units].cumsum() <= self._most)
        elif (lattice := self._crystal_box(near, box, closed, seams)) is not None:
            rows = self._filling(near, box := lattice, closed, self._most)
        else:
            rows = self._filling(near, box, closed, count)
        core = (widths(box)[seams].min(initial=np.inf) - SEAM) / 2
        while True:
            rows = self._neutral(near, rows)
            cell, owners = self._assembled(near, rows, box, closed)
            reach = np.zeros(len(rows))
            np.maximum.at(reach, owners, np.linalg.norm(cell.positions, axis=1))
            held = (reach < core) | (rows == 0)
            closest = eased(cell, owners, held, seams, self._contacts) + held[owners]
            if closest.min() > CLASH:
                break
            rows = np.delete(rows, owners[closest.argmin()])
        depth = min(core, widths(box)[~closed].min(initial=np.inf) / 2 - SEAM)
        inner = ((reach < depth) | (rows == 0))[owners]
        return self._finished(cell, inner, closed)

    def _nearby(self, atom: int, reach: float | None) -> _Nearby:
        """Return all images within ``reach`` (Å), or else the nearest image of each unit."""
        atoms = self._atoms
        own = self._owners[atom]
        repeats = atoms.pbc & ~self._empty
        fractions = (self._centres - self._positions[atom]) @ np.linalg.inv(self._axes)
        home = -(np.rint(fractions) * repeats) @ self._axes - self._positions[atom]
        if (across := atoms.pbc & self._empty).any():  # a slab may lie across the cell's face
            home -= (_whole_slab(fractions, own) * across) @ self._axes
        home[own] = -self._positions[atom]
        counts = (np.floor((reach or 0) / widths(self._axes) + 0.5) * repeats).astype(int)
        units = []
        shifts = []
        for image in product(*(range(-count, count + 1) for count in counts)):
            moved = home + np.array(image) @ self._axes
            distances = np.linalg.norm(self._centres + moved, axis=1)
            units.append(np.flatnonzero(distances < (reach or np.inf)))
            shifts.append(moved[units[-1]])
        found = np.concatenate(units)
        shift = np.concatenate(shifts)
        centres = self._centres[found] + shift
        is_own = (found == own) & (abs(shift - home[own]).max(axis=1) < 1e-6)
        order = np.argsort(np.linalg.norm(centres, axis=1) * ~is_own - is_own, kind="stable")
        return _Nearby(found[order], shift[order], centres[order])

    def _plain_box(self, near: _Nearby) -> tuple[np.ndarray, int]:
        """Return the widest box along the cell's axes that holds few enough atoms, and how many."""
        across = widths(self._axes)
        needed = 2 * abs(near.centres @ np.linalg.inv(self._axes) * across).max(axis=1)
        order = np.argsort(needed)
        counts = self._sizes[near.units[order]].cumsum()
        width = np.clip(needed[order][counts > self._most].min(initial=WIDEST), SEAM, WIDEST)
        repeats = self._atoms.pbc & ~self._empty
        shares = np.where(repeats, np.minimum(width / across, 1), width / across)
        return self._axes * shares[:, None], counts[counts <= self._most].max(initial=0)

    def _crystal_box(
        self, near: _Nearby, box: np.ndarray, closed: np.ndarray, seams: np.ndarray
    ) -> np.ndarray | None:
        """Return the widest box that repeats the atoms and holds few enough, if any does.

        The axes (3,) that are ``closed`` have no vacuum, and those with ``seams`` have new faces.
        """
        if not seams.any():
            return None
        rows = np.concatenate([self._members[unit] for unit in near.units])
        positions = self._positions[rows] + np.repeat(near.shifts, self._sizes[near.units], axis=0)
        owners = self._owners[rows]
        order = np.argsort(np.linalg.norm(positions, axis=1))
        # In an alloy any atom may stand for any other, and in a salt any cation.
        kinds = np.where(self._sizes[owners] > 1, self._atoms.numbers[rows] + 2, 0)
        kinds = kinds + np.sign(self._charges[owners].round(1))
        boxes = commensurate(box, closed, seams, positions[order], kinds[order])
        found = None
        volumes = abs(np.linalg.det(boxes))
        room = 1.001 * abs(np.linalg.det(box))
        for _ in range(3):  # each box that is tried shows the density better
            if not len(fitting := np.flatnonzero(volumes <= room)):
                break
            rows = self._filling(near, boxes[fitting[0]], closed, 2 * self._most)
            count = self._sizes[near.units[rows]].sum()
            found = boxes[fitting[0]] if count <= self._most else found
            room = volumes[fitting[0]] * (self._most + 0.5) / count
        return found

    def _filling(self, near: _Nearby, box: np.ndarray, closed: np.ndarray, most: int) -> np.ndarray:
        """Take the units in a box, up to ``most`` atoms, unless one lies on another's image."""
        beyond = (abs(near.centres @ np.linalg.inv(box)) - 0.5) * widths(box)
        rows = np.flatnonzero((beyond <= MARGIN * closed).all(axis=1))
        rows = rows[np.argsort(np.maximum(beyond[rows], 0).max(axis=1), kind="stable")]
        steps = product(*((-1, 0, 1) if own else (0,) for own in closed))
        images = np.array([step for step in steps if any(step)]) @ box
        taken = list[int]()
        others = np.empty((0, len(images), 3))
        numbers = np.empty(0, int)
        for row in dict.fromkeys([0, *rows]):
            members = self._members[near.units[row]]
            own = self._positions[members] + near.shifts[row]
            elements = np.append(numbers, self._atoms.numbers[members])
            placed = np.concatenate([others, own[:, None] + images])
            gaps = cdist(own, placed.reshape(-1, 3)).reshape(len(own), len(elements), -1)
            usual = self._contacts[np.ix_(self._atoms.numbers[members], elements)]
            if not taken or (len(elements) <= most and (gaps.min(-1) > HOPELESS * usual).all()):
                taken.append(row)
                others = placed
                numbers = elements
        return np.array(taken)

    def _neutral(self, near: _Nearby, rows: np.ndarray) -> np.ndarray:
        """Leave out the furthest ions of the charge that is in excess."""
        rows = np.sort(rows)
        while abs(total := (charges := self._charges[near.units[rows]]).sum()) > 0.5:
            excess = np.flatnonzero(charges[1:] * np.sign(total) > 0.2) + 1
            if not len(excess):
                raise InputError(
                    f"no neutral cell of {self._most} atoms can be cut here; raise max_atoms"
                )
            fitting = excess[abs(charges[excess]) < abs(total) + 0.5]
            rows = np.delete(rows, (fitting if len(fitting) else excess)[-1])
        return rows

    def _assembled(
        self, near: _Nearby, rows: np.ndarray, box: np.ndarray, closed: np.ndarray
    ) -> tuple[Atoms, np.ndarray]:
        """Return the atoms of these units around the origin, and each one's place among them."""
        indices = np.concatenate([self._members[unit] for unit in near.units[rows]])
        owners = np.repeat(np.arange(len(rows)), self._sizes[near.units[rows]])
        cell = Atoms(self._atoms.numbers[indices], cell=box, pbc=closed)
        cell.positions = self._positions[indices] + near.shifts[rows][owners]
        for name in self._atoms.arrays.keys() & {"tags", "initial_charges", "initial_magmoms"}:
            cell.arrays[name] = self._atoms.arrays[name][indices]
        return cell, owners

    def _finished(self, cell: Atoms, inner: np.ndarray, closed: np.ndarray) -> SmallCell:
        cell = cell[np.lexsort([np.linalg.norm(cell.positions, axis=1), ~inner])]
        cell.pbc = self._atoms.pbc
        cell.info = dict(self._atoms.info)
        cell.positions += cell.cell.array.sum(axis=0) / 2
        if not closed.all():
            cell.center(VACUUM / 2, axis=tuple(np.flatnonzero(~closed)))
        return SmallCell(cell, int(inner.sum()))


def _check_state(atoms: Atoms) -> None:
    state = electronic_state(atoms)
    if state["total charge"] or state["multiplicity"] != 1 or state.get("spin", 0) not in (0, 1):
        raise InputError("nothing says which part holds the charge or the spin")


def _axes(atoms: Atoms) -> tuple[np.ndarray, np.ndarray]:
    """Return a compact cell (3, 3), and which of its axes (3,) run through vacuum."""
    lattice = atoms.cell.array * atoms.pbc[:, None]
    axes = np.array(Cell(lattice).complete())
    fractions = np.sort(atoms.positions @ np.linalg.inv(axes) % 1, axis=0)
    gaps = np.diff(fractions, axis=0, append=fractions[:1] + 1).max(axis=0) * widths(axes)
    empty = ~atoms.pbc | (gaps > GAP)
    return np.array(minkowski_reduce(axes, ~empty)[0]), empty


def _whole_slab(fractions: np.ndarray, own: int) -> np.ndarray:
    """Return the whole cells (U, 3) between each unit and its image in one piece with ``own``."""
    wrapped = np.sort(fractions % 1, axis=0)
    widest = np.diff(wrapped, axis=0, append=wrapped[:1] + 1).argmax(axis=0)
    cells = np.floor(fractions - wrapped[widest, range(3)] - 1e-6)
    return cells - cells[own]
