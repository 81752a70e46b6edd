"""What ASE leaves out of a vasprun.xml or an OUTCAR: the functional, and which steps converged."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

_TAG = re.compile(r'\b([A-Z_]+)\s*=\s*([^\s;"]+)|name="(\w+)">\s*([^\s<]+)')
_POTENTIAL = re.compile(r"\b(PAW\w*) [A-Z][a-z]?[\w.]* \d\d[A-Z][a-z]{2}\d{4}")
_ELECTRONIC_STEP = re.compile(r"<scstep>|--- Iteration +\d+\( *\d+\)")
_IONIC_STEP_ENDS = re.compile("</calculation>|FREE ENERGIE OF THE ION-ELECTRON SYSTEM")
_BY_POTENTIAL = {"PAW_PBE": "PE", "PAW_GGA": "91", "PAW": "CA"}
_FUNCTIONALS = {"PE": "PBE", "RP": "RPBE", "PS": "PBEsol", "91": "PW91", "CA": "LDA", "PZ": "LDA"}
_OFF = ("--", "F", "FALSE", "NONE", "0")


@dataclass(frozen=True)
class VaspRun:
    """``converged`` has one entry for each ionic step that ended."""

    functional: str
    converged: list[bool]
    cut_short: bool
    """Whether another step was begun."""

    @classmethod
    def of(cls, lines: Iterable[str]) -> VaspRun:
        """A step has not converged if it used all NELM iterations and VASP does not say it did."""
        tags: dict[str, str] = {}
        converged: list[bool] = []
        iterations, reached = 0, False
        for line in lines:
            if _ELECTRONIC_STEP.search(line):
                iterations += 1
            elif _IONIC_STEP_ENDS.search(line):
                limit = tags.get("NELM", "")
                converged.append(reached or iterations < (int(limit) if limit.isdigit() else 60))
                iterations, reached = 0, False
            elif iterations:
                reached |= "aborting loop because EDIFF is reached" in line and _explicit(tags)
            elif not converged:
                _note_settings(line, tags)
        return cls(_functional(tags), converged, iterations > 0)


def _explicit(tags: dict[str, str]) -> bool:
    """Before version 6, VASP says that EDIFF is reached even when it gives up."""
    return tags.get("version", "") >= "vasp.6"


def _note_settings(line: str, tags: dict[str, str]) -> None:
    if line.startswith(" vasp."):
        tags["version"] = line.split()[0]
    if potential := _POTENTIAL.search(line):
        tags["potential"] = potential[1]
    for name, value, xml_name, xml_value in _TAG.findall(line):
        if xml_name:  # later sections reuse names, NELM among them
            tags.setdefault(xml_name, xml_value.upper())
        else:  # an OUTCAR first repeats the INCAR, comments included, and then what applies
            tags[name] = value.strip(".").upper()


def _functional(tags: dict[str, str]) -> str:
    used = {name: value for name, value in tags.items() if value not in _OFF}
    base = used.get("GGA") or _BY_POTENTIAL.get(tags.get("potential", ""), "unknown")
    name = used.get("METAGGA") or _FUNCTIONALS.get(base, base)
    return name + "+HF" * ("LHFCALC" in used) + "+vdW" * ("IVDW" in used or "LUSE_VDW" in used)
