"""What `evaluate` returns."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ase_uq.data.writing import check_writable
from ase_uq.evaluation.metrics import Coverage
from ase_uq.evaluation.quality import BarQuality
from ase_uq.storage.files import PathLike, json_text, replacing

REPORTS = (".html", ".json", ".txt")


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


@dataclass(frozen=True)
class Evaluation:
    """Prints as a table. ``out_of_distribution`` is the share of the structures that is flagged."""

    structures: int
    reused: int
    """Of those, how many the model has seen, or repeat an earlier one."""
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

    @property
    def verdict(self) -> str:
        """Whether to believe the bars, in a few sentences."""
        from ase_uq.evaluation.report.verdict import verdict

        return verdict(self)

    def todict(self) -> dict[str, Any]:
        """Return all figures and the verdict, as plain types."""
        values: dict[str, Any] = {f.name: getattr(self, f.name) for f in fields(self) if f.repr}
        plain = {name: asdict(v) if is_dataclass(v) else v for name, v in values.items()}  # type: ignore[arg-type]
        return plain | {"verdict": self.verdict}

    def summary(self) -> str:
        """Return the main table and the verdict, without the subsets."""
        from ase_uq.evaluation.report.tables import as_text

        return as_text(self, subsets=False)

    def save(self, path: PathLike, title: str = "Error bars") -> None:
        """Write a self-contained .html page with plots, the figures as .json, or a .txt table."""
        check_writable(path, REPORTS)
        suffix = Path(path).suffix
        if suffix == ".html":
            from ase_uq.evaluation.report.page import as_html

            text = as_html(self, title)
        else:
            text = json_text(self.todict()) if suffix == ".json" else str(self)
        with replacing(path) as scratch:
            scratch.write_text(text + "\n", encoding="utf-8", errors="replace")

    def __str__(self) -> str:
        from ase_uq.evaluation.report.tables import as_text

        return as_text(self, subsets=True)
