"""`phonons`: a crystal's frequencies, heat capacity and thermal expansion, with error bars.

With an oracle, the reference computes each of phonopy's displacements, so the result rests on
labels alone. Symmetry leaves so few of them that no model could save any.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms, units

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import InputError
from ase_uq.learning.storage.inquiry import Inquiry
from ase_uq.observables.lattice_dynamics import (
    PHONONS,
    Displacements,
    Harmonic,
    Response,
    expansion_coefficient,
    thermal_pressure,
)
from ase_uq.observables.spread import Spread
from ase_uq.reference.oracles import Oracle
from ase_uq.storage.files import PathLike
from ase_uq.structures.electronic_state import charge_and_multiplicity
from ase_uq.structures.supercells import repeat_counts
from ase_uq.structures.vacuum import filled_axes
from ase_uq.uncertainty.estimate import Estimate
from ase_uq.workflows.numbers import common
from ase_uq.workflows.numbers.phonon_files import write_phonon_files

NONMETALS = frozenset("H B C N O F Si P S Cl Ge As Se Br Sb Te I".split())  # noqa: SIM905
"""A compound with one of these elements may be a polar insulator."""


@dataclass(frozen=True)
class PhononWorkflowSettings:
    """The limits and the volumes of `phonons`. The values were set by hand."""

    most_atoms: int = 5000
    """A larger supercell is refused, since its force constants would not fit into memory."""
    relaxed_force: float = 0.003
    """eV/Å. The force to which ``relax`` takes the crystal."""
    noted_force: float = 0.03
    """eV/Å. A note says that the crystal is not relaxed if an atom feels more."""
    noted_pressure: float = 0.5
    """GPa. It also says so at a larger pressure."""
    strain_step: float = 0.012
    """The linear strain between two volumes of the quasi-harmonic expansion."""
    volumes: int = 4
    """How many such volumes are fitted. They give a cubic in the volume."""
    furthest_step: int = 6
    """No volume is more steps than this from the crystal's own."""
    most_imaginary_share: float = 0.05
    """With a larger share of imaginary modes, the heat capacity means nothing and has no bar."""
    shown_temperature: float = 300.0
    """K. The temperature of the printed heat capacity."""


SETTINGS = PhononWorkflowSettings()
HEAT_CAPACITY = "heat capacity"
"""The one quantity here whose bars could be measured for a model without a posterior."""


