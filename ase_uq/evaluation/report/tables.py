"""The tables of an evaluation, as rows of text cells.

`as_text` lays them out for the terminal, and the HTML page shows the same tables.

The "constant bar" is a baseline that is calibrated on the same data, and is the same for every
atom.
"""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from itertools import zip_longest

from ase_uq.data.suspects import listed
from ase_uq.evaluation.metrics import Coverage
from ase_uq.evaluation.records import Errors, Figures, Quantity
from ase_uq.evaluation.report.verdict import in_thousandths, verdict

Table = list[list[str]]
"""A list of rows of cells. The first row is the heading, whose cells may have a second line."""


@dataclass(frozen=True)
class TextLayout:
    """Limits that keep the report short enough to read. They were set by hand."""

    most_groups: int = 30
    """The table by group shows this many groups, those with the largest energy errors."""
    most_files: int = 6
    """The sentence on repeated structures names this many files, and only counts the rest."""
    line_width: int = 96
    """Sentences are wrapped at this many characters."""


LAYOUT = TextLayout()


def introduction(evaluation: Figures) -> str:
    """Return the opening sentences, which say what was tested and what the bars aim at."""
    joint = ", for all atoms at once" if evaluation.force_coverage == "structure" else ""
    return (
        f"Test on {evaluation.structures} structures. The bars ({evaluation.scale}) aim at "
        f"{100 * (1 - evaluation.alpha):g}% coverage{joint}. Brackets hold 95% sampling intervals."
    )


def accuracy_tables(evaluation: Figures) -> list[Table]:
    """Return the errors of training and test, and those of the groups if there are several."""
    training_first = reversed(evaluation.errors.items())
    rows = {name: _error_cells(evaluation, errors) for name, errors in training_first}
    return [_table_from_cells("errors", rows), *_group_tables(evaluation)]


def bar_table(evaluation: Figures) -> Table:
    """Return the figures of each bar, beside those of a constant one."""
    heading = ["bars"]
    bars = []
    for name, quantity in evaluation.quantities.items():
        heading += [f"{name} ({evaluation.unit(name)})", "constant bar"]
        bars += [quantity.bar, quantity.constant_bar]
    table = [heading]
    table.append(["coverage", *map(_coverage_cell, bars)])
    for label, name in (
        ("median bar", "median_width"),
        ("sharpness (RMS bar)", "sharpness"),
        ("pinball loss", "pinball_loss"),
    ):
        table.append([label, *(in_thousandths(getattr(bar, name)) for bar in bars)])
    table.append(["rank correlation", *(f"{bar.rank_correlation:.2f}" for bar in bars)])
    table.append(["miscalibration area", *(f"{bar.miscalibration_area:.3f}" for bar in bars)])
    return table


def worst_table(evaluation: Figures) -> Table:
    """Return the structures with the largest errors, by name."""
    rows = {}
    for outlier in evaluation.worst:
        energy = outlier.energy_error / (outlier.atoms if evaluation.energy_per_atom else 1)
        cells = {
            "atoms": str(outlier.atoms),
            f"energy error\n{evaluation.unit('energy')}": in_thousandths(energy),
        }
        if outlier.force_error is not None:
            cells["largest force error\nmeV/Å"] = in_thousandths(outlier.force_error)
        rows[outlier.name] = cells
    return _table_from_cells("worst structures", rows)


def subset_tables(evaluation: Figures) -> list[Table]:
    """Return the coverage by element, size and distance, without rows that repeat the total."""
    tables = (_subset_table(name, quantity) for name, quantity in evaluation.quantities.items())
    return [table for table in tables if len(table) > 1]


def repeats_sentence(evaluation: Figures) -> str:
    """Return a sentence that names the structures that were left out, or "" if none were."""
    if evaluation.all_reused or not evaluation.repeats:
        return ""
    frames_by_file: dict[str, list[int]] = {}
    for name in evaluation.repeats:
        file, _, index = name.rpartition("frame ")
        frames_by_file.setdefault(file, []).append(int(index))
    names = [file + listed(indices) for file, indices in frames_by_file.items()]
    text = "; ".join(names[: LAYOUT.most_files])
    if len(names) > LAYOUT.most_files:
        text += f"; and {len(names) - LAYOUT.most_files} more files"
    return f"Left out as repeats: {text}."


