"""An evaluation as rows of text, for the terminal and for the page."""

from __future__ import annotations

import textwrap

from ase_uq.evaluation.metrics import Coverage, sampling_floor
from ase_uq.evaluation.records import Figures, Quantity
from ase_uq.evaluation.report.verdict import verdict

Table = list[list[str]]
"""The first row is the heading."""


def introduction(evaluation: Figures) -> str:
    joint = ", for all atoms at once" * (evaluation.force_coverage == "structure")
    floor = sampling_floor(evaluation.calibration_structures, evaluation.structures)
    return (
        f"Test on {evaluation.structures} structures. The bars ({evaluation.scale}) aim at "
        f"{100 * (1 - evaluation.alpha):g}% coverage{joint}. Brackets hold 95% sampling intervals. "
        f"Chance alone gives energies a miscalibration area of about {floor:.3f}."
    )


def tables(evaluation: Figures) -> list[Table]:
    """Return the main table, and then those of the subsets."""
    kinds = {"energy": evaluation.energy, "forces": evaluation.forces}
    present = {name: quantity for name, quantity in kinds.items() if quantity is not None}
    return [_main(present), *(_subsets(name, quantity) for name, quantity in present.items())]


def as_text(evaluation: Figures, subsets: bool) -> str:
    blocks = [textwrap.fill(introduction(evaluation), 96)]
    for table in tables(evaluation)[: None if subsets else 1]:
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in table)
        blocks.append("\n".join("   ".join(cells).rstrip() for cells in lines))
    return "\n\n".join([*blocks, textwrap.fill(f"Verdict: {verdict(evaluation)}", 96)])


def _main(present: dict[str, Quantity]) -> Table:
    units = {"energy": "meV", "forces": "meV/Å"}
    bars = [bar for own in present.values() for bar in (own.bar, own.constant_bar)]
    table = [["", *(c for name in present for c in (f"{name} ({units[name]})", "constant bar"))]]
    for label, name in (("MAE", "mae"), ("RMSE", "rmse")):
        values = (_milli(getattr(own, name)) for own in present.values())
        table.append([label, *(cell for value in values for cell in (value, ""))])
    table.append(["coverage", *map(_coverage, bars)])
    for label, name in (
        ("mean bar", "mean_width"),
        ("median bar", "median_width"),
        ("sharpness (RMS bar)", "sharpness"),
        ("pinball loss", "pinball_loss"),
    ):
        table.append([label, *(_milli(getattr(bar, name)) for bar in bars)])
    table.append(["rank correlation", *(f"{bar.rank_correlation:.2f}" for bar in bars)])
    table.append(["miscalibration area", *(f"{bar.miscalibration_area:.3f}" for bar in bars)])
    return table


def _subsets(name: str, own: Quantity) -> Table:
    table = [[f"{name}, by subset", "count", "coverage", "constant bar"]]
    for pattern, parts in (
        ("with {}" if name == "energy" else "{} atoms", own.by_element),
        ("size {}", own.by_size),
        ("distance {}", own.by_distance),
    ):
        for key, part in parts.items():
            cells = str(part.bar.count), _coverage(part.bar), _coverage(part.constant_bar)
            table.append([pattern.format(key), *cells])
    return table


def _coverage(own: Coverage) -> str:
    return f"{own.coverage:.1%} [{100 * own.low:.0f}, {100 * own.high:.0f}]"


def _milli(value: float) -> str:
    return f"{1e3 * value:.1f}" if value >= 0.01 else f"{1e3 * value:.3g}"
