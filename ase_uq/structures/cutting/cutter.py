"""`Cutter`: a cell of DFT size that holds the surroundings of one atom of a large structure.

Active learning labels such a cell when the whole structure is too large for the reference method.
The structure is divided into units, which are molecules, ions and single atoms that stay whole. A
box around the atom is filled with the nearest units, made neutral, and relaxed at its new faces.

Two masks (3,) describe the axes of the box. It is ``periodic`` along those that have no vacuum.
Of these, the ``seams`` are shorter than the structure's cell, so that their faces join atoms which
were not neighbours. The core is the region around the atom that is too far from a seam to be moved.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.cell import Cell
from ase.geometry import minkowski_reduce
from scipy.spatial.distance import cdist

from ase_uq.errors import InputError
from ase_uq.structures.cutting.box import commensurate, widths
from ase_uq.structures.cutting.rim import relax_contacts, usual_contacts
from ase_uq.structures.cutting.units import units_of
from ase_uq.structures.electronic_state import electronic_state
from ase_uq.structures.geometry import check_geometry


@dataclass(frozen=True)
class CutSettings:
    """The lengths and limits of a cut. The values were set by hand."""

    widest_box: float = 40.0
    """Å. The most that a box spans, as in a gas."""
    surface_gap: float = 6.0
    """Å. An empty layer that is thicker than this is vacuum, with a surface on each side."""
    vacuum: float = 12.0
    """Å of vacuum that a small cell gets along such an axis."""
    seam_width: float = 2.2
    """Å between the core and its periodic images, in which atoms may be moved."""
    fill_margin: float = 1.0
    """Å beyond the faces of the box from which units are taken, to fill holes at a seam."""
    closest_taken: float = 0.6
    """A unit is not taken if it comes this near to an image, as a share of the usual contact."""
    closest_kept: float = 0.88
    """A unit is removed if, after the relaxation, it is still within this share of a contact."""
    crystal_box_attempts: int = 3
    """How many boxes of lattice vectors are filled. Each shows the density better."""
    volume_allowance: float = 1.001
    """The first of them may have this many times the volume of the plain box, against rounding."""
    trial_fill_factor: int = 2
    """They are filled with up to this many times ``max_atoms``, to see how overfull they are."""
    charge_tolerance: float = 0.5
    """A cell with no more than this total charge is neutral. Guessed charges can be fractions."""
    least_ion_charge: float = 0.2
    """A unit counts as an ion if its charge is larger than this."""


CUT = CutSettings()
_ROUNDING = 1e-6
"""Positions that differ by less than this, in Å or in cell vectors, are the same."""


class SmallCell(NamedTuple):
    """A cell that was cut from a large structure."""

    atoms: Atoms
    core_atoms: int
    """How many of its first atoms lie as they did in the large structure."""


class _Nearby(NamedTuple):
    """M periodic images of units around an atom, with that atom's unit first and then by distance.

    The atom is at the origin. A selection of these images is given as ``rows`` of the arrays.
    """

    units: np.ndarray
    """(M,): the unit that each is an image of."""
    shifts: np.ndarray
    """(M, 3) in Å: the translation that takes the unit's atoms to the image."""
    centres: np.ndarray
    """(M, 3) in Å: the mean position of the image's atoms."""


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
            _check_neutral_singlet(atoms)
            self._unit_of_atom, self._positions, self._unit_charges = units_of(atoms, max_atoms)
        except InputError as error:
            raise InputError(
                f"these {len(atoms)} atoms cannot be cut to {max_atoms}: {error}. To label the "
                "whole structure, raise max_atoms (--max-atoms)"
            ) from None
        self._atoms = atoms
        self._max_atoms = max_atoms
        self._unit_sizes = np.bincount(self._unit_of_atom)
        atoms_by_unit = np.argsort(self._unit_of_atom, kind="stable")
        self._unit_atoms = np.split(atoms_by_unit, self._unit_sizes.cumsum()[:-1])
        self._unit_centres = np.zeros((len(self._unit_sizes), 3))
        contributions = self._positions / self._unit_sizes[self._unit_of_atom, None]
        np.add.at(self._unit_centres, self._unit_of_atom, contributions)
        self._contacts = usual_contacts(atoms, self._unit_of_atom)
        self._axes, self._has_vacuum = _reduced_axes(atoms)

    def around(self, atom: int) -> SmallCell:
        """Return the cell around this atom, which comes first in it. It has no momenta."""
        box, atom_count = self._plain_box(self._nearby(atom, None))
        near = self._nearby(atom, 2 * np.linalg.norm(box, axis=1).max() + CUT.seam_width)
        periodic = self._periodic_axes(near, box)
        seams = periodic & ~np.isclose(box, self._axes).all(axis=1)
        crystal_box = self._crystal_box(near, box, periodic, seams)
        if not periodic.any():  # a round cluster holds more of the surroundings than a cube
            rows = np.flatnonzero(self._unit_sizes[near.units].cumsum() <= self._max_atoms)
        elif crystal_box is not None:
            box = crystal_box
            rows = self._fill(near, box, periodic, self._max_atoms)
        else:
            rows = self._fill(near, box, periodic, atom_count)
        return self._relaxed_cell(near, rows, box, periodic, seams)

    def _periodic_axes(self, near: _Nearby, box: np.ndarray) -> np.ndarray:
        """Return the axes without vacuum. Deep in a slab, the surface normal is one of them."""
        heights = near.centres @ np.linalg.inv(box) * widths(box)
        depths = np.minimum(heights.max(axis=0), -heights.min(axis=0))
        is_buried = depths > widths(box) / 2 + CUT.seam_width
        return self._atoms.pbc & (is_buried | ~self._has_vacuum)

    def _relaxed_cell(
        self,
        near: _Nearby,
        rows: np.ndarray,
        box: np.ndarray,
        periodic: np.ndarray,
        seams: np.ndarray,
    ) -> SmallCell:
        """Build a neutral cell and relax its seams, removing units until none of them clashes."""
        core_radius = (widths(box)[seams].min(initial=np.inf) - CUT.seam_width) / 2
        while True:
            rows = self._neutralised(near, rows)
            cell, unit_of_atom = self._assembled(near, rows, box, periodic)
            outer_radii = np.zeros(len(rows))  # of each unit's furthest atom from the origin
            np.maximum.at(outer_radii, unit_of_atom, np.linalg.norm(cell.positions, axis=1))
            # Row 0 is the unit of the central atom.
            is_fixed = (outer_radii < core_radius) | (rows == 0)
            closest = relax_contacts(cell, unit_of_atom, is_fixed, seams, self._contacts)
            # ``closest`` is each atom's closest contact, as a share of what is allowed. Adding one
            # for the fixed atoms keeps them from being removed.
            closest = closest + is_fixed[unit_of_atom]
            if closest.min() > CUT.closest_kept:
                break
            rows = np.delete(rows, unit_of_atom[closest.argmin()])
        # Atoms near a new surface have not moved, but have lost neighbours.
        surface_radius = widths(box)[~periodic].min(initial=np.inf) / 2 - CUT.seam_width
        in_core = (outer_radii < min(core_radius, surface_radius)) | (rows == 0)
        return self._finished(cell, in_core[unit_of_atom], periodic)

    def _nearby(self, atom: int, radius: float | None) -> _Nearby:
        """Return all images of units within ``radius`` (Å), or with None the nearest of each."""
        central_unit = self._unit_of_atom[atom]
        nearest_shifts = self._nearest_image_shifts(atom)
        repeats = self._atoms.pbc & ~self._has_vacuum
        counts = (np.floor((radius or 0) / widths(self._axes) + 0.5) * repeats).astype(int)
        unit_parts = []
        shift_parts = []
        for translation in product(*(range(-count, count + 1) for count in counts)):
            image_shifts = nearest_shifts + np.array(translation) @ self._axes
            distances = np.linalg.norm(self._unit_centres + image_shifts, axis=1)
            within = np.flatnonzero(distances < (radius or np.inf))
            unit_parts.append(within)
            shift_parts.append(image_shifts[within])
        units = np.concatenate(unit_parts)
        shifts = np.concatenate(shift_parts)
        centres = self._unit_centres[units] + shifts
        is_untranslated = abs(shifts - nearest_shifts[central_unit]).max(axis=1) < _ROUNDING
        is_central = (units == central_unit) & is_untranslated
        sort_keys = np.where(is_central, -1.0, np.linalg.norm(centres, axis=1))
        order = np.argsort(sort_keys, kind="stable")
        return _Nearby(units[order], shifts[order], centres[order])

    def _nearest_image_shifts(self, atom: int) -> np.ndarray:
        """Return the shifts (U, 3) that put this atom at the origin, and each unit nearest it."""
        central_unit = self._unit_of_atom[atom]
        origin = self._positions[atom]
        repeats = self._atoms.pbc & ~self._has_vacuum
        fractions = (self._unit_centres - origin) @ np.linalg.inv(self._axes)
        shifts = -(np.rint(fractions) * repeats) @ self._axes - origin
        slab_normals = self._atoms.pbc & self._has_vacuum
        if slab_normals.any():  # a slab may lie across the cell's face
            shifts -= (_slab_offsets(fractions, central_unit) * slab_normals) @ self._axes
        shifts[central_unit] = -origin
        return shifts

    def _plain_box(self, near: _Nearby) -> tuple[np.ndarray, int]:
        """Return the widest box along the cell's axes that holds few enough atoms, and how many."""
        cell_widths = widths(self._axes)
        # The width that a box around the origin needs to hold each unit.
        needed = 2 * abs(near.centres @ np.linalg.inv(self._axes) * cell_widths).max(axis=1)
        order = np.argsort(needed)
        counts = self._unit_sizes[near.units[order]].cumsum()
        first_overfull = needed[order][counts > self._max_atoms].min(initial=CUT.widest_box)
        width = np.clip(first_overfull, CUT.seam_width, CUT.widest_box)
        repeats = self._atoms.pbc & ~self._has_vacuum
        scales = np.where(repeats, np.minimum(width / cell_widths, 1), width / cell_widths)
        return self._axes * scales[:, None], counts[counts <= self._max_atoms].max(initial=0)

    def _crystal_box(
        self, near: _Nearby, box: np.ndarray, periodic: np.ndarray, seams: np.ndarray
    ) -> np.ndarray | None:
        """Return the widest box of lattice vectors that holds few enough atoms, if there is one."""
        if not seams.any():
            return None
        boxes = commensurate(box, periodic, seams, *self._sites(near))
        found = None
        volumes = abs(np.linalg.det(boxes))
        largest_volume = CUT.volume_allowance * abs(np.linalg.det(box))
        for _ in range(CUT.crystal_box_attempts):
            fitting = np.flatnonzero(volumes <= largest_volume)
            if not len(fitting):
                break
            best = fitting[0]
            rows = self._fill(near, boxes[best], periodic, CUT.trial_fill_factor * self._max_atoms)
            count = self._unit_sizes[near.units[rows]].sum()
            if count <= self._max_atoms:
                found = boxes[best]
            # At this density, a larger volume would hold more than the most atoms.
            largest_volume = volumes[best] * (self._max_atoms + 0.5) / count
        return found

    def _sites(self, near: _Nearby) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions of all nearby atoms, the nearest first, and a kind for each.

        Atoms of one kind may stand for each other in a lattice. In an alloy that is any atom, in a
        salt any cation or any anion, and in a molecule only an atom of the same element.
        """
        indices = np.concatenate([self._unit_atoms[unit] for unit in near.units])
        shifts = np.repeat(near.shifts, self._unit_sizes[near.units], axis=0)
        positions = self._positions[indices] + shifts
        units = self._unit_of_atom[indices]
        # Single atoms get -1, 0 or 1 by their charge, and the 2 keeps atoms of molecules apart.
        kinds = np.where(self._unit_sizes[units] > 1, self._atoms.numbers[indices] + 2, 0)
        kinds = kinds + np.sign(self._unit_charges[units].round(1))
        order = np.argsort(np.linalg.norm(positions, axis=1))
        return positions[order], kinds[order]

    def _fill(
        self, near: _Nearby, box: np.ndarray, periodic: np.ndarray, max_atoms: int
    ) -> np.ndarray:
        """Return the rows of the units that fill a box, without any that lies on an image."""
        beyond_faces = (abs(near.centres @ np.linalg.inv(box)) - 0.5) * widths(box)
        rows = np.flatnonzero((beyond_faces <= CUT.fill_margin * periodic).all(axis=1))
        # Units inside the box come first, and then those in the margin.
        rows = rows[np.argsort(np.maximum(beyond_faces[rows], 0).max(axis=1), kind="stable")]
        steps = product(*((-1, 0, 1) if is_periodic else (0,) for is_periodic in periodic))
        translations = np.array([step for step in steps if any(step)]) @ box
        taken = list[int]()
        taken_images = np.empty((0, len(translations), 3))
        taken_numbers = np.empty(0, int)
        for row in dict.fromkeys([0, *rows]):  # the central unit is always taken
            members = self._unit_atoms[near.units[row]]
            positions = self._positions[members] + near.shifts[row]
            numbers = np.append(taken_numbers, self._atoms.numbers[members])
            images = np.concatenate([taken_images, positions[:, None] + translations])
            distances = cdist(positions, images.reshape(-1, 3))
            closest = distances.reshape(len(members), len(numbers), -1).min(axis=-1)
            usual = self._contacts[np.ix_(self._atoms.numbers[members], numbers)]
            fits = len(numbers) <= max_atoms and (closest > CUT.closest_taken * usual).all()
            if fits or not taken:
                taken.append(row)
                taken_images = images
                taken_numbers = numbers
        return np.array(taken)

    def _neutralised(self, near: _Nearby, rows: np.ndarray) -> np.ndarray:
        """Return the rows without the furthest ions of the charge that is in excess."""
        rows = np.sort(rows)
        while True:
            charges = self._unit_charges[near.units[rows]]
            total = charges.sum()
            is_charged = abs(total) > CUT.charge_tolerance
            if not is_charged:
                return rows
            # The first unit is the central one, which stays.
            excess = np.flatnonzero(charges[1:] * np.sign(total) > CUT.least_ion_charge) + 1
            if not len(excess):
                raise InputError(
                    f"no neutral cell of {self._max_atoms} atoms can be cut here; raise max_atoms"
                )
            # An ion whose removal does not overshoot is preferred.
            small_enough = excess[abs(charges[excess]) < abs(total) + CUT.charge_tolerance]
            removable = small_enough if len(small_enough) else excess
            rows = np.delete(rows, removable[-1])

    def _assembled(
        self, near: _Nearby, rows: np.ndarray, box: np.ndarray, periodic: np.ndarray
    ) -> tuple[Atoms, np.ndarray]:
        """Return the atoms of these rows around the origin, and each atom's index into ``rows``."""
        indices = np.concatenate([self._unit_atoms[unit] for unit in near.units[rows]])
        unit_of_atom = np.repeat(np.arange(len(rows)), self._unit_sizes[near.units[rows]])
        cell = Atoms(self._atoms.numbers[indices], cell=box, pbc=periodic)
        cell.positions = self._positions[indices] + near.shifts[rows][unit_of_atom]
        for name in self._atoms.arrays.keys() & {"tags", "initial_charges", "initial_magmoms"}:
            cell.arrays[name] = self._atoms.arrays[name][indices]
        return cell, unit_of_atom

    def _finished(self, cell: Atoms, in_core: np.ndarray, periodic: np.ndarray) -> SmallCell:
        """Put the core's atoms first, centre the atoms in the box, and add the vacuum."""
        cell = cell[np.lexsort([np.linalg.norm(cell.positions, axis=1), ~in_core])]
        cell.pbc = self._atoms.pbc
        cell.info = dict(self._atoms.info)
        cell.positions += cell.cell.array.sum(axis=0) / 2
        if not periodic.all():
            cell.center(CUT.vacuum / 2, axis=tuple(np.flatnonzero(~periodic)))
        return SmallCell(cell, int(in_core.sum()))


