"""The pictures of an evaluation."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from ase_uq.data.composition import unexplained
from ase_uq.evaluation.metrics import LEVELS
from ase_uq.evaluation.records import Details, Figures

MOST_POINTS = 4000
MOST_BARS = 150
MOST_COLOURS = 10
INSIDE, OUTSIDE, PLAIN = "#1f77b4", "#d95f02", "#666666"


def figures(evaluation: Figures) -> Iterator[tuple[str, Figure]]:
    """Yield each picture with its caption: that of the errors, and then those of the bars."""
    details = evaluation.details
    kinds = {"energy": details.energy, "forces": details.forces}
    present = {name: arrays for name, arrays in kinds.items() if arrays is not None}
    counts = details.sizes if evaluation.energy_per_atom else np.ones(len(details.sizes))
    present["energy"] = details.energy | {
        key: details.energy[key] / counts for key in ("errors", "bars", "constant_bars")
    }
    with_forces = not np.isnan(details.force_residuals).all()
    figure, panels = _panels(1 + with_forces)
    _parity(panels[0], details, counts, evaluation.unit("energy")[1:])
    if with_forces:
        _force_parity(panels[1], details)
    yield "Prediction against reference. Orange energies lie outside their bars.", figure
    figure, panels = _panels(len(present))
    for panel, (name, arrays) in zip(panels, present.items(), strict=True):
        _calibration_curve(panel, name, arrays)
    yield "Calibration curve. Below the diagonal, bars are too narrow.", figure
    figure, panels = _panels(len(present))
    for panel, (name, arrays) in zip(panels, present.items(), strict=True):
        errors = details.residuals / counts if name == "energy" else arrays["errors"]
        _residuals(panel, name, arrays, errors, evaluation.unit(name.removesuffix("s")))
    yield "Residual against latent distance. The band is the median bar at each distance.", figure
    figure, panels = _panels(1)
    _histogram(panels[0], details)
    yield "Structures beyond the cutoff count as out of distribution.", figure


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(5 * count, 3.8), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def _calibration_curve(panel: Axes, name: str, arrays: dict[str, np.ndarray]) -> None:
    panel.plot([0, 1], [0, 1], color="black", lw=0.6)
    panel.plot(LEVELS, arrays["constant_curve"], "--", color=PLAIN, label="constant bar")
    panel.plot(LEVELS, arrays["curve"], color=INSIDE, label="this bar")
    panel.fill_between(LEVELS, LEVELS, arrays["curve"], color=INSIDE, alpha=0.15)
    panel.set(title=name.capitalize(), xlabel="stated coverage", ylabel="observed coverage")
    panel.legend(frameon=False, loc="upper left")


def _residuals(
    panel: Axes, name: str, arrays: dict[str, np.ndarray], errors: np.ndarray, unit: str
) -> None:
    distances = arrays["distances"]
    signed = name == "energy"
    shown = _sample(len(errors), MOST_POINTS)
    covered = arrays["errors"] <= arrays["bars"]
    for mask, colour, label in ((covered, INSIDE, "inside"), (~covered, OUTSIDE, "outside")):
        rows = shown[mask[shown]]
        label = f"{label} its bar"
        panel.scatter(distances[rows], 1e3 * errors[rows], 7, colour, lw=0, alpha=0.6, label=label)
    order = np.argsort(distances)
    if len(order := order[np.isfinite(arrays["bars"][order])]):
        bins = np.array_split(order, np.clip(len(order) // 12, 1, 25))
        bins = [order[:1], *bins, order[-1:]]
        x, bar, constant = (
            np.array([np.median(arrays[key][rows]) for rows in bins])
            for key in ("distances", "bars", "constant_bars")
        )
        low = -1e3 * bar * signed
        panel.fill_between(x, low, 1e3 * bar, color=INSIDE, alpha=0.15, lw=0, label="this bar")
        panel.plot(x, 1e3 * constant, "--", color=PLAIN, label="constant bar")
        if signed:
            panel.plot(x, -1e3 * constant, "--", color=PLAIN)
    label = f"energy residual ({unit})" if signed else f"length of the force error ({unit})"
    panel.set(title=name.capitalize(), ylabel=label)
    _distance_axis(panel, "latent distance" if signed else "the atom's latent distance", distances)
    panel.legend(frameon=False, fontsize="small", loc="upper left")


def _parity(panel: Axes, details: Details, counts: np.ndarray, unit: str) -> None:
    # Totals differ by keV between compositions, which would hide every bar.
    rows = _sample(len(details.labels), MOST_BARS)
    rows = rows[np.isfinite(details.energy["bars"][rows])]
    x = (unexplained(details.numbers, details.labels) / counts)[rows]
    bars = (details.energy["bars"] / counts)[rows]
    residuals = (details.residuals / counts)[rows]
    for mask, colour in ((abs(residuals) <= bars, INSIDE), (abs(residuals) > bars, OUTSIDE)):
        y = (x + residuals)[mask]
        panel.errorbar(x[mask], y, bars[mask], fmt="o", ms=2.5, lw=0.7, color=colour)
    panel.axline((0, 0), slope=1, color="black", lw=0.6)
    panel.set(
        title=f"Energies of {len(rows)} structures, less a fit by element",
        xlabel=f"reference energy ({unit})",
        ylabel=f"predicted energy ({unit})",
    )


def _force_parity(panel: Axes, details: Details) -> None:
    known = ~np.isnan(details.force_residuals)
    labels = details.force_labels[known]
    residuals = details.force_residuals[known]
    groups = np.repeat(details.groups, details.sizes)[np.nonzero(known)[0]]
    # A sample alone would hide the few points that people look for.
    rows = np.union1d(_sample(len(labels), MOST_POINTS), np.argsort(abs(residuals))[-MOST_BARS:])
    names = np.unique(groups[rows])
    coloured = 1 < len(names) <= MOST_COLOURS
    parts = {name: rows[groups[rows] == name] for name in names} if coloured else {"": rows}
    order = sorted(parts, key=lambda name: -len(parts[name]))
    dots = [
        panel.scatter(labels[parts[n]], (labels + residuals)[parts[n]], 7, lw=0, alpha=0.7)
        for n in order
    ]
    if coloured:
        shown = [name[-30:] for name in order]
        legend = panel.legend(dots, shown, frameon=False, fontsize="x-small", loc="upper left")
        for text in legend.get_texts():
            text.set_parse_math(False)
    panel.axline((0, 0), slope=1, color="black", lw=0.6)
    panel.set(title="Force components", xlabel="reference (eV/Å)", ylabel="predicted (eV/Å)")


def _histogram(panel: Axes, details: Details) -> None:
    test = details.energy["distances"]
    calibration = details.calibration_distances
    both = np.r_[test, calibration]
    edges = np.geomspace(0.95 * both.min(), 1.05 * both.max(), 35).tolist()
    for values, label, style in (
        (test, "test", {"color": INSIDE, "alpha": 0.5}),
        (calibration, "calibration", {"color": PLAIN, "histtype": "step"}),
    ):
        panel.hist(
            values, edges, weights=np.full(len(values), 100 / len(values)), label=label, **style
        )  # type: ignore[arg-type]
    panel.axvline(details.cutoff, color=OUTSIDE, label="cutoff")
    panel.set(title="Distance from the training set", ylabel="% of structures")
    _distance_axis(panel, "latent distance", both)
    panel.legend(frameon=False, loc="best")  # left unsaid, Matplotlib warns on a busy machine


def _distance_axis(panel: Axes, label: str, distances: np.ndarray) -> None:
    panel.set_xlabel(label)
    if (ratio := distances.max() / distances.min()) > 8:
        panel.set_xscale("log")
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if ratio < 300 else (1,)))
        panel.xaxis.set_major_formatter("{x:g}")
        panel.xaxis.set_minor_formatter(NullFormatter())


def _sample(count: int, most: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count)[:most]
