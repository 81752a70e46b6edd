"""The experiments of Hu et al. (arXiv:2208.08337) on QM9 and MD17 aspirin, on energies.

As there, a tenth of the held-out frames calibrates unless the share is swept, and the rest tests.
Every figure is a mean over 20 splits, and over 40 in the sweeps.
"""

import sys
from functools import partial

import numpy as np
from common import DOCS, cached, load
from matplotlib.figure import Figure
from models import WIDTHS, dropout, ensemble, narrowed, network
from splits import Study

from ase_uq import Potential, UncertainCalculator

SETS = ("md17-5000", "qm9-20000", "qm9-50000", "qm9-120000")
WITH_BASELINES = SETS[:2]
LEVELS = (0.5, 0.68, 0.8, 0.9, 0.95, 0.99)
NEIGHBORS = (2, 5, 10, 30, 100, 300)
SHARES = (0.05, 0.1, 0.2, 0.3)
SCALES = ("latent", "feature", "nll-latent", "nll-feature", "mahalanobis", "learned", "constant")


def study(name: str, potential: Potential, **settings: object) -> Study:
    return Study(UncertainCalculator(potential, **settings), *load(name))


def compare(name: str) -> dict[str, dict[str, float]]:
    studies = {"": (study(name, network(name), scale="feature"), SCALES)}
    if name in WITH_BASELINES:
        for make in (ensemble, dropout):
            studies[f"{make.__name__}, "] = study(name, make(name)), ("raw-deviation", "deviation")
    rows = {}
    for prefix, (own, methods) in studies.items():
        for method in methods:
            at = partial(own.means, method, own.count // 10, forces=False)
            row = at(curve=True)["energy"] | {"MAE": 1e3 * own.energy_mae}
            for level in (68, 95):
                figures = at(alpha=1 - level / 100)["energy"]
                row |= {f"at {level}": figures["coverage"], f"width at {level}": figures["width"]}
            rows[prefix + method] = row
    first = studies[""][0]
    total = first.means("constant", first.count // 10, forces=False, energy_score="total")
    rows["constant, the same for every size"] = total["energy"]
    return rows


def sweep(name: str) -> dict[str, dict[float, tuple[list[float], float]]]:
    """Return, for each value of each setting, the coverage at `LEVELS` and the mean 90% bar."""

    def row(own: Study, share: float = 0.1) -> tuple[list[float], float]:
        size = round(share * own.count)
        at = partial(own.means, "latent", size, 40, forces=False)
        rows = [at(alpha=1 - level)["energy"] for level in LEVELS]
        return [row["coverage"] for row in rows], rows[LEVELS.index(0.9)]["width"]

    first = study(name, network(name), scale="latent")
    rows = {
        "calibration share": {share: row(first, share) for share in SHARES},
        "neighbours": {k: row(first.with_neighbors(k)) for k in NEIGHBORS},
    }
    if name in WITH_BASELINES:
        models = zip(WIDTHS, narrowed(name), strict=True)
        rows["latent width"] = {w: row(study(name, own, scale="latent")) for w, own in models}
    return rows


def main(names: list[str]) -> None:
    figure = Figure(figsize=(9, 5), layout="constrained")
    panels = figure.subplots(2, 3, sharex="col", sharey="row")
    for index, name in enumerate(names):
        print(name)
        for method, row in cached(f"paper-{name}", partial(compare, name)).items():
            print(f"  {method}: " + ", ".join(f"{key} {value:.4g}" for key, value in row.items()))
        sweeps = cached(f"sweep-{name}", partial(sweep, name))
        for (top, bottom), (setting, rows) in zip(panels.T, sweeps.items(), strict=False):
            misses = np.array([own for own, _ in rows.values()]) - 100 * np.array(LEVELS)
            widths = [width for _, width in rows.values()]
            print(f"  {setting}: worst miss {abs(misses).max():.2f}, bars {np.round(widths, 1)}")
            top.plot(list(rows), misses, ".-", color=f"C{index}", lw=0.5)
            bottom.plot(list(rows), widths, "o-", color=f"C{index}", label=name)
            bottom.set(xlabel=setting, xscale="log")
            bottom.set_xticks(list(rows), map(str, rows))
            bottom.minorticks_off()
    panels[0, 0].set(ylabel="coverage less target (points)", ylim=(-3, 3))
    panels[1, 0].set(ylabel="mean 90% bar (meV)", ylim=(0, None))
    figure.legend(handles=panels[1, 0].lines, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(DOCS / "sweeps.png", dpi=110)


if __name__ == "__main__":
    main(sys.argv[1:] or list(SETS))
