"""`Build`: the result of `build_potential`, with its report as text and as one HTML page."""

from __future__ import annotations

from dataclasses import dataclass, field
from html import escape
from pathlib import Path

from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.evaluation.evaluation import Evaluation
from ase_uq.evaluation.report.page import STYLE, figure_html
from ase_uq.evaluation.report.plots import captioned_plots
from ase_uq.workflows.building.findings import MeshNoise

REPORT_MARKER = 'class="verdict build"'
"""The text by which a page is recognised as the report of a build, which may be replaced."""
REPORT_STYLE = "td, th { text-align: left; white-space: normal; vertical-align: top }"
"""What the page adds to the style of an evaluation's, since its table holds sentences."""


@dataclass(frozen=True)
class Build:
    """A potential that was built from a structure and a reference. It prints as a report."""

    calculator: UncertainCalculator | None
    """The calibrated model, or None while there is none."""
    converged: bool
    """Whether it has passed its check."""
    reason: str
    """Why the build ended, and what to do if it has not converged."""
    labels: int
    """How many reference calculations were run, with those that failed."""
    directory: Path
    """The run folder."""
    evaluation: Evaluation | None = None
    """The errors and the coverage, on labels that the tested model and bars had not seen."""
    waiting: list[Atoms] = field(default_factory=list)
    """The structures whose jobs the user is to submit, each with its ``info["file"]``."""
    mesh_noise: MeshNoise | None = None
    """How much one label changed on a denser k-mesh, if the reference has k-points."""
    reference_seconds: float | None = None
    """The wall time of all jobs together, if they were run from here."""
    facts: dict[str, str] = field(default_factory=dict)
    """The lines of the report, by their headings."""

    @property
    def verdict(self) -> str:
        """Whether it has converged and why, as a sentence."""
        return f"{'Converged' if self.converged else 'Not converged'}: {self.reason}."

    def __str__(self) -> str:
        width = max(map(len, self.facts), default=0)
        lines = [f"{heading:<{width}}  {text}" for heading, text in self.facts.items()]
        return "\n".join([*lines, self.verdict])

    def as_html(self, title: str) -> str:
        """Return the report as a page that needs no other file."""
        parts = [
            '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">',
            f"<title>{escape(title)}</title>\n<style>{STYLE}{REPORT_STYLE}</style>",
            f"<h1>{escape(title)}</h1>\n<p {REPORT_MARKER}>{escape(self.verdict)}</p>\n<table>",
        ]
        for heading, text in self.facts.items():
            parts.append(f"<tr><th>{escape(heading)}</th><td>{escape(text)}</td></tr>")
        parts.append("</table>")
        if self.evaluation:
            parts.append(figure_html(*next(captioned_plots(self.evaluation))))
        return "\n".join([*parts, "</html>\n"])
