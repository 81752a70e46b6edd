"""`thermochemistry`: a molecule's frequencies, zero-point energy and Gibbs energy, with bars.

The molecule is first taken to the minimum or the saddle next to it. With an oracle, that is the
reference's, and ``numbers/labelled_hessian.py`` gets the Hessian there from few labels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
from ase import Atoms, units
from matplotlib.figure import Figure

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import InputError, check_counts
from ase_uq.observables.molecular_vibrations import GAS, Point, symmetry_number_of
from ase_uq.observables.spread import Spread
from ase_uq.reference.oracles import Oracle
from ase_uq.storage.files import PathLike, replacing
from ase_uq.structures.electronic_state import is_molecule
from ase_uq.structures.geometry import join_across_vacuum
from ase_uq.uncertainty.estimate import Estimate, rounded
from ase_uq.workflows.numbers import common
from ase_uq.workflows.numbers.molecule_search import ReferenceSearch, points_by_model
from ase_uq.workflows.numbers.stationary import (
    largest_move,
)

KCAL_PER_MOL = units.kcal / units.mol
"""1 kcal/mol in eV."""


MOST_ATOMS = 300
"""A larger molecule is refused."""


@dataclass(frozen=True)
class Thermochemistry:
    """A molecule at a minimum or a saddle, as an ideal gas at 1 atm. It prints as a summary."""

    temperature: float
    """K."""
    symmetry_number: int
    """The rotational symmetry number."""
    moved: float
    """Å by which the furthest atom has moved from the given structure."""
    labels: int
    """The reference calculations, with those that found the stationary point."""
    hessian_labels: int
    """How many of them displaced the molecule for its Hessian."""
    directory: Path | None
    """The run folder, if there was an oracle."""
    points: Spread[Point] = field(repr=False)
    """The geometry, energy and Hessian, with their variants."""

    @property
    def atoms(self) -> Atoms:
        """The molecule at its stationary point."""
        return self.points.value.atoms.copy()

    @property
    def order(self) -> int:
        """How many modes are imaginary: none at a minimum, and one at a saddle."""
        return self.points.value.order

    @property
    def frequencies(self) -> Estimate:
        """In cm⁻¹, ascending, with imaginary ones negative, and without the rigid motions."""
        return self.points.estimate(lambda point: point.frequencies, "cm⁻¹")

    @property
    def zero_point_energy(self) -> Estimate:
        """In eV, without the imaginary mode of a saddle."""
        return self._energy(lambda point: point.zero_point_energy(self.order))

    @property
    def gibbs(self) -> Estimate:
        """In eV, with the electronic energy."""
        return self._energy(self._gibbs_of)

    @property
    def gibbs_correction(self) -> Estimate:
        """The Gibbs energy less the electronic energy, in eV."""
        return self._energy(lambda point: self._gibbs_of(point) - point.energy)

    @property
    def notes(self) -> list[str]:
        """What is amiss with the molecule, what the bars leave out, and what would narrow them."""
        notes = []
        if self.order > 1:
            notes.append(
                f"this point has {self.order} imaginary modes, so it is neither a minimum nor a "
                "transition state. Displace it along one of them, and relax it"
            )
        soft = int(np.sum(self.points.value.frequencies[self.order :] < GAS.softest_mode))
        if soft:
            modes = "mode has" if soft == 1 else "modes have"
            notes.append(f"{soft} soft {modes} the entropy of one at {GAS.softest_mode:g} cm⁻¹")
        notes.append(f"the bars: {self.points.reason}")
        notes.append("they leave out anharmonicity, other conformers, solvent and the DFT itself")
        if self.directory is None and self.points.variants:
            count = len(self.points.value.frequencies)
            notes.append(f"{common.ASK_FOR_AN_ORACLE}, from {count} jobs and a relaxation")
        return notes

    def __str__(self) -> str:
        kind = ("a minimum", "a saddle", "a saddle of higher order")[min(self.order, 2)]
        rows = {
            "structure": f"{kind}, {self.moved:.3f} Å from the given one",
            "symmetry number": str(self.symmetry_number),
            "frequencies": str(self.frequencies),
        }
        energies = {
            "zero-point energy": self.zero_point_energy,
            f"Gibbs energy at {self.temperature:g} K": self.gibbs,
            "  less the electronic energy": self.gibbs_correction,
        }
        for name, estimate in energies.items():
            in_kcal = rounded(estimate.value / KCAL_PER_MOL, estimate.uncertainty / KCAL_PER_MOL)
            rows[name] = f"{estimate}, or {in_kcal} kcal/mol"
        if self.directory:
            rows["labels"] = (
                f"{self.labels} in {self.directory}, {self.hessian_labels} for the Hessian"
            )
        return common.table(rows, self.notes)

    def save(self, folder: PathLike) -> None:
        """Write the structure, the frequencies and the Gibbs energy, as tables and as a picture."""
        folder = Path(folder).expanduser()
        frequencies = self.frequencies
        temperatures = self.temperature * np.linspace(0.1, 2, 39)
        corrections = self._energy(
            lambda point: [self._gibbs_of(point, value) - point.energy for value in temperatures]
        )
        folder.mkdir(exist_ok=True)
        columns = {"frequency_per_cm": frequencies.value, "bar": frequencies.uncertainty}
        common.write_csv(folder / "frequencies.csv", columns)
        columns = {"temperature_K": temperatures}
        for unit, size in (("eV", 1.0), ("kcal_per_mol", KCAL_PER_MOL)):
            columns[f"gibbs_correction_{unit}"] = corrections.value / size
            columns[f"bar_{unit}"] = corrections.uncertainty / size
        common.write_csv(folder / "gibbs.csv", columns)
        with replacing(folder / "structure.extxyz") as scratch:
            ase.io.write(scratch, self.atoms)
        with replacing(folder / "thermo.png") as scratch:
            _figure(frequencies, temperatures, corrections).savefig(scratch, dpi=130)

    def _gibbs_of(self, point: Point, temperature: float | None = None) -> float:
        return point.gibbs(temperature or self.temperature, self.order, self.symmetry_number)

    def _energy(self, function: Any) -> Estimate:
        points = self.points
        if self.order > 1:
            points = points.without_bar("the point is neither a minimum nor a transition state")
        return points.estimate(function, "eV")


def thermochemistry(
    calc: UncertainCalculator,
    atoms: Atoms,
    *,
    temperature: float = 298.15,
    oracle: Oracle | PathLike | None = None,
    saddle: bool = False,
    symmetry_number: int | None = None,
    tolerance: float = 0.1 * KCAL_PER_MOL,
    max_labels: int | None = None,
    max_atoms: int | None = None,
    directory: PathLike | None = None,
    executor: Executor | None = None,
    time_limit: float | None = None,
    seed: int = 0,
) -> Thermochemistry:
    """Compute a molecule's frequencies and Gibbs energy at the minimum or the saddle next to it.

    Parameters
    ----------
    atoms
        The molecule, which is not changed. A result of `relax` or `neb` needs the fewest labels.
    temperature
        In K.
    saddle
        Look for a saddle, also if the structure is too rough to show one.
    symmetry_number
        The rotational symmetry number. By default it comes from the shape.
    tolerance
        With an oracle, modes are labelled again until the Gibbs energy's bar is under this, in eV
        (0.1 kcal/mol).
    oracle, max_atoms, executor, time_limit
        As for `ActiveLearner`.
    max_labels, directory
        The budget of jobs (200), and the run folder (``ase-uq-thermo``). The folder of a search has
        the label of its result already.
    """
    start = common.checked_structure(calc, atoms)
    _check_arguments(start, temperature, tolerance, symmetry_number)
    inquiry = common.inquiry_for(
        "thermo", oracle, max_labels, max_atoms, directory, executor, time_limit
    )
    if inquiry is None:
        points = points_by_model(calc, start, saddle, seed)
        counts = 0, 0
    else:
        by_labels = ReferenceSearch(calc, inquiry, temperature, tolerance, seed)
        points = by_labels.points(inquiry.folder.store.labelling.in_state_of_input(start), saddle)
        counts = inquiry.labels + by_labels.relaxation_labels, by_labels.hessian_labels
    found = points.value.atoms
    return Thermochemistry(
        temperature,
        symmetry_number or symmetry_number_of(found),
        largest_move(found.positions - start.positions),
        *counts,
        inquiry.folder.path if inquiry else None,
        points,
    )


def top_of_band(path: Path, frames: Sequence[Atoms]) -> Atoms | None:
    """Return the highest image of a file that ``learn --neb`` wrote, or None for any other file."""
    if path.name.startswith("unfinished-band"):
        raise InputError(f"{path} has not converged, so its top is no saddle. Finish the search")
    if not path.name.startswith("band-") or len(frames) < 3 or any(a.calc is None for a in frames):
        return None
    return max(frames[1:-1], key=lambda atoms: atoms.get_potential_energy())


def _check_arguments(
    atoms: Atoms, temperature: float, tolerance: float, symmetry_number: int | None
) -> None:
    """Refuse what is no free molecule. One in a box is made whole, in place."""
    for name, value in (("temperature", temperature), ("tolerance", tolerance)):
        if not 0 < value < math.inf:
            raise InputError(f"the {name} must be above zero, not {value}")
    if symmetry_number is not None:
        check_counts(symmetry_number=symmetry_number)
    if not is_molecule(atoms):
        raise InputError("an ideal gas needs a molecule. For a crystal, use phonons")
    if atoms.constraints:
        raise InputError("a molecule of a gas is free, so remove its constraints")
    if len(atoms) > MOST_ATOMS:
        raise InputError(f"the molecule must have at most {MOST_ATOMS} atoms")
    join_across_vacuum(atoms, atoms.pbc)


def _figure(frequencies: Estimate, temperatures: np.ndarray, corrections: Estimate) -> Figure:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    modes, thermal = figure.subplots(1, 2)
    bars = np.where(np.isfinite(frequencies.uncertainty), frequencies.uncertainty, np.nan)
    numbers = np.arange(1, len(bars) + 1)
    modes.errorbar(numbers, frequencies.value, bars, fmt="o", ms=3, capsize=2)
    modes.axhline(0, color="grey", lw=0.5)
    modes.set(xlabel="mode", ylabel="frequency (cm⁻¹)")
    modes.xaxis.get_major_locator().set_params(integer=True)
    in_kcal = corrections.value / KCAL_PER_MOL, corrections.uncertainty / KCAL_PER_MOL
    common.line_with_band(thermal, temperatures, *in_kcal)
    thermal.set(xlabel="temperature (K)", ylabel="Gibbs less electronic energy (kcal/mol)")
    figure.suptitle(common.title_of_bars(corrections), fontsize="medium")
    return figure
