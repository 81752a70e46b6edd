"""CASTEP. Its blocks are read in order, so that each result meets the geometry that it is of."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.constraints import FixAtoms, FixCartesian
from ase.stress import full_3x3_to_voigt_6_stress

from ase_uq.data.codes.steps import (
    frame_of,
    parts_from,
    refuse_signs,
    stated,
    whole_steps,
    whole_text,
)

_NUMBER = r"-?\d+\.\d+(?:E[-+]\d+)?"
_ENERGIES = {
    "plain": r"Final energy(?:, E)? +=",
    "free": r"Final free energy \(E-TS\) +=",
    "cold": r"NB est\. 0K energy \(E-0\.5TS\) +=",
    "dispersion": r"Dispersion corrected final energy\*?(?:, Ecor\.?)? +=",
    "basis": r"Total energy corrected for finite basis set +=",
}
_ROWS = r"(?:[^\n]*\n){1,8}?(?P<%s>(?: *%s *[A-Z][a-z]?(?::\S*)? +\d+ +-?\d[^\n]*\n)+)"
_BLOCKS = re.compile(
    "|".join(
        [
            *(rf"^ *{own} *(?P<{name}>{_NUMBER})" for name, own in _ENERGIES.items()),
            r"Real Lattice\(A\)[^\n]*\n(?P<cell>(?:[^\n]*\n){3})",
            r"(?P<end>x +(?:Reactant|Product) +x *\n[^\n]*\n[^\n]*)",
            r"Fractional coordinates of atoms" + _ROWS % ("fractions", "x"),
            r"Coordinates: Fractional components" + _ROWS % ("saddle", r"\+"),
            r"\* (?:(?:Symmetrised|Unconstrained|Constrained) )*Forces \*+ *\n"
            + _ROWS % ("forces", r"\*"),
            r"\* (?:\w+ )?Stress Tensor \*+ *\n(?:[^\n]*\n){1,8}?"
            r"(?P<stress>(?: *\* +[xyz] +-?\d[^\n]*\n){3})",
            r"(?P<moves>(?:[Ss]tarting|improving)(?: \w+)? iteration)",
            r"(?P<failed>max\. SCF cycles performed)",
        ]
    ),
    re.M,
)
_REFUSED = {
    "excited states (TDDFT)": r"^ *type of calculation +:.*(?:TDDFT|time.dependent)"
    r"|^ *\+* *TDDFT excitation",
    "displaced geometries that it does not print": r"^ *type of calculation +:"
    r".*(?:phonon|thermodyn|elastic)",
    "path integrals": r"^ *path integral MD +: +ON",
    "units other than eV, Å and GPa": r"^ *output +(?:length unit +: (?!A\b)"
    r"|energy unit +: (?!eV)|force unit +: (?!eV/A)|pressure unit +: (?!GPa))",
    "": r"^ *(?!Dispersion corrected final (?:free )?energy"
    r"|NB dispersion corr|Total energy corrected for finite basis set)"
    r"(?:[A-Z][\w -]* )?correct\w* [\w -]*energy[^=\n]*(?== *-?\d)",
}


def castep_frames(path: Path) -> Iterator[Atoms]:
    """CASTEP appends each new run to the file."""
    refuse_signs(path, text := whole_text(path), _REFUSED)
    frames, cut_short, failed = [], False, 0
    for part in parts_from("Welcome to .*CASTEP", text):
        run, state = _Run(), stated(part, charge=r"net charge of system +: +(\S+)")
        for block in _BLOCKS.finditer(part):
            run.take(block)
        if "Total time" not in part and (run.steps or run.cell is not None):
            cut_short = True
            run.steps = [step for step in run.steps if step is not run.open]
        failed += run.failed
        frames += [step.frame(state) for step in run.steps]
    return whole_steps(path, frames, cut_short, failed)


@dataclass(eq=False)
class _Step:
    atoms: Atoms
    energies: dict[str, float]
    converged: bool
    results: dict[str, Any] = field(default_factory=dict)

    def frame(self, state: dict[str, float]) -> Atoms:
        own, plain = self.energies, self.energies["plain"]
        free = own.get("free", plain)
        added = own.get("dispersion", plain) - plain
        if "basis" in own:  # the stress includes it. It is given as a sum with one of the others
            sums = np.array([plain, free, plain + added, free + added])
            added += own["basis"] - sums[abs(sums - own["basis"]).argmin()]
        energies = {"energy": own.get("cold", plain) + added, "free_energy": free + added}
        return frame_of(self.atoms, energies | self.results, converged=self.converged, **state)


@dataclass
class _Run:
    steps: list[_Step] = field(default_factory=list)
    cell: np.ndarray | None = None
    atoms: Atoms | None = None
    """None while the present geometry is not known."""
    open: _Step | None = None
    """The step that further results belong to."""
    unplaced: dict[str, float] = field(default_factory=dict)
    """The latest energies at a geometry that was not printed."""
    failed: int = 0

    def take(self, block: re.Match[str]) -> None:
        kind, text = str(block.lastgroup), block[str(block.lastgroup)]
        if kind == "cell":
            self.cell = _numbers(text)[:, :3]
        elif kind in ("moves", "end"):
            self.atoms = self.open = None
        elif kind in ("fractions", "saddle"):
            self._move_to(text, is_saddle=kind == "saddle")
        elif kind == "failed":
            self.failed += 1
        elif kind in _ENERGIES:
            self._take_energy(kind, float(text))
        elif kind == "stress" and self.open:
            self.open.results["stress"] = full_3x3_to_voigt_6_stress(_numbers(text)) * units.GPa
        elif kind == "forces" and self.open:
            # The raw forces come first, if they are printed.
            self.open.results.setdefault("forces", _numbers(text))
            self.open.atoms.constraints = _constraints(text) or self.open.atoms.constraints

    def _move_to(self, rows: str, is_saddle: bool) -> None:
        symbols = re.findall(r"(?m)^ *[x+] *([A-Z][a-z]?)", rows)
        self.atoms = Atoms(symbols, cell=self.cell, pbc=True, scaled_positions=_numbers(rows))
        # A relaxation ends by printing one of its steps again, with the forces.
        self.open = next((own for own in self.steps[:-20:-1] if own.atoms == self.atoms), None)
        if is_saddle and self.unplaced:
            self.steps.append(_Step(self.atoms, self.unplaced, True))
            self.open = self.steps[-1]

    def _take_energy(self, kind: str, value: float) -> None:
        if kind != "plain":
            (self.open.energies if self.open else self.unplaced)[kind] = value
            return
        converged, self.failed = not self.failed, 0
        if self.open and self.open.results:
            self.open = self.atoms = None  # it has moved on without saying where
        if self.open:  # a higher cutoff, for the finite basis set
            self.open.energies, self.open.converged = {kind: value}, converged
        elif self.atoms:
            self.steps.append(_Step(self.atoms, {kind: value}, converged))
            self.open = self.steps[-1]
        else:
            self.unplaced = {kind: value}


def _numbers(rows: str) -> np.ndarray:
    return np.array([re.findall(_NUMBER, row) for row in rows.splitlines()], dtype=float)


def _constraints(rows: str) -> list[Any]:
    marks = re.findall(rf"{_NUMBER}( ?\(cons'd\))?", rows)
    held = np.reshape([bool(mark) for mark in marks], (-1, 3))
    whole = [FixAtoms(mask=held.all(axis=1))] * bool(held.all(axis=1).any())
    partly = np.flatnonzero(held.any(axis=1) & ~held.all(axis=1))
    return whole + [FixCartesian(atom, held[atom]) for atom in partly]
