"""`evaluate`: run a calculator on labelled frames, and measure its errors and bars."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import asdict, fields, is_dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from ase_uq.calculator import UncertainCalculator
from ase_uq.conformal.quantiles import PooledQuantiles, Quantiles
from ase_uq.data.labels import as_examples
from ase_uq.data.theory import check_one_level
from ase_uq.data.writing import check_writable
from ase_uq.errors import AseUqWarning, InputError
from ase_uq.evaluation.quality import Trial
from ase_uq.evaluation.records import Details, Figures, Quantity, Subset
from ase_uq.evaluation.report.tables import as_text
from ase_uq.evaluation.report.verdict import verdict
from ase_uq.model.groups import groups_of
from ase_uq.model.scoring import Scorer
from ase_uq.storage.files import PathLike, json_text, replacing
from ase_uq.structures.electronic_state import foreign_state
from ase_uq.structures.identity import structure_keys

BINS = 4
REPORTS = (".html", ".json", ".txt")


class Evaluation(Figures):
    """The errors and bars of a model on test structures. It prints as a table."""

    @property
    def verdict(self) -> str:
        """Whether to believe the bars, in a few sentences."""
        return verdict(self)

    def todict(self) -> dict[str, Any]:
        """Return all figures and the verdict, as plain types."""
        values: dict[str, Any] = {f.name: getattr(self, f.name) for f in fields(self) if f.repr}
        plain = {name: asdict(v) if is_dataclass(v) else v for name, v in values.items()}  # type: ignore[arg-type]
        return plain | {"verdict": self.verdict}

    def summary(self) -> str:
        """Return the main table and the verdict, without the subsets."""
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
        return as_text(self, subsets=True)


def evaluate(calculator: UncertainCalculator, frames: Iterable[Atoms]) -> Evaluation:
    """Measure errors and bars on labelled frames that were not used to train or calibrate.

    The result prints as a table that ends in a verdict, and `Evaluation.save` writes a report.
    """
    examples = as_examples(frames, "test")
    calibration, settings = calculator.calibration, calculator.settings
    potential, structures = calculator.potential, [example.atoms for example in examples]
    try:
        check_one_level(structures, calibration.training.level_of_theory)
    except InputError as error:
        warnings.warn(str(error), AseUqWarning, stacklevel=2)
    scorer = Scorer(potential, calibration.training, settings.neighbors, "test")
    rows = range(len(examples))
    scores, errors, means, _, least = scorer.score(
        calibration.scale, examples, rows, calibration.widening
    )
    copies = calibration.training.space.copies(means)
    foreign = np.array([bool(foreign_state(atoms, calibration.states)) for atoms in structures])
    keys, trained = structure_keys(structures), potential.training_keys
    seen = np.r_[
        calibration.keys, calibration.training.keys, keys[:0] if trained is None else trained
    ]
    if reused := max(len(keys) - len(np.setdiff1d(keys, seen)), copies):
        warnings.warn(
            f"{reused} of the {len(examples)} test structures were used for calibration or "
            "training, or are repeats, so their coverage proves nothing",
            AseUqWarning,
            stacklevel=2,
        )
    pooled, groups = calculator.quantiles, groups_of(structures, calibration.grouping)
    unscaled = calibration.errors.unscaled()

    def own(alpha: float, group: int | None) -> Quantiles:
        return calibration.quantiles(potential, replace(settings, alpha=alpha), group)

    def constant(alpha: float, group: int | None) -> Quantiles:
        return PooledQuantiles(unscaled, replace(pooled.rules, alpha=alpha), pooled.trusted)

    def trials(forces: bool) -> tuple[Trial, Trial]:
        return (
            Trial(scores, groups, own, settings.alpha, forces, foreign, least),
            Trial(scores.unscaled(), groups, constant, settings.alpha, forces, foreign),
        )

    energy = trials(forces=False)
    labelled = errors.forces[~np.isnan(errors.forces)]
    forces = trials(forces=True) if pooled.has_forces and len(labelled) else None
    labels = np.array([example.energy for example in examples])
    cutoffs = [calculator.group_quantiles(group).distance for group in groups.tolist()]
    flagged = (scores.distances > cutoffs) | np.isinf(energy[0].bars)
    return Evaluation(
        structures=len(examples),
        reused=reused,
        calibration_structures=pooled.count,
        alpha=settings.alpha,
        scale=calibration.method,
        force_coverage=settings.force_coverage,
        out_of_distribution=float(flagged.mean()),
        ood_quantile=settings.ood_quantile,
        infinite_bars=int(np.isinf(energy[0].bars).sum()),
        energy=_quantity(errors.energies, *energy),
        forces=forces and _quantity(labelled, *forces),
        details=Details(
            _curves(energy),
            forces and _curves(forces),
            labels,
            errors.energies,
            scores.sizes,
            [atoms.numbers for atoms in structures],
            calibration.errors.distances,
            pooled.distance,
        ),
    )


def _curves(trials: tuple[Trial, Trial]) -> dict[str, np.ndarray]:
    own, constant = trials
    arrays = {name: getattr(own, name) for name in ("errors", "distances", "bars", "curve")}
    return arrays | {"constant_bars": constant.bars, "constant_curve": constant.curve}


def _quantity(errors: np.ndarray, own: Trial, constant: Trial) -> Quantity:
    def subsets(masks: dict[str, np.ndarray]) -> dict[str, Subset]:
        return {
            name: Subset(own.coverage(mask), constant.coverage(mask))
            for name, mask in masks.items()
            if mask.any()
        }

    scores, elements = own.scores, {}
    for number in np.unique(scores.numbers):
        atoms = scores.numbers == number  # for energies, the structures that hold the element
        holders = np.isin(own.rows, scores.owners[atoms])
        elements[chemical_symbols[number]] = atoms[own.rows] if own.forces else holders
    return Quantity(
        mae=float(np.mean(abs(errors))),
        rmse=float(np.sqrt(np.mean(errors**2))),
        bar=own.quality(),
        constant_bar=constant.quality(),
        by_element=subsets(elements),
        by_size=subsets(_bins(scores.sizes[own.owners], "d")),
        by_distance=subsets(_bins(own.distances, ".3g")),
    )


def _bins(values: np.ndarray, style: str) -> dict[str, np.ndarray]:
    """Return masks of about equal counts, each named for its range. Equal values stay together."""
    edges = np.unique(np.quantile(values, np.linspace(0, 1, BINS + 1)[1:], method="lower"))
    masks: dict[str, np.ndarray] = {}
    for low, high in pairwise([-np.inf, *edges]):
        mask = (low < values) & (values <= high)
        name = " to ".join(dict.fromkeys(format(v, style) for v in (values[mask].min(), high)))
        masks[name] = masks.get(name, False) | mask
    return masks