def as_text(evaluation: Figures, subsets: bool) -> str:
    """Return the report for a terminal. ``subsets`` adds the subsets and the worst structures."""
    tables = [*accuracy_tables(evaluation), bar_table(evaluation)]
    if subsets:
        tables += [*subset_tables(evaluation), worst_table(evaluation)]
    closing = filter(None, [repeats_sentence(evaluation), f"Verdict: {verdict(evaluation)}"])
    wrap = textwrap.TextWrapper(
        LAYOUT.line_width, break_long_words=False, break_on_hyphens=False
    ).fill
    return "\n\n".join(
        [wrap(introduction(evaluation)), *map(_aligned, tables), *map(wrap, closing)]
    )


def _aligned(table: Table) -> str:
    """Return a table as text, with its first column aligned left and the others right."""
    headings = zip_longest(*(cell.split("\n") for cell in table[0]), fillvalue="")
    rows = [*headings, *table[1:]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return "\n".join("   ".join(cells).rstrip() for cells in lines)


def _table_from_cells(title: str, rows: dict[str, dict[str, str]]) -> Table:
    """Build a table from each row's cells by column name. A missing cell is left empty."""
    # The fullest row sets the order of the columns.
    fullest_first = sorted(rows.values(), key=len)[::-1]
    columns = list(dict.fromkeys(column for cells in fullest_first for column in cells))
    table = [[title, *columns]]
    for name, cells in rows.items():
        table.append([name, *(cells.get(column, "") for column in columns)])
    return table


def _error_cells(
    evaluation: Figures, errors: Errors, measures: tuple[str, ...] = ("mae", "rmse")
) -> dict[str, str]:
    """Return one row of errors by column name, for the quantities that have labels."""
    cells = {"count": str(errors.structures)}
    for name in ("energy", "force"):
        size = evaluation.size(name, errors)
        if size:
            for measure in measures:
                column = f"{name} {measure.upper()}\n{evaluation.unit(name)}"
                cells[column] = in_thousandths(getattr(size, measure))
    if errors.stress_gpa:
        for measure in measures:
            cells[f"stress {measure.upper()}\nGPa"] = f"{getattr(errors.stress_gpa, measure):.3g}"
    return cells


def _group_tables(evaluation: Figures) -> list[Table]:
    """Return the table by group with the worst group first, or no table for a single group."""
    if len(evaluation.groups) < 2:
        return []

    def energy_rmse(key: str) -> float:
        size = evaluation.size("energy", evaluation.groups[key].errors)
        return size.rmse if size else 0.0

    keys = sorted(evaluation.groups, key=energy_rmse, reverse=True)
    rows = {}
    for key in keys[: LAYOUT.most_groups]:
        group = evaluation.groups[key]
        cells = _error_cells(evaluation, group.errors, ("rmse",))
        for name, measured in group.coverage.items():
            cells[f"{name}\ncoverage"] = f"{measured.coverage:.0%}"
        rows[key] = cells
    title = f"by {evaluation.group_by}"
    if len(keys) > LAYOUT.most_groups:
        title += f"\n(the worst {LAYOUT.most_groups} of {len(keys)})"
    return [_table_from_cells(title, rows)]


def _subset_table(name: str, quantity: Quantity) -> Table:
    """Return the table of one quantity's coverage by element, size and distance."""
    table = [[f"{name}, by subset", "count", "coverage", "constant bar"]]
    for pattern, parts in (
        ("with {}" if name == "energy" else "{} atoms", quantity.by_element),
        ("size {}", quantity.by_size),
        ("distance {}", quantity.by_distance),
    ):
        for key, part in parts.items():
            if (part.bar.count, part.bar.coverage) != (quantity.bar.count, quantity.bar.coverage):
                cells = (
                    str(part.bar.count),
                    _coverage_cell(part.bar),
                    _coverage_cell(part.constant_bar),
                )
                table.append([pattern.format(key), *cells])
    return table


def _coverage_cell(measured: Coverage) -> str:
    """Return a coverage with its sampling interval, such as "91.0% [86, 94]"."""
    return f"{measured.coverage:.1%} [{100 * measured.low:.0f}, {100 * measured.high:.0f}]"
