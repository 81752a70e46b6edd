"""An evaluation as one HTML page that needs no other file, no script and no network."""

from __future__ import annotations

import base64
import io
from html import escape

from matplotlib.figure import Figure

from ase_uq.evaluation.metrics import sampling_floor
from ase_uq.evaluation.records import Figures
from ase_uq.evaluation.report import tables
from ase_uq.evaluation.report.plots import figures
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
KEY = (
    "Coverage is the share of errors inside their bar. Pinball loss rewards bars that are narrow "
    "and still cover; lower is better. Rank correlation says whether larger bars go with larger "
    "errors. The constant bar is the same for every atom, and is calibrated on the same structures."
)


def as_html(evaluation: Figures, title: str) -> str:
    """Return the page. ``title`` may be any text, such as the names of files."""
    floor = sampling_floor(evaluation.calibration_structures, evaluation.structures)
    accuracy, *bars = (_figure(*pair) for pair in figures(evaluation))
    parts = [
        '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title>\n<style>{STYLE}</style>\n<h1>{escape(title)}</h1>",
        f'<p class="verdict">{escape(verdict(evaluation))}</p>',
        f"<p>{escape(tables.introduction(evaluation))} {escape(tables.repeats(evaluation))}</p>",
        "<h2>Errors</h2>",
        *map(_table, tables.accuracy_tables(evaluation)),
        accuracy,
        _table(tables.worst_table(evaluation)),
        '<p class="key">Frames are counted from 0, as ASE counts them.</p>',
        "<h2>Error bars</h2>",
        _table(tables.bar_table(evaluation)),
        f'<p class="key">{KEY} Chance alone gives energies an area of about {floor:.3f}.</p>',
        *bars,
        *map(_table, tables.subset_tables(evaluation)),
        "</html>",
    ]
    return "\n".join(parts)


def _table(table: tables.Table) -> str:
    rows = (
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(["th", *["td"] * len(table)], table, strict=False)
    )
    return '<div class="scroll"><table>\n' + "\n".join(rows) + "\n</table></div>"


def _figure(caption: str, figure: Figure) -> str:
    figure.savefig(stream := io.BytesIO(), format="png", dpi=150)
    source = "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()
    image = f'<img alt="{caption}" width="{96 * figure.get_figwidth():.0f}" src="{source}">'
    return f"<figure>{image}<figcaption>{caption}</figcaption></figure>"
