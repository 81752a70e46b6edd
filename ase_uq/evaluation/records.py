"""The dataclasses that hold the results of `evaluate`. `Figures` contains all the others.

The model's bar is always shown beside a "constant bar": a baseline that is calibrated on the same
structures and is the same for every atom. S counts the test structures, and A their atoms. The
field names are the keys of a JSON report.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ase_uq.evaluation.metrics import Coverage
from ase_uq.evaluation.quality import BarQuality


@dataclass(frozen=True)
class Subset:
    """The coverage of the model's bar and of the constant bar, on a subset of the test errors."""

    bar: Coverage
    constant_bar: Coverage


@dataclass(frozen=True)
class Quantity:
    """The errors and the quality of the bars for one quantity: energies or forces."""

    mae: float
    """In eV, or in eV/Å for a force component, like ``rmse``."""
    rmse: float
    bar: BarQuality
    constant_bar: BarQuality
    by_element: dict[str, Subset]
    """By symbol: the atoms of that element, or for energies the structures that contain it."""
    by_size: dict[str, Subset]
    """By ranges of the number of atoms in the structure."""
    by_distance: dict[str, Subset]
    """By ranges of the latent distance from the training set."""


@dataclass(frozen=True)
class ErrorSize:
    """The mean absolute and the root mean square error."""

    mae: float
    rmse: float


@dataclass(frozen=True)
class Errors:
    """The errors of a set of structures. A quantity without labels is None."""

    structures: int
    """How many structures the set has."""
    energy: ErrorSize | None
    """Of the total energy, in eV."""
    energy_per_atom: ErrorSize | None
    """In eV per atom."""
    forces: ErrorSize | None
    """Of a force component, in eV/Å."""
    stress_gpa: ErrorSize | None
    """Of a stress component, in GPa."""


@dataclass(frozen=True)
class Group:
    """The results for the structures that share a value of the ``group_by`` key, or a file."""

    errors: Errors
    others: Errors
    """The errors of all other groups together."""
    coverage: dict[str, Coverage]
    """The coverage of the ``"energy"`` bars and, with force labels, of the ``"force"`` bars."""


@dataclass(frozen=True)
class Outlier:
    """One of the structures with the largest errors."""

    name: str
    atoms: int
    energy_error: float
    """Prediction minus label, in eV."""
    force_error: float | None
    """The length of the force error on its worst atom, in eV/Å."""


@dataclass(frozen=True)
class Details:
    """The arrays behind the figures, for plotting. They are left out of a JSON report."""

    energy: dict[str, np.ndarray]
    """Each structure's absolute ``errors``, latent ``distances``, ``bars`` and ``constant_bars``,
    and the calibration curves ``curve`` and ``constant_curve``."""
    forces: dict[str, np.ndarray] | None
    """The same arrays for the atoms with force labels, or None if no force bars were tested."""
    labels: np.ndarray
    """(S,): the reference energies in eV."""
    residuals: np.ndarray
    """(S,): the predicted minus the reference energies, in eV."""
    sizes: np.ndarray
    """(S,): the number of atoms in each structure."""
    numbers: list[np.ndarray]
    """The atomic numbers of each structure."""
    calibration_distances: np.ndarray
    """The latent distances of the calibration structures."""
    cutoff: float
    """The latent distance beyond which a structure is out of distribution."""
    force_labels: np.ndarray
    """(A, 3): the reference forces in eV/Å, or NaN where there are none."""
    force_residuals: np.ndarray
    """(A, 3): the predicted minus the reference forces in eV/Å, or NaN likewise."""
    groups: np.ndarray
    """(S,): the name of each structure's group."""


@dataclass(frozen=True)
class Figures:
    """All that an evaluation has measured."""

    structures: int
    """How many test structures were scored."""
    reused: int
    """How many were used in training or calibration, or repeat an earlier test structure. They are
    left out, unless no others remain."""
    calibration_structures: int
    """How many structures the bars were calibrated on."""
    alpha: float
    """The share of errors that may fall outside the bars."""
    scale: str
    """The name of what the bars are proportional to."""
    force_coverage: str
    """Whether force bars are to cover each ``"atom"``, or a whole ``"structure"`` at once."""
    out_of_distribution: float
    """The share of the structures that are flagged as out of distribution."""
    ood_quantile: float
    """The quantile of the calibration distances that is the cutoff for that flag."""
    infinite_bars: int
    """How many structures have an infinite energy bar."""
    energy: Quantity
    forces: Quantity | None
    details: Details = field(repr=False, compare=False)
    energy_per_atom: Quantity | None = None
    """The energy's figures per atom. They are given only if some structure is periodic."""
    errors: dict[str, Errors] = field(default_factory=dict)
    """The errors of the ``"test"`` structures and, if they were given, the ``"training"`` ones."""
    group_by: str = "file"
    """The key of ``atoms.info`` that defines the ``groups``, or "file"."""
    groups: dict[str, Group] = field(default_factory=dict)
    worst: list[Outlier] = field(default_factory=list)
    """The structures with the largest errors."""
    repeats: list[str] = field(default_factory=list)
    """The names of the ``reused`` structures."""
    all_reused: bool = False
    """Whether every test structure is ``reused``, so that the test proves nothing."""
    shipped_for: str | None = None
    """The level of theory that the bars were made for, if they came with the package."""

    @property
    def quantities(self) -> dict[str, Quantity]:
        """The ``energy``, per atom where the structures are periodic, and the ``force``."""
        kinds = {"energy": self.energy_per_atom or self.energy, "force": self.forces}
        return {name: quantity for name, quantity in kinds.items() if quantity is not None}

    def unit(self, name: str) -> str:
        """Return the unit in which the ``energy`` or ``force`` is shown."""
        if name == "force":
            return "meV/Å"
        return "meV/atom" if self.energy_per_atom else "meV"

    def size(self, name: str, errors: Errors) -> ErrorSize | None:
        """Pick from ``errors`` the ``energy`` or ``force`` entry that is shown, in eV or eV/Å."""
        if name == "force":
            return errors.forces
        return errors.energy_per_atom if self.energy_per_atom else errors.energy
