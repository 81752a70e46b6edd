"""An evaluation as rows of text, for the terminal and for the page."""

from __future__ import annotations

import textwrap
from itertools import zip_longest

from ase_uq.data.suspects import listed
from ase_uq.evaluation.metrics import Coverage
from ase_uq.evaluation.records import Errors, Figures, Quantity
from ase_uq.evaluation.report.verdict import milli, verdict

Table = list[list[str]]
"""The first row is the heading, whose cells may have a second line."""


MOST_ROWS = 30
MOST_FILES = 6


def introduction(evaluation: Figures) -> str:
    joint = ", for all atoms at once" * (evaluation.force_coverage == "structure")
    return (
        f"Test on {evaluation.structures} structures. The bars ({evaluation.scale}) aim at "
        f"{100 * (1 - evaluation.alpha):g}% coverage{joint}. Brackets hold 95% sampling intervals."
    )


def accuracy_tables(evaluation: Figures) -> list[Table]:
    """Return the errors of training and test, and those of the groups if there are several."""
    sets = dict(reversed(evaluation.errors.items()))
    rows = {name: _error_cells(evaluation, own) for name, own in sets.items()}
    return [_table("errors", rows), *_groups(evaluation)]


def bar_table(evaluation: Figures) -> Table:
    """Return the figures of each bar, beside those of a constant one."""
    quantities = evaluation.quantities
    bars = [bar for own in quantities.values() for bar in (own.bar, own.constant_bar)]
    heads = ((f"{name} ({evaluation.unit(name)})", "constant bar") for name in quantities)
    table = [["bars", *(cell for pair in heads for cell in pair)]]
    table.append(["coverage", *map(_coverage, bars)])
    for label, name in (
        ("median bar", "median_width"),
        ("sharpness (RMS bar)", "sharpness"),
        ("pinball loss", "pinball_loss"),
    ):
        table.append([label, *(milli(getattr(bar, name)) for bar in bars)])
    table.append(["rank correlation", *(f"{bar.rank_correlation:.2f}" for bar in bars)])
    table.append(["miscalibration area", *(f"{bar.miscalibration_area:.3f}" for bar in bars)])
    return table


def worst_table(evaluation: Figures) -> Table:
    """Return the structures with the largest errors, by name."""
    rows = {}
    for own in evaluation.worst:
        energy = own.energy_error / (own.atoms if evaluation.energy_per_atom else 1)
        cells = {
            "atoms": str(own.atoms),
            f"energy error\n{evaluation.unit('energy')}": milli(energy),
        }
        if own.force_error is not None:
            cells["largest force error\nmeV/Å"] = milli(own.force_error)
        rows[own.name] = cells
    return _table("worst structures", rows)


def subset_tables(evaluation: Figures) -> list[Table]:
    """Return the coverage by element, size and distance, without rows that repeat the total."""
    tables = (_subsets(name, own) for name, own in evaluation.quantities.items())
    return [table for table in tables if table[1:]]


def repeats(evaluation: Figures) -> str:
    """Return a sentence that names the structures left out, or nothing."""
    files: dict[str, list[int]] = {}
    for name in [] if evaluation.all_reused else evaluation.repeats:
        file, _, index = name.rpartition("frame ")
        files.setdefault(file, []).append(int(index))
    names = [file + listed(indices) for file, indices in files.items()]
    more = f"; and {len(names) - MOST_FILES} more files" * (len(names) > MOST_FILES)
    return f"Left out as repeats: {'; '.join(names[:MOST_FILES])}{more}." if names else ""


def as_text(evaluation: Figures, subsets: bool) -> str:
    tables = [*accuracy_tables(evaluation), bar_table(evaluation)]
    if subsets:
        tables += [*subset_tables(evaluation), worst_table(evaluation)]
    closing = filter(None, [repeats(evaluation), f"Verdict: {verdict(evaluation)}"])
    wrap = textwrap.TextWrapper(96, break_long_words=False, break_on_hyphens=False).fill
    return "\n\n".join(
        [wrap(introduction(evaluation)), *map(_aligned, tables), *map(wrap, closing)]
    )


def _aligned(table: Table) -> str:
    headings = zip_longest(*(cell.split("\n") for cell in table[0]), fillvalue="")
    rows = [*headings, *table[1:]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return "\n".join("   ".join(cells).rstrip() for cells in lines)


def _table(title: str, rows: dict[str, dict[str, str]]) -> Table:
    columns = list(dict.fromkeys(c for own in sorted(rows.values(), key=len)[::-1] for c in own))
    body = ([name, *(own.get(column, "") for column in columns)] for name, own in rows.items())
    return [[title, *columns], *body]


def _error_cells(
    evaluation: Figures, errors: Errors, measures: tuple[str, ...] = ("mae", "rmse")
) -> dict[str, str]:
    cells = {"count": str(errors.structures)}
    for name in ("energy", "force", "stress"):
        size = errors.stress_gpa if name == "stress" else evaluation.size(name, errors)
        unit, shown = (
            ("GPa", "{:.3g}".format) if name == "stress" else (evaluation.unit(name), milli)
        )
        if size:
            cells |= {f"{name} {m.upper()}\n{unit}": shown(getattr(size, m)) for m in measures}
    return cells


def _groups(evaluation: Figures) -> list[Table]:
    def error(key: str) -> float:
        size = evaluation.size("energy", evaluation.groups[key].errors)
        return size.rmse if size else 0.0

    keys = sorted(evaluation.groups, key=error, reverse=True)
    rows = {}
    for key in keys[:MOST_ROWS]:
        group = evaluation.groups[key]
        covered = {f"{name}\ncoverage": f"{c.coverage:.0%}" for name, c in group.coverage.items()}
        rows[key] = _error_cells(evaluation, group.errors, ("rmse",)) | covered
    cut = f"\n(the worst {MOST_ROWS} of {len(keys)})" * (len(keys) > MOST_ROWS)
    return [_table(f"by {evaluation.group_by}{cut}", rows)] if keys[1:] else []


def _subsets(name: str, own: Quantity) -> Table:
    table = [[f"{name}, by subset", "count", "coverage", "constant bar"]]
    for pattern, parts in (
        ("with {}" if name == "energy" else "{} atoms", own.by_element),
        ("size {}", own.by_size),
        ("distance {}", own.by_distance),
    ):
        for key, part in parts.items():
            if (part.bar.count, part.bar.coverage) != (own.bar.count, own.bar.coverage):
                cells = str(part.bar.count), _coverage(part.bar), _coverage(part.constant_bar)
                table.append([pattern.format(key), *cells])
    return table


def _coverage(own: Coverage) -> str:
    return f"{own.coverage:.1%} [{100 * own.low:.0f}, {100 * own.high:.0f}]"