def _check_neutral_singlet(atoms: Atoms) -> None:
    state = electronic_state(atoms)
    # Programs write the "spin" of a singlet as 0 or as 1.
    if state["total charge"] or state["multiplicity"] != 1 or state.get("spin", 0) not in (0, 1):
        raise InputError("nothing says which part holds the charge or the spin")


def _reduced_axes(atoms: Atoms) -> tuple[np.ndarray, np.ndarray]:
    """Return the Minkowski-reduced cell (3, 3), and which of its axes (3,) run through vacuum."""
    lattice = atoms.cell.array * atoms.pbc[:, None]
    axes = np.array(Cell(lattice).complete())
    fractions = np.sort(atoms.positions @ np.linalg.inv(axes) % 1, axis=0)
    gaps = np.diff(fractions, axis=0, append=fractions[:1] + 1).max(axis=0) * widths(axes)
    has_vacuum = ~atoms.pbc | (gaps > CUT.surface_gap)
    return np.array(minkowski_reduce(axes, ~has_vacuum)[0]), has_vacuum


def _slab_offsets(fractions: np.ndarray, central_unit: int) -> np.ndarray:
    """Return how many cells (U, 3) each unit lies from its image in the central unit's slab.

    ``fractions`` (U, 3) are the units' centres in cell vectors. Slabs part at the widest gap.
    """
    wrapped = np.sort(fractions % 1, axis=0)
    widest = np.diff(wrapped, axis=0, append=wrapped[:1] + 1).argmax(axis=0)
    cells = np.floor(fractions - wrapped[widest, range(3)] - _ROUNDING)
    return cells - cells[central_unit]
