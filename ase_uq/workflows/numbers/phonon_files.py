"""The tables and the picture of a crystal's phonons, each with its error band."""

from __future__ import annotations

from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase.dft.kpoints import parse_path_string
from matplotlib.figure import Figure

from ase_uq.storage.files import replacing
from ase_uq.structures.vacuum import filled_axes
from ase_uq.uncertainty.estimate import Estimate
from ase_uq.workflows.numbers.common import line_with_band, title_of_bars, write_csv

POINTS_PER_LEG = 25
"""The wave vectors between two special points of the band path."""
DENSITY_BINS = 50
"""The bins of the density of states."""
TEMPERATURES = np.linspace(0, 1000, 41)
"""K. The temperatures of the thermal table."""


class Bands(NamedTuple):
    """The frequencies along ASE's band path, at Q wave vectors."""

    q: np.ndarray
    """(Q, 3) in the crystal's reciprocal basis."""
    distances: np.ndarray
    """(Q,) in 1/Å: the length of the path so far."""
    frequencies: Estimate
    """(Q, branches) in THz."""
    ticks: dict[float, str]
    """The names of the special points, by their distances."""


def write_phonon_files(phonons: Any, folder: Path, expansion: bool) -> None:
    """Write the files of a `Phonons` result into a folder."""
    bands = _bands(phonons)
    on_mesh = phonons.harmonic.value.mesh.frequencies
    edges = np.linspace(min(on_mesh.min(), 0), 1.05 * on_mesh.max(), DENSITY_BINS + 1)
    centres = (edges[1:] + edges[:-1]) / 2
    density = phonons.vibrations.estimate(lambda found: found.density_of_states(edges), "1/THz")
    thermal = {"heat_capacity_J_per_K_mol": phonons.heat_capacity(TEMPERATURES)}
    if expansion:
        thermal["volume_expansion_per_K"] = phonons.thermal_expansion(TEMPERATURES)

    folder.mkdir(exist_ok=True)
    columns = {
        "distance_per_A": bands.distances,
        **dict(zip(("q1", "q2", "q3"), bands.q.T, strict=True)),
    }
    for branch, values in enumerate(bands.frequencies.value.T):
        columns[f"branch_{branch + 1}_THz"] = values
        columns[f"branch_{branch + 1}_bar"] = bands.frequencies.uncertainty[:, branch]
    write_csv(folder / "bands.csv", columns)
    write_csv(
        folder / "density.csv", {"frequency_THz": centres, **_columns("modes_per_THz", density)}
    )
    columns = {"temperature_K": TEMPERATURES}
    for name, estimate in thermal.items():
        columns |= _columns(name, estimate)
    write_csv(folder / "thermal.csv", columns)
    with replacing(folder / "phonopy_params.yaml") as scratch:
        phonons.harmonic.value.phonopy.save(scratch)
    with replacing(folder / "phonons.png") as scratch:
        _figure(bands, centres, density, list(thermal.values())).savefig(scratch, dpi=130)


def _columns(name: str, estimate: Estimate) -> dict[str, np.ndarray]:
    return {name: estimate.value, f"{name}_bar": estimate.uncertainty}


def _bands(phonons: Any) -> Bands:
    """Return the bands. Each leg has its own end points, since a polar crystal's jump at Γ."""
    cell = phonons.atoms.cell
    path = cell.bandpath(npoints=0, pbc=filled_axes(phonons.atoms))
    legs = []
    distances = []
    ticks: dict[float, str] = {}
    reached = 0.0
    for names in parse_path_string(path.path):
        for first, last in pairwise(names):
            leg = np.linspace(path.special_points[first], path.special_points[last], POINTS_PER_LEG)
            length = 2 * np.pi * float(np.linalg.norm((leg[-1] - leg[0]) @ cell.reciprocal()))
            legs.append(leg)
            distances.append(np.linspace(reached, reached + length, POINTS_PER_LEG))
            before = ticks.get(reached, first)
            ticks[reached] = first if before == first else f"{before}|{first}"
            reached += length
            ticks[reached] = last

    def along_path(crystal: Any) -> np.ndarray:
        return np.concatenate([crystal.frequencies(leg, leg[-1] - leg[0]) for leg in legs])

    frequencies = phonons.vibrations.estimate(along_path, "THz")
    return Bands(np.concatenate(legs), np.concatenate(distances), frequencies, ticks)


def _figure(
    bands: Bands, centres: np.ndarray, density: Estimate, thermal: list[Estimate]
) -> Figure:
    ratios = [3, 1, *(2 for _ in thermal)]
    figure = Figure(figsize=(1.6 * sum(ratios), 4), layout="constrained")
    dispersion, states, *panels = figure.subplots(1, len(ratios), width_ratios=ratios)
    frequencies = bands.frequencies
    for leg in np.arange(len(bands.q)).reshape(-1, POINTS_PER_LEG):
        for values, bars in zip(
            frequencies.value[leg].T, frequencies.uncertainty[leg].T, strict=True
        ):
            line_with_band(dispersion, bands.distances[leg], values, bars)
    dispersion.set_xticks(
        list(bands.ticks), [name.replace("G", "Γ") for name in bands.ticks.values()]
    )
    dispersion.set(xlim=(0, bands.distances[-1]), ylabel="frequency (THz)")
    dispersion.grid(axis="x")
    dispersion.axhline(0, color="grey", lw=0.5)
    states.sharey(dispersion)
    states.plot(density.value, centres, color="tab:blue", lw=1)
    states.set(xlabel="modes per THz", xlim=(0, None))
    labels = ["heat capacity (J/K/mol)", "volume expansion (1/K)"]
    for panel, estimate, label in zip(panels, thermal, labels, strict=False):
        line_with_band(panel, TEMPERATURES, estimate.value, estimate.uncertainty)
        panel.set(xlabel="temperature (K)", ylabel=label, xlim=(0, TEMPERATURES[-1]))
    figure.suptitle(title_of_bars(frequencies), fontsize="medium")
    return figure