@dataclass
class Phonons:
    """The harmonic vibrations of a crystal. It prints as a summary."""

    atoms: Atoms
    """The crystal that they are of. With ``relax``, it is the relaxed one."""
    supercell: np.ndarray
    """(3, 3): the vectors of the supercell as rows, in units of the crystal's."""
    _calc: UncertainCalculator = field(repr=False)
    _inquiry: Inquiry | None = field(repr=False)
    _displacements: Displacements = field(repr=False)
    _seed: int = field(repr=False)
    _relaxation_labels: int = field(repr=False)
    _by_step: dict[int, Spread[Harmonic]] = field(default_factory=dict, repr=False)
    """The crystals that have been computed, by their steps of strain from the given one."""

    def __post_init__(self) -> None:
        self._at_step(0)

    @property
    def labels(self) -> int:
        """The reference calculations so far. `thermal_expansion` adds some."""
        return self._inquiry.labels + self._relaxation_labels if self._inquiry else 0

    @property
    def imaginary(self) -> list[tuple[np.ndarray, float]]:
        """The wave vectors with imaginary modes, each with its lowest in THz, worst first."""
        return self.harmonic.value.imaginary

    @property
    def harmonic(self) -> Spread[Harmonic]:
        """The force constants, with their variants."""
        return self._at_step(0)

    @property
    def vibrations(self) -> Spread[Harmonic]:
        """The same for frequencies, whose bars are measured only for a model with a posterior."""
        alpha = self.harmonic.alpha if self._inquiry else common.stated_alpha(self._calc)
        return replace(self.harmonic, alpha=alpha)

    def frequencies(self, q: Any) -> Estimate:
        """Return the frequencies in THz, ascending, with imaginary ones as negative numbers.

        ``q`` is one wave vector (3,) or several (Q, 3), in the reciprocal basis of `atoms`.
        """
        vectors = np.asarray(q, dtype=float)
        if vectors.ndim not in (1, 2) or vectors.shape[-1] != 3 or not np.isfinite(vectors).all():
            raise InputError(f"q must be three numbers, or a list of such, and not {q!r:.60}")
        shape = (*vectors.shape[:-1], -1)
        rows = vectors.reshape(-1, 3)
        return self.vibrations.estimate(lambda found: found.frequencies(rows).reshape(shape), "THz")

    def heat_capacity(self, temperature: Any) -> Estimate:
        """Return the heat capacity at constant volume, in J/K for a mole of cells like `atoms`."""
        temperatures = _checked_temperatures(temperature)
        crystal = self.harmonic
        # Counting all modes keeps a variant's value from jumping as a mode turns imaginary.
        of_all = crystal.estimate(lambda found: found.heat_capacity(temperatures, True), "J/K/mol")
        value = crystal.value.heat_capacity(temperatures)
        of_mesh = crystal.value.on_coarser_mesh.heat_capacity(temperatures) - value
        bar = np.linalg.norm([of_all.uncertainty, of_mesh, of_all.value - value], axis=0)
        reason = of_all.reason
        if crystal.value.imaginary_share > SETTINGS.most_imaginary_share:
            bar = np.full(value.shape, np.inf)
            reason = "the crystal is unstable, and its real modes alone count"
        elif self.imaginary:
            reason += ". The crystal is unstable, so the bar includes what its imaginary modes lack"
        return replace(of_all, value=value, uncertainty=bar, reason=reason)

    def thermal_expansion(self, temperature: Any) -> Estimate:
        """Return the quasi-harmonic expansion of the volume at zero pressure, in 1/K.

        This needs the phonons at three or more further volumes, and an oracle then labels those.
        """
        temperatures = _checked_temperatures(temperature)
        if not filled_axes(self.atoms).all():
            raise InputError("the expansion of the volume needs a crystal without vacuum")
        estimates = [self._expansion_at(float(value)) for value in temperatures.ravel()]
        values = np.reshape([estimate.value for estimate in estimates], temperatures.shape)
        bars = np.reshape([estimate.uncertainty for estimate in estimates], temperatures.shape)
        worst = max(estimates, key=lambda estimate: estimate.uncertainty)
        return replace(worst, value=values, uncertainty=bars, alpha=self.vibrations.alpha)

    @cached_property
    def notes(self) -> list[str]:
        """What is amiss with the crystal, what the bars leave out, and what would narrow them."""
        crystal = self.harmonic.value
        notes = []
        if self.imaginary:
            q, frequency = self.imaginary[0]
            place = ", ".join(f"{value + 0:.3g}" for value in q.round(3))
            notes.append(
                f"there are imaginary modes, down to {-frequency:.3g}i THz at q = ({place}). The "
                "crystal is unstable, or the supercell is too small"
            )
        is_bulk = filled_axes(self.atoms).all()
        remedy = "relax=True (--relax) relaxes it first" if is_bulk else "Relax it first"
        if crystal.resting_force > SETTINGS.noted_force:
            force = f"{crystal.resting_force:.2f} eV/Å"
            notes.append(f"the crystal is not relaxed: an atom feels {force}. {remedy}")
        pressure = crystal.response.pressure / units.GPa
        if is_bulk and abs(pressure) > SETTINGS.noted_pressure:
            notes.append(f"the cell is not relaxed: its pressure is {pressure:.2g} GPa. {remedy}")
        elements = set(self.atoms.symbols)
        if len(elements) > 1 and elements & NONMETALS and self._displacements.born is None:
            notes.append(
                "if this is an insulator, its optical modes near Γ lack their LO–TO splitting. "
                "Give its Born charges in phonopy's BORN file, with born= (--born)"
            )
        notes.append(f"the bars: {self.harmonic.reason}")
        notes.append("they leave out the size of the supercell, anharmonicity and the DFT itself")
        if self._inquiry is None and self.harmonic.variants:
            count = len(self._displacements.frames)
            notes.append(f"{common.ASK_FOR_AN_ORACLE}, from {count} of its jobs")
        return notes

    def save(self, folder: PathLike, expansion: bool = False) -> None:
        """Write the bands, density of states and heat capacity as CSV files and as one picture.

        The folder also gets ``phonopy_params.yaml``, and with ``expansion`` the thermal expansion.
        """
        write_phonon_files(self, Path(folder).expanduser(), expansion)

    def summary(
        self, temperature: float = SETTINGS.shown_temperature, expansion: bool = False
    ) -> str:
        """Return the highest frequency and the thermal properties as a table, with the `notes`."""
        highest = self.vibrations.estimate(lambda found: found.mesh.frequencies.max(), "THz")
        rows: dict[str, Any] = {
            "supercell": f"{len(self._displacements.frames[0])} atoms",
            "highest frequency": highest,
            f"heat capacity at {temperature:g} K": self.heat_capacity(temperature),
        }
        notes = list(self.notes)
        if expansion:
            found = self.thermal_expansion(temperature)
            in_ppm = replace(found, value=1e6 * found.value, uncertainty=1e6 * found.uncertainty)
            rows[f"volume expansion at {temperature:g} K"] = replace(in_ppm, unit="ppm/K")
            notes.append(f"the expansion: {found.reason}")
        if self._inquiry:
            rows["labels"] = f"{self.labels}, in {self._inquiry.folder.path}"
        return common.table(rows, notes)

    def __str__(self) -> str:
        return self.summary()

    def _at_step(self, step: int) -> Spread[Harmonic]:
        """Return the harmonic crystal at this many steps of strain, and compute it if it is new."""
        if step not in self._by_step:
            displacements = self._displacements.scaled(1 + step * SETTINGS.strain_step)
            responses = self._responses(displacements, step)
            self._by_step[step] = responses.map(lambda response: Harmonic(displacements, response))
        return self._by_step[step]

    def _responses(self, displacements: Displacements, step: int) -> Spread[Response]:
        frames = displacements.frames
        if self._inquiry is None:
            return common.by_the_model(
                self._calc,
                lambda calc: Response.by(calc, frames),
                frames[0],
                self._seed,
                HEAT_CAPACITY,
            )
        response = Response.of(self._inquiry.label(frames))
        noise = Harmonic(displacements, response).force_noise
        rng = np.random.default_rng([self._seed, step + SETTINGS.furthest_step])
        draws = rng.normal(0, noise, (common.MEMBERS, *response.forces.shape))
        scales = rng.normal(1, PHONONS.anharmonic_share, (common.MEMBERS, 1, 1, 1))
        variants = [response._replace(forces=forces) for forces in scales * response.forces + draws]
        reason = f"the finite displacement, and the reference's noise of {noise:.1g} eV/Å"
        return Spread.of_noise(response, variants, reason, self._calc.settings.alpha)

    def _expansion_at(self, temperature: float) -> Estimate:
        """Return the expansion, from the volumes around that of the crystal when this hot."""
        if math.isnan(self.harmonic.value.response.pressure):
            raise InputError("the thermal expansion needs the stress, and there is none")
        first = -1
        tried = set()
        while first not in tried and abs(first + 1) <= SETTINGS.furthest_step - 2:
            tried.add(first)
            spreads = [self._at_step(first + step) for step in range(SETTINGS.volumes)]
            crystals = [spread.value for spread in spreads]
            if not math.isnan(expansion_coefficient(crystals, temperature, degree=3)):
                return _expansion_from(spreads, temperature)
            first += 1 if thermal_pressure(crystals, temperature)(crystals[1].volume) > 0 else -1
        reason = f"the crystal has no stable volume near its own at {temperature:g} K"
        return Estimate(math.nan, math.inf, reason, self.harmonic.alpha, "1/K")


