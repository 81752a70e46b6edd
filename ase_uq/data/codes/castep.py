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
    first_shown,
    frame_of,
    last_found,
    level_keys,
    parts_from,
    refuse_signs,
    stated,
    whole_steps,
    whole_text,
)
from ase_uq.data.level_names import Level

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
            r"Forces: Cartesian components" + _ROWS % ("path_forces", r"\+"),
            rf"^ *Energy(?: of (?:[LQ]ST maximum|transition state))?: +(?P<reported>{_NUMBER})",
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
    "sites that elements share (a mixture)": r"^ *x +Mixture +Fractional coord",
    "path integrals": r"^ *path integral MD +: +ON",
    "units other than eV, Å and GPa": r"^ *output +(?:length unit +: (?!A\b)"
    r"|energy unit +: (?!eV)|force unit +: (?!eV/A)|pressure unit +: (?!GPa))",
    "": r"^ *(?!Dispersion corrected final (?:free )?energy"
    r"|NB dispersion corr|Total energy corrected for finite basis set)"
    r"(?:[A-Z][\w -]* )?correct\w* [\w -]*energy[^=\n]*(?== *-?\d)",
}
_DISPERSION = {
    "D2": r"^ *SEDC with +: G06",
    "D3(BJ)": r"^ *SEDC with +: D3.?BJ",
    **{name: rf"^ *SEDC with +: {name}\b" for name in ("D3", "D4", "TS", "MBD", "OBS", "XDM")},
    "vdW": r"^ *(?:DFT\+D: .*: on|Dispersion corrected final)",
}


def castep_frames(path: Path) -> Iterator[Atoms]:
    """CASTEP appends each new run to the file."""
    refuse_signs(path, text := whole_text(path), _REFUSED)
    frames = []
    cut_short = False
    failed = 0
    for part in parts_from("Welcome to .*CASTEP", text):
        run = _Run()
        state = stated(part, charge=r"net charge of system +: +(\S+)")
        for block in _BLOCKS.finditer(part):
            run.take(block)
        if "Total time" not in part and (run.steps or run.cell is not None):
            cut_short = True
            run.steps = [step for step in run.steps if step is not run.open]
        failed += run.failed
        level = level_keys(path, _level(part))
        frames += [step.frame(level | state) for step in run.steps]
    return whole_steps(path, frames, cut_short, failed)


def _level(run: str) -> Level:
    has_u = "Hubbard U values" in run
    return Level(
        last_found(r"^ *using functional +:(.*)", run),
        dispersion=first_shown(run, _DISPERSION),
        hubbard=None if has_u else (),
    )


@dataclass(eq=False)
class _Step:
    atoms: Atoms
    energies: dict[str, float]
    converged: bool
    results: dict[str, Any] = field(default_factory=dict)

    def frame(self, state: dict[str, Any]) -> Atoms:
        return frame_of(self.atoms, self.totals() | self.results, converged=self.converged, **state)

    def totals(self) -> dict[str, float]:
        """Return the energy and the free energy, with their corrections."""
        own = self.energies
        plain = self.energies["plain"]
        free = own.get("free", plain)
        added = own.get("dispersion", plain) - plain
        if "basis" in own:  # the stress includes it. It is given as a sum with one of the others
            sums = np.array([plain, free, plain + added, free + added])
            added += own["basis"] - sums[abs(sums - own["basis"]).argmin()]
        return {"energy": own.get("cold", plain) + added, "free_energy": free + added}

    def has_energy(self, value: float) -> bool:
        """Tell whether one of its energies is this one, which is given to five decimals."""
        printed = (*self.energies.values(), *self.totals().values())
        return any(abs(energy - value) < 1e-4 for energy in printed)


@dataclass
class _Run:
    steps: list[_Step] = field(default_factory=list)
    cell: np.ndarray | None = None
    atoms: Atoms | None = None
    """None while the present geometry is not known."""
    open: _Step | None = None
    """The step that further results belong to."""
    unplaced: list[_Step] = field(default_factory=list)
    """The energies since the last geometry. A transition-state search prints theirs afterwards."""
    reported: float | None = None
    """The energy that such a search reports for the geometry that it prints next."""
    is_search: bool = False
    failed: int = 0

    def take(self, block: re.Match[str]) -> None:
        kind = str(block.lastgroup)
        text = block[str(block.lastgroup)]
        if kind == "cell":
            self.cell = _numbers(text)[:, :3]
        elif kind in ("moves", "end"):
            self.atoms = self.open = None
        elif kind == "fractions":
            self._move_to(text)
        elif kind == "saddle":
            self._move_to(text)
            self._place_energy()
        elif kind == "reported":
            self.reported = float(text)
        elif kind == "failed":
            self.failed += 1
        elif kind in _ENERGIES:
            self._take_energy(kind, float(text))
        elif kind == "stress" and self.open:
            self.open.results["stress"] = full_3x3_to_voigt_6_stress(_numbers(text)) * units.GPa
        elif kind in ("forces", "path_forces") and self.open:
            # The raw forces come first, if they are printed.
            self.open.results.setdefault("forces", _numbers(text))
            self.open.atoms.constraints = _constraints(text) or self.open.atoms.constraints

    def _move_to(self, rows: str) -> None:
        symbols = re.findall(r"(?m)^ *[x+] *([A-Z][a-z]?)", rows)
        self.atoms = Atoms(symbols, cell=self.cell, pbc=True, scaled_positions=_numbers(rows))
        # A relaxation ends by printing one of its steps again, with the forces.
        self.open = next((own for own in self.steps[:-20:-1] if own.atoms == self.atoms), None)

    def _place_energy(self) -> None:
        """Give the geometry that a search has just printed the energy that came before it."""
        fitting = [
            step
            for step in self.unplaced
            if self.reported is None or step.has_energy(self.reported)
        ]
        if fitting and self.atoms:
            self.open = fitting[-1]
            self.open.atoms = self.atoms
            self.steps.append(self.open)
        self.unplaced = []
        self.reported = None
        self.is_search = True

    def _take_energy(self, kind: str, value: float) -> None:
        if kind != "plain":
            for step in [self.open] if self.open else self.unplaced[-1:]:
                step.energies[kind] = value
            return
        converged = not self.failed
        self.failed = 0
        if self.is_search or (self.open and self.open.results):
            self.open = self.atoms = None  # it has moved on without saying where
        if self.open:  # a higher cutoff, for the finite basis set
            self.open.energies = {kind: value}
            self.open.converged = converged
        elif self.atoms:
            self.steps.append(_Step(self.atoms, {kind: value}, converged))
            self.open = self.steps[-1]
        else:
            self.unplaced.append(_Step(Atoms(), {kind: value}, converged))


def _numbers(rows: str) -> np.ndarray:
    return np.array([re.findall(_NUMBER, row) for row in rows.splitlines()], dtype=float)


def _constraints(rows: str) -> list[Any]:
    marks = re.findall(rf"{_NUMBER}( ?\(cons'd\))?", rows)
    held = np.reshape([bool(mark) for mark in marks], (-1, 3))
    whole = [FixAtoms(mask=held.all(axis=1))] * bool(held.all(axis=1).any())
    partly = np.flatnonzero(held.any(axis=1) & ~held.all(axis=1))
    return whole + [FixCartesian(atom, held[atom]) for atom in partly]
