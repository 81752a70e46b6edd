"""From a day's temperature field to its pressure field, with one month held out.

Guo et al. (arXiv:2302.03271) use global fields. By default this runs on a regional stand-in: NCEP
reanalysis over Iberia, in winter. For other data, give an .npz with ``date`` (days,), and
``temperature`` and ``pressure`` (days, latitudes, longitudes) on even grids.
"""

import argparse
from functools import cache
from pathlib import Path

import numpy as np
from common import CACHE, DATA, DOCS, report
from matplotlib.figure import Figure

from ase_uq.ibuq import IBUQDeepONet
from ase_uq.storage.files import file_digest

STAND_IN = DATA / "climate/ncep_iberia_winter.npz"


@cache
def predictions(path: Path, month: int, seed: int) -> dict[str, tuple[np.ndarray, ...]]:
    """Return truth, mean and deviation, for that month and for the last fifth of the other days."""
    with np.load(path) as data:
        x = data["temperature"]
        y = data["pressure"]
        held = data["date"].astype("datetime64[M]").astype(int) % 12 + 1 == month
    if not held.any():
        raise SystemExit(f"{path} has no days in month {month}")
    training, usual = np.split(np.flatnonzero(~held), [4 * np.sum(~held) // 5])
    saved = CACHE / f"climate-{file_digest(path)[:8]}-{month}-{seed}.uq"
    if not saved.exists():
        IBUQDeepONet(harmonics=5, max_steps=1000, seed=seed).fit(x[training], y[training]).save(
            saved
        )
    model = IBUQDeepONet.load(saved)
    parts = {"other months": usual, "held-out month": held}
    return {
        name: (y[days], *model.predict(x[days], return_std=True)) for name, days in parts.items()
    }


def measure(path: Path, month: int, seed: int) -> dict[str, float]:
    results = {}
    for name, (truth, mean, deviation) in predictions(path, month, seed).items():
        results[f"{name}: spread of the truth"] = np.sqrt(truth.var(axis=0).mean())
        results[f"{name}: RMSE"] = np.sqrt(np.mean((mean - truth) ** 2))
        results[f"{name}: mean deviation"] = deviation.mean()
        results[f"{name}: within 2σ, %"] = 100 * np.mean(abs(mean - truth) < 2 * deviation)
    return results


def picture(path: Path, month: int, output: Path) -> None:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    parts = predictions(path, month, 0).items()
    for row, (name, fields) in zip(figure.subplots(2, 4), parts, strict=True):
        rmse = np.mean((fields[0] - fields[1]) ** 2, axis=(1, 2))
        truth, mean, deviation = (field[np.argsort(rmse)[len(rmse) // 2]] for field in fields)
        for panels, shown, colours in (
            (row[:2], {"pressure": truth, "predicted": mean}, "viridis"),
            (row[2:], {"absolute error": abs(mean - truth), "2σ": 2 * deviation}, "magma"),
        ):
            low = np.min(list(shown.values()))
            high = np.max(list(shown.values()))
            for panel, (title, field) in zip(panels, shown.items(), strict=True):
                image = panel.imshow(field, cmap=colours, vmin=low, vmax=high, origin="lower")
                panel.set(title=title, xticks=[], yticks=[])
            figure.colorbar(image, ax=panels)
        row[0].set_ylabel(f"{name},\nday of median error")
    figure.savefig(output, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=STAND_IN)
    parser.add_argument("--month", type=int, default=2, help="the one to hold out (2)")
    arguments = parser.parse_args()
    case = arguments.data, arguments.month
    CACHE.mkdir(exist_ok=True)
    name = f"climate-{file_digest(arguments.data)[:8]}-{arguments.month}"
    report(name, lambda seed: measure(*case, seed), centre=np.median)
    picture(*case, (DOCS if arguments.data == STAND_IN else Path()) / "ibuq-climate.png")
