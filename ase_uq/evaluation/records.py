"""The figures of an evaluation."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ase_uq.evaluation.metrics import Coverage
from ase_uq.evaluation.quality import BarQuality


@dataclass(frozen=True)
class Subset:
    """How the two bars cover some of the test errors."""

    bar: Coverage
    constant_bar: Coverage


@dataclass(frozen=True)
class Quantity:
    """Errors in eV or eV/Å (by component for forces), and how the two bars did."""

    mae: float
    rmse: float
    bar: BarQuality
    constant_bar: BarQuality
    by_element: dict[str, Subset]
    by_size: dict[str, Subset]
    by_distance: dict[str, Subset]


@dataclass(frozen=True)
class Size:
    """The mean absolute and the root mean square error."""

    mae: float
    rmse: float


@dataclass(frozen=True)
class Errors:
    """The errors of some structures. What has no label is None."""

    structures: int
    energy: Size | None
    """In eV."""
    energy_per_atom: Size | None
    forces: Size | None
    """By component, in eV/Å."""
    stress_gpa: Size | None
    """By component."""


@dataclass(frozen=True)
class Group:
    """The structures that share a value of the key, or a file."""

    errors: Errors
    others: Errors
    """Those of all other groups together."""
    coverage: dict[str, Coverage]
    """Of the ``energy`` bars and, if the group has such labels, the ``force`` bars."""


@dataclass(frozen=True)
class Outlier:
    """One of the structures with the largest errors."""

    name: str
    atoms: int
    energy_error: float
    """Prediction minus label, in eV."""
    force_error: float | None
    """Of its worst atom, in eV/Å."""


@dataclass(frozen=True)
class Details:
    """What the plots need."""

    energy: dict[str, np.ndarray]
    """``errors``, ``distances``, ``bars`` and ``curve``, and the ``constant_`` last two."""
    forces: dict[str, np.ndarray] | None
    labels: np.ndarray
    """(S,) in eV, like the signed ``residuals``."""
    residuals: np.ndarray
    sizes: np.ndarray
    numbers: list[np.ndarray]
    calibration_distances: np.ndarray
    cutoff: float
    force_labels: np.ndarray
    """(A, 3) in eV/Å, like ``force_residuals``; NaN where there is none."""
    force_residuals: np.ndarray
    groups: np.ndarray
    """(S,): the name of each structure's group."""


@dataclass(frozen=True)
class Figures:
    """All that was measured. ``out_of_distribution`` is the share of flagged structures."""

    structures: int
    """How many were scored."""
    reused: int
    """How many the model has seen, or repeat an earlier one. They are scored only if all do."""
    calibration_structures: int
    alpha: float
    scale: str
    force_coverage: str
    out_of_distribution: float
    ood_quantile: float
    infinite_bars: int
    energy: Quantity
    forces: Quantity | None
    details: Details = field(repr=False, compare=False)
    energy_per_atom: Quantity | None = None
    """For periodic structures."""
    errors: dict[str, Errors] = field(default_factory=dict)
    """Of the ``test`` structures and, if they were given, the ``training`` ones."""
    group_by: str = "file"
    groups: dict[str, Group] = field(default_factory=dict)
    worst: list[Outlier] = field(default_factory=list)
    repeats: list[str] = field(default_factory=list)
    """The names of the ``reused`` structures."""
    all_reused: bool = False
    shipped_for: str | None = None
    """The level of theory that the bars were made for, if they came with the package."""

    @property
    def quantities(self) -> dict[str, Quantity]:
        """The ``energy``, per atom where the structures are periodic, and the ``force``."""
        kinds = {"energy": self.energy_per_atom or self.energy, "force": self.forces}
        return {name: own for name, own in kinds.items() if own is not None}

    def unit(self, name: str) -> str:
        """Return the unit in which the ``energy`` or ``force`` is shown."""
        return "meV/Å" if name == "force" else "meV/atom" if self.energy_per_atom else "meV"

    def size(self, name: str, errors: Errors) -> Size | None:
        """Return the ``energy`` or ``force`` errors as they are shown, in eV."""
        energy = errors.energy_per_atom if self.energy_per_atom else errors.energy
        return errors.forces if name == "force" else energy
