"""The plots of an evaluation's HTML report.

They are parity plots, calibration curves, errors against the latent distance from the training set,
and a histogram of those distances. All are drawn from the arrays in `Details`.

The "constant bar" is a baseline that is the same for every atom. Factors of 1e3 turn eV into meV.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from ase_uq.data.composition import unexplained
from ase_uq.evaluation.metrics import LEVELS
from ase_uq.evaluation.records import Details, Figures

BLUE = "#1f77b4"
"""The colour of the model's bars, and of errors that lie inside them."""
ORANGE = "#d95f02"
"""The colour of errors that lie outside their bars, and of the out-of-distribution cutoff."""
GREY = "#666666"
"""The colour of what is shown for comparison: the constant bar and the calibration set."""


@dataclass(frozen=True)
class PlotSettings:
    """How much the plots show. The values were set by hand, and affect only the pictures."""

    most_points: int = 4000
    """A scatter plot shows a random sample of at most this many points."""
    most_energy_bars: int = 150
    """The energy parity plot shows at most this many structures, each with its bar."""
    worst_force_components: int = 150
    """The force parity plot always includes this many of the largest errors."""
    most_coloured_groups: int = 10
    """With more groups than this, the force parity plot has a single colour."""
    legend_name_length: int = 30
    """A legend shows this many characters from the end of a group's name."""
    points_per_band_bin: int = 12
    """The band of median bars uses bins of distance with at least about this many points."""
    most_band_bins: int = 25
    """That band has at most this many bins."""
    histogram_edges: int = 35
    """The number of bin edges in the histogram of distances."""
    log_axis_ratio: float = 8
    """A distance axis is logarithmic if its largest value is over this many times its smallest."""
    decade_ticks_ratio: float = 300
    """From this ratio up, only powers of ten get a tick."""


SETTINGS = PlotSettings()


def captioned_plots(evaluation: Figures) -> Iterator[tuple[str, Figure]]:
    """Yield each plot after its caption: first the parity plots, and then those about the bars."""
    details = evaluation.details
    # Energies are shown per atom if the structures are periodic.
    divisors = details.sizes if evaluation.energy_per_atom else np.ones(len(details.sizes))
    scaled = {key: details.energy[key] / divisors for key in ("errors", "bars", "constant_bars")}
    quantities = {"energy": details.energy | scaled}
    if details.forces is not None:
        quantities["forces"] = details.forces

    with_forces = not np.isnan(details.force_residuals).all()
    figure, panels = _new_figure(2 if with_forces else 1)
    _plot_energy_parity(panels[0], details, divisors, evaluation.unit("energy").removeprefix("m"))
    if with_forces:
        _plot_force_parity(panels[1], details)
    yield "Prediction against reference. Orange energies lie outside their bars.", figure

    figure, panels = _new_figure(len(quantities))
    for panel, (name, arrays) in zip(panels, quantities.items(), strict=True):
        _plot_calibration_curve(panel, name, arrays)
    yield "Calibration curve. Below the diagonal, bars are too narrow.", figure

    figure, panels = _new_figure(len(quantities))
    for panel, (name, arrays) in zip(panels, quantities.items(), strict=True):
        errors = details.residuals / divisors if name == "energy" else arrays["errors"]
        _plot_residuals(panel, name, arrays, errors, evaluation.unit(name.removesuffix("s")))
    yield "Residual against latent distance. The band is the median bar at each distance.", figure

    figure, panels = _new_figure(1)
    _plot_distance_histogram(panels[0], details)
    yield "Structures beyond the cutoff count as out of distribution.", figure


