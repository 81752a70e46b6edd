"""A crystal's harmonic vibrations from the forces in displaced supercells, through phonopy.

Nothing here knows of error bars or of where the forces come from. D counts the displaced
supercells, and N the atoms of one. The quasi-harmonic expansion scales all lengths alike.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units
from numpy.polynomial import Polynomial
from scipy.stats import median_abs_deviation

from ase_uq.data.labels import attached_results, with_results
from ase_uq.errors import InputError
from ase_uq.runtime.optional import require

EV_PER_THZ = units._hplanck * 1e12 / units._e
"""The energy of a quantum of 1 THz."""
JOULES_PER_MOLE = units.J / units.mol
"""1 J/mol in eV."""


@dataclass(frozen=True)
class PhononSettings:
    """The sizes and tolerances of a phonon calculation. Those with no reason were set by hand."""

    displacement: float = 0.01
    """Å. This is phonopy's default, so that its users get the same numbers."""
    symmetry_precision: float = 1e-3
    """Å within which atoms count as symmetric. It allows for the rounded coordinates of a CIF."""
    supercell_width: float = 10.0
    """Å. The least width of the default supercell, unless that has too many atoms."""
    mesh_width: float = 50.0
    """Å. Sums over the Brillouin zone take the waves of a supercell that is this wide."""
    coarser_mesh_width: float = 35.0
    """Å. A sum is repeated for this width, and the change counts as its error."""
    anharmonic_share: float = 1e-3
    """A finite displacement errs by about this share of a force constant. For a Morse bond it is
    7 a² d² / 6, with a near 2 to 3 per Å."""
    least_imaginary: float = 0.02
    """An imaginary frequency under this share of the highest is taken for an interpolated zero."""


PHONONS = PhononSettings()


class Response(NamedTuple):
    """What a calculator gives for the displaced supercells."""

    forces: np.ndarray
    """(D, N, 3) in eV/Å."""
    pressure: float
    """eV/Å³. It is their mean, and NaN without a stress."""

    @classmethod
    def of(cls, labelled: Sequence[Atoms]) -> Response:
        """Collect it from structures that carry their results."""
        results = [atoms.calc.results for atoms in labelled]
        stresses = [result.get("stress", np.full(6, np.nan))[:3] for result in results]
        return cls(np.array([result["forces"] for result in results]), -float(np.mean(stresses)))

    @classmethod
    def by(cls, calculator: Any, frames: Sequence[Atoms]) -> Response:
        """Compute it with an ASE calculator."""
        labelled = []
        for frame in frames:
            atoms = frame.copy()
            atoms.calc = calculator
            labelled.append(with_results(atoms, attached_results(atoms)))
        return cls.of(labelled)


class Displacements:
    """The displaced supercells that a crystal's symmetry leaves to be computed.

    ``supercell`` is (3, 3), with the supercell's vectors as rows in units of the crystal's.
    ``born`` is phonopy's file of Born charges and the dielectric tensor, if there is one.
    """

    def __init__(self, atoms: Atoms, supercell: np.ndarray, born: Path | None = None) -> None:
        self.atoms = atoms
        self.supercell = supercell
        self.born = born
        phonopy = self._new_phonopy()
        phonopy.generate_displacements(distance=PHONONS.displacement)
        self.phonopy = phonopy
        self.frames = [self._as_atoms(cell) for cell in phonopy.supercells_with_displacements]
        self.dielectric = None if born is None else _read_born(born, phonopy)

    def _new_phonopy(self) -> Any:
        """Return a Phonopy object whose primitive cell is the crystal's cell as it was given."""
        phonopy = require("phonopy", "phonons")
        atoms = self.atoms
        moments = atoms.get_initial_magnetic_moments()
        cell = phonopy.structure.atoms.PhonopyAtoms(
            symbols=atoms.get_chemical_symbols(),
            cell=atoms.cell.array,
            scaled_positions=atoms.get_scaled_positions(),
            masses=atoms.get_masses(),
            magnetic_moments=moments if moments.any() else None,
        )
        # phonopy holds a supercell's vectors as columns.
        matrix = self.supercell.T
        with warnings.catch_warnings():
            # A supercell with less symmetry than the crystal only takes more displacements.
            warnings.filterwarnings("ignore", "Warning: Point group symmetries")
            return phonopy.Phonopy(cell, matrix, "P", symprec=PHONONS.symmetry_precision)

    def scaled(self, factor: float) -> Displacements:
        """Return those of the same crystal with all lengths multiplied by a factor."""
        atoms = self.atoms.copy()
        atoms.set_cell(atoms.cell * factor, scale_atoms=True)
        return Displacements(atoms, self.supercell, self.born)

    def _as_atoms(self, cell: Any) -> Atoms:
        atoms = Atoms(cell.symbols, cell.positions, cell=cell.cell, pbc=True)
        if cell.magnetic_moments is not None:
            atoms.set_initial_magnetic_moments(cell.magnetic_moments)
        return atoms


