"""The reader of ORCA's output.

Each table of coordinates begins a step. Its label is the "FINAL SINGLE POINT ENERGY", which is the
energy that ORCA differentiates.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.data import atomic_numbers

from ase_uq.data.codes.steps import (
    NoStepError,
    Unreadable,
    first_shown,
    frame_of,
    last_found,
    not_self_consistent,
    parts_from,
    refuse_biases,
    refuse_signs,
    stated,
    whole_steps,
    whole_text,
)
from ase_uq.data.level_names import Level, hybrid_name, usual_name

_CHARGE_AND_MULTIPLICITY = {
    "charge": r"Total Charge +Charge +\.+ +(-?\d+)",
    "multiplicity": r"Multiplicity +Mult +\.+ +(\d+)",
}
_ENERGY = re.compile(r"^FINAL SINGLE POINT ENERGY +(-?\d+\.\d+)", re.M)
_GRADIENT_HEADING = re.compile(
    r"^(CARTESIAN GRADIENT(?: \(NUMERICAL\))?|The final MP2 gradient"
    r"|The cartesian numerical gradient:) *$",
    re.M,
)
_GRADIENT_ROW = re.compile(r" *\d+ *(?:\S+ *)?: *(-?\d+\.\d+) *(-?\d+\.\d+) *(-?\d+\.\d+) *")
_DUMMY_SYMBOLS = ("-", "DA", "X", "XX")
_REFUSED = {
    "": r"^FINAL SINGLE POINT ENERGY +\([^)]*\)|^CARTESIAN GRADIENT \((?!NUMERICAL)[^)]*\)",
    "point charges": r"^\| *\d+> *% *pointcharges|^Reading point charges",
    "a search for a crossing of two states": r"^\| *\d+> *!.*\b(?:SurfCrossOpt|MECP-OPT|CI-OPT)",
    "ghost atoms": r"^ +\d+ (?!(?:-|DA|XX?) )[A-Z][a-z]? +0\.0000\*? +\d+ +\d+\.\d{3} +-?\d",
}
"""The calculations that are not read. The unnamed one is any unknown energy or gradient."""
_BIASES = {
    # A field has three components. One number is the step of a numerical polarisability.
    "an applied electric field (EField)": r"^\| *\d+>[^#\n]*\bEField[ =]+"
    r"(?=(?:[-+.\d][-+.\de]*[, ]+){2}[-+.\d])[-+0., ]*[1-9]",
}
"""The applied fields and restraints, each with the pattern that shows it."""
_METHOD_KEYWORD = re.compile(
    r"(?:RI-|[RU](?=HF|MP2))?("
    r"[\w-]*(?:MP[23]|CCSD|QCISD|CEPA|NEVPT2|CASSCF|LYP|PBE|TPSS|SCAN|B97|PW91|PW6B95|XTB)[\w()/-]*"
    r"|HF(?:-3c)?|BP(?:86)?|LDA|M06[\w-]*|B3P[\w-]*|AM1|PM3)",
    re.I,
)
"""A keyword of the input that names a method. The group leaves out a prefix such as RI-."""
_DISPERSION = {
    "D4": r"(?<!\S)D4\b|^ +DFTD4 V",
    "D3": r"(?<!\S)D3ZERO\b|DFTD3 V.*\n.*zero damping",
    "D3(BJ)": r"(?<!\S)D3(?:BJ)?\b|^ +DFTD3 V",
    "D2": r"(?<!\S)D2\b",
    "nonlocal": r"(?<!\S)(?:SC)?NL\b",
}
"""The pattern that shows each dispersion correction. The first that matches counts."""
_TAIL_LENGTH = 2000
"""Characters at the end of the output in which a finished run reports its termination."""
_SAME_ENERGY = 1e-5
"""Hartree. Final energies of one step that differ by more belong to different calculations."""


def orca_frames(path: Path) -> Iterator[Atoms]:
    """Yield a labelled frame for each complete step of an ORCA output."""
    text = whole_text(path)
    frames = []
    state = dict[str, float]()
    failed = 0
    refuse_signs(path, text, _REFUSED)
    refuse_biases(path, text, _BIASES)
    if last_found(r"(?i)^\| *\d+> *![^#\n]*\b(NoIter)\b", text):
        raise not_self_consistent(path, "NoIter")
    steps = parts_from(r"CARTESIAN COORDINATES \(ANGSTROEM\)", text)[1:]
    if not steps and _ENERGY.search(text):
        raise NoStepError(f"{path} prints no coordinates; run it without MiniPrint")
    cut_short = "ORCA TERMINATED NORMALLY" not in text[-_TAIL_LENGTH:]
    for step, level in zip(steps, _levels(text), strict=True):
        state |= {
            name: int(value) for name, value in stated(step, **_CHARGE_AND_MULTIPLICITY).items()
        }
        unfinished = cut_short and step is steps[-1] and "RMS gradient" not in step
        energies = [float(energy) for energy in _ENERGY.findall(step)]
        if unfinished or not energies:
            failed += "SCF NOT CONVERGED" in step
            continue
        if np.ptp(energies) > _SAME_ENERGY:
            raise Unreadable("it prints several final energies after one set of coordinates")
        atoms, is_atom = _atoms(step)
        results: dict[str, Any] = {"energy": energies[-1] * units.Hartree}
        headings = list(_GRADIENT_HEADING.finditer(step))
        if headings:
            results["forces"] = _forces(step, headings[-1], is_atom)
        converged = not re.search("Wavefunction not fully converged|SCF NOT CONVERGED", step)
        frames.append(frame_of(atoms, results, converged=converged, **level, **state))
    return whole_steps(path, frames, cut_short, failed)


def _levels(text: str) -> Iterator[dict[str, str]]:
    """Yield the keys of the level for each set of coordinates. An input may hold several jobs."""
    for run in parts_from(r"\* O   R   C   A \*", text):
        echoed_input = "\n".join(re.findall(r"(?m)^\| *\d+>([^#\n]*)", run))
        inputs = re.split(r"(?i)\$new_job", echoed_input)
        for job in parts_from(r"\$ +(?:COMPOUND +)?JOB +(?:NUMBER +)?\d", run):
            number = int(last_found(r"\$ +JOB NUMBER +(\d+)", job) or 1)
            has_keywords = number <= len(inputs) and "%compound" not in echoed_input.lower()
            keywords = re.findall(r"(?m)^ *!(.*)", inputs[number - 1]) if has_keywords else []
            heading = run if len(inputs) == 1 else job
            level = _level(" ".join(keywords), job, heading).info()
            for _ in re.finditer(r"CARTESIAN COORDINATES \(ANGSTROEM\)", job):
                yield level


def _level(keywords: str, job: str, heading: str) -> Level:
    """Return a job's level of theory. ``heading`` is the text that names its basis set.

    The keywords of the input name a method best. Without them, it is put together from the output.
    """
    named = [found[1] for found in map(_METHOD_KEYWORD.fullmatch, keywords.split()) if found]
    # A basis set may have a method in its name.
    named = [name for name in named if not re.match(r"(?i)(?:aug-)?cc-|def2|NO", name)]
    method = " ".join(named) or _printed_method(job)
    scheme = first_shown(keywords, _DISPERSION)
    if not named:
        scheme = scheme or first_shown("\n".join(re.findall(r".*DFTD.*\n.*", job)), _DISPERSION)
    if method and re.search(r"(?m)^ *DE\(CIS\) +=", job):
        method = f"TD-{usual_name(method)}"
    return Level(
        method,
        basis=last_found(r"^Your calculation utilizes the basis: (\S+)", heading),
        dispersion=scheme,
        solvent=last_found(r"(?i)\b(?:CPCMC?|SMD|ALPB)\(([^)]+)\)", keywords),
    )


def _printed_method(job: str) -> str:
    """Return the functional, from the exchange and correlation parts that the job prints."""
    exchange = last_found(r"^ Exchange Functional +Exchange +\.+ (\S+)", job)
    correlation = last_found(r"^ Correlation Functional +Correlation +\.+ (\S+)", job)
    exact_exchange = float(last_found(r"^ +Fraction HF Exchange +ScalHFX +\.+ +(\S+)", job) or 0)
    method = exchange if exchange == correlation else f"{exchange} {correlation}"
    # B3LYP has 20% of exact exchange, and BLYP has none.
    if method == "B88 LYP" and exact_exchange in (0, 0.2):
        return "B3LYP" if exact_exchange else "BLYP"
    return hybrid_name(method, exact_exchange) if method and exact_exchange else method


def _atoms(step: str) -> tuple[Atoms, np.ndarray]:
    """Return a step's atoms, and the mask of the table's rows that are not dummy atoms."""
    rows = [row.split() for row in re.split(r"\n\s*\n", step, maxsplit=1)[0].splitlines()[2:]]
    is_atom = np.array([row[0].upper() not in _DUMMY_SYMBOLS for row in rows])
    rows = [row for row, kept in zip(rows, is_atom, strict=True) if kept]
    others = [row[0] for row in rows if row[0].title() not in atomic_numbers]
    if others:
        raise Unreadable(
            f"it has embedding centres or point charges ({others[0]}), so its energy is not that "
            "of the atoms alone"
        )
    positions = np.array([row[-3:] for row in rows], dtype=float)
    return Atoms([row[0].title() for row in rows], positions), is_atom


def _forces(step: str, heading: re.Match[str], is_atom: np.ndarray) -> np.ndarray:
    """Return the forces (N, 3) in eV/Å, from the gradient that follows this heading."""
    corrections = re.findall(r"(?m)^(Dispersion|gCP) correction +-?\d+\.\d*[1-9]", step)
    if "MP2" in heading[1] and corrections:
        raise Unreadable(
            f"it prints only the MP2 gradient, which may lack the {corrections[0]} correction"
        )
    rows = list[tuple[str, ...]]()
    for line in step[heading.end() :].splitlines():
        found = _GRADIENT_ROW.fullmatch(line)
        if found:
            rows.append(found.groups())
        elif rows:
            break
    if len(rows) not in (len(is_atom), is_atom.sum()):
        raise Unreadable(f"its gradient has {len(rows)} rows for {is_atom.sum()} atoms")
    gradient = np.array(rows, dtype=float)
    if len(rows) == len(is_atom):  # the table has rows for the dummy atoms too
        gradient = gradient[is_atom]
    return -gradient * units.Hartree / units.Bohr