def _new_figure(count: int) -> tuple[Figure, list[Axes]]:
    """Return a figure with ``count`` panels side by side, and those panels."""
    figure = Figure(figsize=(5 * count, 3.8), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def _plot_calibration_curve(panel: Axes, name: str, arrays: dict[str, np.ndarray]) -> None:
    """Plot the observed against the stated coverage, for the model's bar and the constant bar."""
    panel.plot([0, 1], [0, 1], color="black", lw=0.6)
    panel.plot(LEVELS, arrays["constant_curve"], "--", color=GREY, label="constant bar")
    panel.plot(LEVELS, arrays["curve"], color=BLUE, label="this bar")
    panel.fill_between(LEVELS, LEVELS, arrays["curve"], color=BLUE, alpha=0.15)
    panel.set(title=name.capitalize(), xlabel="stated coverage", ylabel="observed coverage")
    panel.legend(frameon=False, loc="upper left")


def _plot_residuals(
    panel: Axes, name: str, arrays: dict[str, np.ndarray], errors: np.ndarray, unit: str
) -> None:
    """Plot errors against latent distance. Those of energies are signed, and of forces lengths."""
    distances = arrays["distances"]
    signed = name == "energy"
    shown = _random_rows(len(errors), SETTINGS.most_points)
    covered = arrays["errors"] <= arrays["bars"]
    for mask, colour, label in ((covered, BLUE, "inside"), (~covered, ORANGE, "outside")):
        rows = shown[mask[shown]]
        label = f"{label} its bar"
        panel.scatter(distances[rows], 1e3 * errors[rows], 7, colour, lw=0, alpha=0.6, label=label)
    _plot_median_bars(panel, arrays, signed)
    label = f"energy residual ({unit})" if signed else f"length of the force error ({unit})"
    panel.set(title=name.capitalize(), ylabel=label)
    _set_distance_axis(
        panel, "latent distance" if signed else "the atom's latent distance", distances
    )
    panel.legend(frameon=False, fontsize="small", loc="upper left")


def _plot_median_bars(panel: Axes, arrays: dict[str, np.ndarray], signed: bool) -> None:
    """Draw the median finite bar at each distance as a band, and the constant bar as a line."""
    order = np.argsort(arrays["distances"])
    order = order[np.isfinite(arrays["bars"][order])]
    if len(order) == 0:
        return
    bin_count = np.clip(len(order) // SETTINGS.points_per_band_bin, 1, SETTINGS.most_band_bins)
    # The nearest and the farthest point are bins too, so that the band spans all the points.
    bins = [order[:1], *np.array_split(order, bin_count), order[-1:]]

    def medians(key: str) -> np.ndarray:
        return np.array([np.median(arrays[key][rows]) for rows in bins])

    distances = medians("distances")
    upper = 1e3 * medians("bars")
    lower = -upper if signed else np.zeros_like(upper)
    constant = 1e3 * medians("constant_bars")
    panel.fill_between(distances, lower, upper, color=BLUE, alpha=0.15, lw=0, label="this bar")
    panel.plot(distances, constant, "--", color=GREY, label="constant bar")
    if signed:
        panel.plot(distances, -constant, "--", color=GREY)


def _plot_energy_parity(panel: Axes, details: Details, divisors: np.ndarray, unit: str) -> None:
    """Plot predicted against reference energies with their bars, each divided by its divisor."""
    rows = _random_rows(len(details.labels), SETTINGS.most_energy_bars)
    rows = rows[np.isfinite(details.energy["bars"][rows])]
    # Totals differ by keV between compositions, which would hide every bar. So a linear fit to the
    # composition is subtracted.
    reference = (unexplained(details.numbers, details.labels) / divisors)[rows]
    bars = (details.energy["bars"] / divisors)[rows]
    residuals = (details.residuals / divisors)[rows]
    for mask, colour in ((abs(residuals) <= bars, BLUE), (abs(residuals) > bars, ORANGE)):
        predicted = (reference + residuals)[mask]
        panel.errorbar(
            reference[mask], predicted, bars[mask], fmt="o", ms=2.5, lw=0.7, color=colour
        )
    panel.axline((0, 0), slope=1, color="black", lw=0.6)
    panel.set(
        title=f"Energies of {len(rows)} structures, less a fit by element",
        xlabel=f"reference energy ({unit})",
        ylabel=f"predicted energy ({unit})",
    )


def _plot_force_parity(panel: Axes, details: Details) -> None:
    """Plot predicted against reference force components, with a colour for each group."""
    known = ~np.isnan(details.force_residuals)
    labels = details.force_labels[known]
    residuals = details.force_residuals[known]
    groups = np.repeat(details.groups, details.sizes)[np.nonzero(known)[0]]
    # A sample alone would hide the few points that people look for.
    worst = np.argsort(abs(residuals))[-SETTINGS.worst_force_components :]
    rows = np.union1d(_random_rows(len(labels), SETTINGS.most_points), worst)
    names = np.unique(groups[rows])
    coloured = 1 < len(names) <= SETTINGS.most_coloured_groups
    rows_by_group = {name: rows[groups[rows] == name] for name in names} if coloured else {"": rows}
    largest_first = sorted(rows_by_group, key=lambda name: -len(rows_by_group[name]))
    predicted = labels + residuals
    dots = []
    for name in largest_first:
        members = rows_by_group[name]
        dots.append(panel.scatter(labels[members], predicted[members], 7, lw=0, alpha=0.7))
    if coloured:
        shown = [name[-SETTINGS.legend_name_length :] for name in largest_first]
        legend = panel.legend(dots, shown, frameon=False, fontsize="x-small", loc="upper left")
        for text in legend.get_texts():
            text.set_parse_math(False)  # a group's name may hold dollar signs
    panel.axline((0, 0), slope=1, color="black", lw=0.6)
    panel.set(title="Force components", xlabel="reference (eV/Å)", ylabel="predicted (eV/Å)")


def _plot_distance_histogram(panel: Axes, details: Details) -> None:
    """Plot the latent distances of the test and the calibration structures, and the cutoff."""
    test = details.energy["distances"]
    calibration = details.calibration_distances
    both = np.r_[test, calibration]
    edges = np.geomspace(0.95 * both.min(), 1.05 * both.max(), SETTINGS.histogram_edges).tolist()
    for values, label, style in (
        (test, "test", {"color": BLUE, "alpha": 0.5}),
        (calibration, "calibration", {"color": GREY, "histtype": "step"}),
    ):
        percentages = np.full(len(values), 100 / len(values))
        panel.hist(values, edges, weights=percentages, label=label, **style)
    panel.axvline(details.cutoff, color=ORANGE, label="cutoff")
    panel.set(title="Distance from the training set", ylabel="% of structures")
    _set_distance_axis(panel, "latent distance", both)
    # If "best" is only the default, Matplotlib warns when finding the place is slow.
    panel.legend(frameon=False, loc="best")


def _set_distance_axis(panel: Axes, label: str, distances: np.ndarray) -> None:
    """Label the x axis, and make it logarithmic if the distances span a wide range."""
    panel.set_xlabel(label)
    ratio = distances.max() / distances.min()
    if ratio > SETTINGS.log_axis_ratio:
        panel.set_xscale("log")
        ticks_per_decade = (1, 2, 5) if ratio < SETTINGS.decade_ticks_ratio else (1,)
        panel.xaxis.set_major_locator(LogLocator(subs=ticks_per_decade))
        panel.xaxis.set_major_formatter("{x:g}")
        panel.xaxis.set_minor_formatter(NullFormatter())


def _random_rows(count: int, most: int) -> np.ndarray:
    """Return at most ``most`` of ``count`` indices, at random but the same on every call."""
    return np.random.default_rng(0).permutation(count)[:most]