def phonons(
    calc: UncertainCalculator,
    atoms: Atoms,
    *,
    supercell: int | Sequence[Any] | None = None,
    oracle: Oracle | PathLike | None = None,
    born: PathLike | None = None,
    relax: bool = False,
    max_labels: int | None = None,
    max_atoms: int | None = None,
    directory: PathLike | None = None,
    executor: Executor | None = None,
    time_limit: float | None = None,
    seed: int = 0,
) -> Phonons:
    """Compute a crystal's harmonic phonons: the model's, or with an oracle the reference's.

    Parameters
    ----------
    atoms
        The crystal, which is not changed. Its bands fold unless this is a primitive cell.
    supercell
        One count, three counts, or a matrix whose rows are the supercell's vectors. By default it
        is 10 Å wide, or as wide as ``max_atoms`` allows.
    born
        phonopy's BORN file, with the dielectric tensor and the Born charges of a polar crystal.
    relax
        Relax the cell and the atoms first. Otherwise the crystal is taken as it is.
    oracle, max_atoms, executor, time_limit
        As for `ActiveLearner`.
    max_labels, directory
        The budget of jobs (200), and the run folder that keeps their labels (``ase-uq-phonons``).
    """
    crystal = common.checked_structure(calc, atoms)
    _check_is_crystal(crystal)
    del crystal.constraints
    inquiry = common.inquiry_for(
        "phonons", oracle, max_labels, max_atoms, directory, executor, time_limit
    )
    matrix = _supercell_matrix(crystal, supercell, max_atoms)
    born_path = None if born is None else Path(born).expanduser().absolute()
    displacements = Displacements(
        crystal, matrix, born_path
    )  # it refuses a bad file before any job
    relaxation_labels = 0
    if relax:
        crystal, relaxation_labels = _relaxed(calc, crystal, inquiry)
        displacements = Displacements(crystal, matrix, born_path)
    return Phonons(crystal, matrix, calc, inquiry, displacements, seed, relaxation_labels)