class Harmonic:
    """The harmonic crystal that one `Response` to the `Displacements` describes."""

    def __init__(
        self,
        displacements: Displacements,
        response: Response,
        mesh_width: float = PHONONS.mesh_width,
    ) -> None:
        self._displacements = displacements
        self._mesh_width = mesh_width
        self.response = response
        self.volume = displacements.atoms.get_volume()
        self._cell = displacements.atoms.cell
        # A copy shares the supercell's symmetry, which takes far longer than all that follows.
        self.phonopy = copy(displacements.phonopy)
        self.phonopy.dataset = deepcopy(displacements.phonopy.dataset)
        self.phonopy.forces = response.forces
        self.phonopy.produce_force_constants(calculate_full_force_constants=False, show_drift=False)
        self.phonopy.symmetrize_force_constants(show_drift=False)
        if displacements.dielectric:
            self.phonopy.nac_params = displacements.dielectric

    def frequencies(self, q: np.ndarray, direction: np.ndarray | None = None) -> np.ndarray:
        """Return (Q, 3 × atoms) in THz for wave vectors (Q, 3). Imaginary ones are negative.

        In a polar crystal, those at Γ depend on the ``direction`` from which it is approached.
        """
        return np.array(self.phonopy.run_qpoints(q, nac_q_direction=direction).frequencies)

    @cached_property
    def mesh(self) -> Any:
        """phonopy's mesh over the Brillouin zone: ``qpoints``, ``weights`` and ``frequencies``."""
        counts = np.ceil(self._mesh_width * self._cell.reciprocal().lengths()).astype(int)
        return self.phonopy.run_mesh(counts, is_gamma_center=True)

    @cached_property
    def on_coarser_mesh(self) -> Harmonic:
        """The same crystal with fewer wave vectors, which shows the error of a sum over them."""
        return Harmonic(self._displacements, self.response, PHONONS.coarser_mesh_width)

    @cached_property
    def imaginary(self) -> list[tuple[np.ndarray, float]]:
        """The wave vectors that have an imaginary frequency, each with its lowest, worst first."""
        lowest = self.mesh.frequencies[:, 0]
        limit = -PHONONS.least_imaginary * abs(self.mesh.frequencies).max()
        rows = [row for row in np.argsort(lowest) if lowest[row] < limit]
        return [(self.mesh.qpoints[row], float(lowest[row])) for row in rows]

    @property
    def imaginary_share(self) -> float:
        """The share of all modes that are imaginary."""
        return float(
            np.average((self.mesh.frequencies < 0).mean(axis=1), weights=self.mesh.weights)
        )

    def heat_capacity(self, temperatures: np.ndarray, all_modes: bool = False) -> np.ndarray:
        """Return the heat capacity at constant volume, in J/K for a mole of cells.

        With ``all_modes``, an imaginary one counts as a real one of its size, and is not left out.
        """
        ratios, weights = self._quanta_over_kt(temperatures, all_modes)
        by_mode = ratios**2 * np.exp(-ratios) / np.expm1(-ratios) ** 2
        return units.kB * by_mode @ weights / JOULES_PER_MOLE

    def free_energy(self, temperatures: np.ndarray) -> np.ndarray:
        """Return the free energy of the vibrations in eV for one cell, with the zero point."""
        ratios, weights = self._quanta_over_kt(temperatures)
        return units.kB * temperatures * ((ratios / 2 + np.log(-np.expm1(-ratios))) @ weights)

    def density_of_states(self, edges: np.ndarray) -> np.ndarray:
        """Return the modes of one cell for each THz, between each two of these frequencies."""
        frequencies = self.mesh.frequencies
        weights = np.repeat(self.mesh.weights / self.mesh.weights.sum(), frequencies.shape[1])
        return np.histogram(frequencies.ravel(), edges, weights=weights)[0] / np.diff(edges)

    @cached_property
    def _residuals(self) -> np.ndarray:
        """(D, cells, atoms of a cell, 3): the forces that the force constants do not explain."""
        from phonopy.harmonic.force_constants import compact_fc_to_full_fc

        constants = compact_fc_to_full_fc(self.phonopy.primitive, self.phonopy.force_constants)
        explained = [
            -np.einsum("a,jab->jb", moved["displacement"], constants[moved["number"]])
            for moved in self.phonopy.dataset["first_atoms"]
        ]
        residuals = self.response.forces - np.array(explained)
        # In phonopy's supercell, the images of each atom follow each other.
        by_atom = residuals.reshape(len(residuals), len(self.phonopy.primitive), -1, 3)
        return by_atom.swapaxes(1, 2)

    @property
    def resting_force(self) -> float:
        """The largest force in eV/Å on an atom of the crystal that is not displaced."""
        return float(np.linalg.norm(self._residuals.mean(axis=(0, 1)), axis=1).max())

    @property
    def force_noise(self) -> float:
        """The standard deviation of a force component in eV/Å, from what symmetry forbids.

        The median passes over the few large anharmonic forces around the displaced atom.
        """
        scatter = self._residuals - self._residuals.mean(axis=(0, 1))
        return float(median_abs_deviation(scatter, axis=None, scale="normal"))

    def _quanta_over_kt(
        self, temperatures: np.ndarray, all_modes: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return hν / kT (temperatures, modes) of the real modes, and their weights (modes,).

        The three translations at Γ are no vibrations, and are left out.
        """
        frequencies = abs(self.mesh.frequencies) if all_modes else self.mesh.frequencies.copy()
        at_gamma = np.flatnonzero(~self.mesh.qpoints.any(axis=1))[0]
        frequencies[at_gamma, np.argsort(abs(frequencies[at_gamma]))[:3]] = 0
        weights = np.broadcast_to(self.mesh.weights[:, None], frequencies.shape)
        is_real = frequencies > 0
        quanta = EV_PER_THZ * frequencies[is_real]
        ratios = quanta / (units.kB * temperatures[..., None])
        return ratios, weights[is_real] / self.mesh.weights.sum()


def thermal_pressure(crystals: Sequence[Harmonic], temperature: float, degree: int = 3) -> Any:
    """Return the pressure in eV/Å³ as a polynomial in the volume, fitted to these crystals.

    It is the pressure of the resting crystal, less the slope of the vibrations' free energy.
    """
    volumes = [crystal.volume for crystal in crystals]
    resting = Polynomial.fit(volumes, [crystal.response.pressure for crystal in crystals], degree)
    free_energies = [crystal.free_energy(np.array(temperature)) for crystal in crystals]
    return resting - Polynomial.fit(volumes, free_energies, degree).deriv()


def thermal_volume(crystals: Sequence[Harmonic], temperature: float, degree: int) -> float:
    """Return the volume in Å³ at zero pressure, or NaN if it lies outside those of the crystals."""
    volumes = [crystal.volume for crystal in crystals]
    pressure = thermal_pressure(crystals, temperature, degree)
    roots = pressure.roots()
    roots = roots[np.isreal(roots)].real
    is_inside = (min(volumes) <= roots) & (roots <= max(volumes))
    stable = roots[is_inside & (pressure.deriv()(roots) < 0)]
    return float(stable[0]) if len(stable) else math.nan


def expansion_coefficient(crystals: Sequence[Harmonic], temperature: float, degree: int) -> float:
    """Return d ln V / dT in 1/K, as a central difference over 2% of the temperature."""
    below, above = (thermal_volume(crystals, f * temperature, degree) for f in (0.99, 1.01))
    return math.log(above / below) / (0.02 * temperature)


def _read_born(path: Path, phonopy: Any) -> dict[str, Any]:
    """Read a BORN file. Its charges are in e, and the unit on its first line is not used."""
    from phonopy.file_IO import parse_BORN_from_strings

    text = path.read_text(encoding="utf-8-sig")
    try:
        values = parse_BORN_from_strings(text, phonopy.primitive, PHONONS.symmetry_precision)
    except (ValueError, IndexError, RuntimeError) as error:
        raise InputError(f"{path} is no BORN file of this crystal: {error}") from None
    if not values:
        raise InputError(f"{path} is no BORN file of this crystal")
    return {**values, "factor": units.Hartree * units.Bohr}
