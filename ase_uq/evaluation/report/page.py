"""An evaluation as one HTML page that needs no other file, no script and no network."""

from __future__ import annotations

import base64
import io
from html import escape

from matplotlib.figure import Figure

from ase_uq.evaluation.metrics import sampling_floor
from ase_uq.evaluation.records import Figures
from ase_uq.evaluation.report import tables
from ase_uq.evaluation.report.plots import captioned_plots
from ase_uq.evaluation.report.verdict import verdict

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: white; max-width: 62em;
       margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em } h1, p { overflow-wrap: anywhere }
.scroll { overflow-x: auto }
table { border-collapse: collapse; margin: 1em 0; font-variant-numeric: tabular-nums }
th, td { padding: 0.15em 0.9em; text-align: right; white-space: pre;
         border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
figure { margin: 1.5em 0 } img { max-width: 100% } figcaption, .key { color: #555 }
.verdict { border-left: 4px solid #1f77b4; background: #f3f7fb; padding: 0.7em 1em }
"""
"""The page's style sheet."""

PLOT_DPI = 150
"""The resolution at which plots are rendered, in dots per inch."""
CSS_PIXELS_PER_INCH = 96
"""Converts a plot's width in inches to its width on the page."""

BAR_TABLE_LEGEND = (
    "Coverage is the share of errors inside their bar. Pinball loss rewards bars that are narrow "
    "and still cover; lower is better. Rank correlation says whether larger bars go with larger "
    "errors. The constant bar is the same for every atom, and is calibrated on the same structures."
)
"""The explanation under the table of error bars."""


def as_html(evaluation: Figures, title: str) -> str:
    """Return the page. ``title`` may be any text, such as the names of files."""
    # This is the miscalibration area that perfect bars would show with sets of these sizes.
    chance_area = sampling_floor(evaluation.calibration_structures, evaluation.structures)
    accuracy_plot, *bar_plots = (
        figure_html(caption, figure) for caption, figure in captioned_plots(evaluation)
    )
    opening = (
        f"{escape(tables.introduction(evaluation))} {escape(tables.repeats_sentence(evaluation))}"
    )
    chance_note = f"Chance alone gives energies an area of about {chance_area:.3f}."
    parts = [
        '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title>\n<style>{STYLE}</style>\n<h1>{escape(title)}</h1>",
        f'<p class="verdict">{escape(verdict(evaluation))}</p>',
        f"<p>{opening}</p>",
        "<h2>Errors</h2>",
        *map(_table_html, tables.accuracy_tables(evaluation)),
        accuracy_plot,
        _table_html(tables.worst_table(evaluation)),
        '<p class="key">Frames are counted from 0, as ASE counts them.</p>',
        "<h2>Error bars</h2>",
        _table_html(tables.bar_table(evaluation)),
        f'<p class="key">{BAR_TABLE_LEGEND} {chance_note}</p>',
        *bar_plots,
        *map(_table_html, tables.subset_tables(evaluation)),
        "</html>",
    ]
    return "\n".join(parts)


def _table_html(table: tables.Table) -> str:
    rows = []
    for index, row in enumerate(table):
        tag = "th" if index == 0 else "td"
        cells = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        rows.append(f"<tr>{cells}</tr>")
    return '<div class="scroll"><table>\n' + "\n".join(rows) + "\n</table></div>"


def figure_html(caption: str, figure: Figure) -> str:
    """Return a plot and its caption, with the image embedded as a PNG."""
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=PLOT_DPI)
    source = "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()
    width = CSS_PIXELS_PER_INCH * figure.get_figwidth()
    image = f'<img alt="{caption}" width="{width:.0f}" src="{source}">'
    return f"<figure>{image}<figcaption>{caption}</figcaption></figure>"