def _check_is_crystal(atoms: Atoms) -> None:
    if atoms.cell.rank < 3 or not filled_axes(atoms).any():
        raise InputError("phonons need a periodic crystal. For a molecule, use thermochemistry")
    state = charge_and_multiplicity(atoms)
    if state.get("charge", 0) != 0 or state.get("multiplicity", 1) != 1:
        raise InputError(
            "the cell states a charge or a spin, which is not that of its supercell. Give a "
            "neutral cell, with any magnetism as initial moments"
        )


def default_supercell(atoms: Atoms, max_atoms: int | None) -> np.ndarray:
    """Return the supercell (3, 3) of the usual width, or the widest that ``max_atoms`` allows."""
    widths = 1 / atoms.cell.reciprocal().lengths()
    counts = np.where(filled_axes(atoms), np.ceil(PHONONS.supercell_width / widths), 1)
    while max_atoms and counts.prod() * len(atoms) > max_atoms and counts.max() > 1:
        spans = np.where(counts > 1, counts * widths, 0)
        counts[np.isclose(spans, spans.max())] -= 1  # equal axes shrink together
    return np.diag(counts).astype(int)


def _supercell_matrix(atoms: Atoms, supercell: Any, max_atoms: int | None) -> np.ndarray:
    """Return the supercell (3, 3) that the user asked for, or else the default."""
    if supercell is None:
        matrix = default_supercell(atoms, max_atoms)
    elif np.shape(supercell) == (3, 3):
        matrix = np.array(supercell, dtype=float)
    else:
        matrix = np.diag(repeat_counts(atoms, supercell))
    copies = round(np.linalg.det(matrix)) if np.isfinite(matrix).all() else 0
    if copies < 1 or (matrix % 1).any():
        raise InputError("the supercell must be whole numbers with a positive determinant")
    if not 1 < copies * len(atoms) <= SETTINGS.most_atoms:
        raise InputError(
            f"the supercell must have from 2 to {SETTINGS.most_atoms:,} atoms, and it has "
            f"{copies * len(atoms):,}"
        )
    return matrix.astype(int)


def _relaxed(calc: UncertainCalculator, atoms: Atoms, inquiry: Inquiry | None) -> tuple[Atoms, int]:
    """Return the crystal with its cell and its atoms relaxed, and the labels that this took."""
    if not filled_axes(atoms).all():
        raise InputError("only a crystal without vacuum is relaxed here; relax this one first")
    if inquiry:
        return common.relaxed_by_reference(calc, atoms, inquiry, SETTINGS.relaxed_force, cell=True)
    return common.relaxed_by_model(calc, atoms, SETTINGS.relaxed_force, cell=True), 0


def _expansion_from(spreads: Sequence[Spread[Harmonic]], temperature: float) -> Estimate:
    """Return the expansion from several volumes. Its bar includes the fit and the mesh."""
    crystals = [spread.value for spread in spreads]
    weakest = max(spreads, key=lambda spread: spread.factor)
    variants = list(zip(*(spread.variants for spread in spreads), strict=False))
    together = Spread[Any](crystals, variants, weakest.factor, weakest.reason, weakest.alpha)
    if any(crystal.imaginary for crystal in crystals):
        together = together.without_bar("the crystal is unstable at one of the volumes")
    estimate = together.estimate(lambda some: expansion_coefficient(some, temperature, 3), "1/K")
    if together.variants and math.isinf(estimate.uncertainty):
        reason = f"variants of the model settle at other volumes. {common.ASK_FOR_AN_ORACLE}"
        return replace(estimate, reason=reason)
    of_fit = abs(expansion_coefficient(crystals, temperature, 2) - estimate.value)
    reason = f"{estimate.reason}. All lengths are scaled alike, and the atoms are not relaxed again"
    coarser = [crystal.on_coarser_mesh for crystal in crystals]
    of_mesh = expansion_coefficient(coarser, temperature, 3) - estimate.value
    bar = np.linalg.norm([estimate.uncertainty, *np.nan_to_num([of_fit, of_mesh])])
    return replace(estimate, uncertainty=bar, reason=reason)


def _checked_temperatures(temperature: Any) -> np.ndarray:
    temperatures = np.asarray(temperature, dtype=float)
    if not temperatures.size or not ((temperatures >= 0) & (temperatures < np.inf)).all():
        raise InputError(f"a temperature must not be negative, and this is {temperature!r:.60}")
    return np.maximum(temperatures, 1e-3)  # the formulas divide by it
