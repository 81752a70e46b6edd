"""The reader of CASTEP's .castep output.

One pattern finds the blocks that matter: cells, coordinates, energies, forces and stresses. `_Run`
takes them in the order of the file, so that each result is matched to the geometry it belongs to.
"""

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
"""The text before each energy that CASTEP prints. "cold" is extrapolated to zero smearing."""
_ROWS = r"(?:[^\n]*\n){1,8}?(?P<%s>(?: *%s *[A-Z][a-z]?(?::\S*)? +\d+ +-?\d[^\n]*\n)+)"
"""A template for a table of atoms. It takes the group's name and the table's border character."""
_BLOCKS = re.compile(
    "|".join(
        [
            *(rf"^ *{prefix} *(?P<{name}>{_NUMBER})" for name, prefix in _ENERGIES.items()),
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
"""Each alternative has one named group, whose name tells `_Run.take` the kind of block."""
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
"""The kinds of calculation that are not read. The unnamed one is any unknown energy correction."""
_DISPERSION = {
    "D2": r"^ *SEDC with +: G06",
    "D3(BJ)": r"^ *SEDC with +: D3.?BJ",
    **{name: rf"^ *SEDC with +: {name}\b" for name in ("D3", "D4", "TS", "MBD", "OBS", "XDM")},
    "vdW": r"^ *(?:DFT\+D: .*: on|Dispersion corrected final)",
}
"""The pattern that shows each dispersion correction. The first that matches counts."""
_SAME_ENERGY = 1e-4
"""eV. A transition-state search reports its energies to five decimals."""
_RECENT_STEPS = 19
"""How many of the last steps are searched for a geometry that is printed again."""


def castep_frames(path: Path) -> Iterator[Atoms]:
    """Yield a labelled frame for each step of each run. CASTEP appends new runs to the file."""
    text = whole_text(path)
    refuse_signs(path, text, _REFUSED)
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
            run.steps = [step for step in run.steps if step is not run.current]
        failed += run.failed
        level = level_keys(path, _level(part))
        frames += [step.frame(level | state) for step in run.steps]
    return whole_steps(path, frames, cut_short, failed)


def _level(run: str) -> Level:
    has_u = "Hubbard U values" in run
    return Level(
        last_found(r"^ *using functional +:(.*)", run),
        dispersion=first_shown(run, _DISPERSION),
        # None means that there is a U, whose values are not known.
        hubbard=None if has_u else (),
    )


@dataclass(eq=False)
class _Step:
    """One geometry, with the results that have been found for it so far."""

    atoms: Atoms
    energies: dict[str, float]
    """In eV, under the names of `_ENERGIES`."""
    converged: bool
    results: dict[str, Any] = field(default_factory=dict)
    """The forces and the stress."""

    def frame(self, state: dict[str, Any]) -> Atoms:
        """Return the labelled frame, with ``state`` in its ``info``."""
        return frame_of(self.atoms, self.totals() | self.results, converged=self.converged, **state)

    def totals(self) -> dict[str, float]:
        """Return the energy and the free energy, with the dispersion and basis-set corrections."""
        printed = self.energies
        plain = printed["plain"]
        free = printed.get("free", plain)
        correction = printed.get("dispersion", plain) - plain
        if "basis" in printed:
            # The stress includes this correction. It is printed only as a sum with one of the
            # other energies, which is taken to be the nearest.
            bases = np.array([plain, free, plain + correction, free + correction])
            correction += printed["basis"] - bases[abs(bases - printed["basis"]).argmin()]
        return {"energy": printed.get("cold", plain) + correction, "free_energy": free + correction}

    def has_energy(self, value: float) -> bool:
        """Tell whether any of the step's energies is this one, which a search has reported."""
        energies = (*self.energies.values(), *self.totals().values())
        return any(abs(energy - value) < _SAME_ENERGY for energy in energies)


@dataclass
class _Run:
    """The state of the reader while it goes through the blocks of one run."""

    steps: list[_Step] = field(default_factory=list)
    cell: np.ndarray | None = None
    atoms: Atoms | None = None
    """None while the present geometry is not known."""
    current: _Step | None = None
    """The step that further results belong to."""
    unplaced: list[_Step] = field(default_factory=list)
    """The energies since the last geometry. A transition-state search prints theirs afterwards."""
    reported: float | None = None
    """The energy that such a search reports for the geometry that it prints next."""
    is_search: bool = False
    """Whether the run has turned out to be a transition-state search."""
    failed: int = 0
    """The SCF cycles that have failed since the last energy."""

    def take(self, block: re.Match[str]) -> None:
        """Take the next match of `_BLOCKS`."""
        kind = str(block.lastgroup)
        text = block[kind]
        if kind == "cell":
            self.cell = _numbers(text)[:, :3]
        elif kind in ("moves", "end"):
            self._forget_geometry()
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
        else:
            self._take_derivatives(kind, text)

    def _forget_geometry(self) -> None:
        self.atoms = None
        self.current = None

    def _take_derivatives(self, kind: str, table: str) -> None:
        """Give a stress or forces to the current step, if there is one."""
        step = self.current
        if step is None:
            return
        if kind == "stress":
            step.results["stress"] = full_3x3_to_voigt_6_stress(_numbers(table)) * units.GPa
        elif kind in ("forces", "path_forces"):
            # The raw forces come first, if they are printed.
            step.results.setdefault("forces", _numbers(table))
            step.atoms.constraints = _constraints(table) or step.atoms.constraints

    def _move_to(self, rows: str) -> None:
        """Make this table of fractional coordinates the present geometry."""
        symbols = re.findall(r"(?m)^ *[x+] *([A-Z][a-z]?)", rows)
        self.atoms = Atoms(symbols, cell=self.cell, pbc=True, scaled_positions=_numbers(rows))
        # A relaxation ends by printing one of its steps again, with the forces.
        recent = reversed(self.steps[-_RECENT_STEPS:])
        self.current = next((step for step in recent if step.atoms == self.atoms), None)

    def _place_energy(self) -> None:
        """Give the geometry that a search has just printed the energy that came before it."""
        fitting = [
            step
            for step in self.unplaced
            if self.reported is None or step.has_energy(self.reported)
        ]
        if fitting and self.atoms:
            self.current = fitting[-1]
            self.current.atoms = self.atoms
            self.steps.append(self.current)
        self.unplaced = []
        self.reported = None
        self.is_search = True

    def _take_energy(self, kind: str, value: float) -> None:
        """Take one of the `_ENERGIES`. The plain one begins a step, and the others add to it."""
        if kind != "plain":
            if self.current:
                self.current.energies[kind] = value
            elif self.unplaced:
                self.unplaced[-1].energies[kind] = value
            return
        converged = not self.failed
        self.failed = 0
        if self.is_search or (self.current and self.current.results):
            self._forget_geometry()  # the run has moved on without saying where
        if self.current:  # a higher cutoff, for the finite basis set
            self.current.energies = {kind: value}
            self.current.converged = converged
        elif self.atoms:
            self.steps.append(_Step(self.atoms, {kind: value}, converged))
            self.current = self.steps[-1]
        else:
            self.unplaced.append(_Step(Atoms(), {kind: value}, converged))


def _numbers(rows: str) -> np.ndarray:
    return np.array([re.findall(_NUMBER, row) for row in rows.splitlines()], dtype=float)


def _constraints(rows: str) -> list[Any]:
    """Return ASE's constraints for the components that a table of forces marks as fixed."""
    marks = re.findall(rf"{_NUMBER}( ?\(cons'd\))?", rows)
    fixed = np.reshape([bool(mark) for mark in marks], (-1, 3))
    wholly_fixed = fixed.all(axis=1)
    constraints: list[Any] = []
    if wholly_fixed.any():
        constraints.append(FixAtoms(mask=wholly_fixed))
    for atom in np.flatnonzero(fixed.any(axis=1) & ~wholly_fixed):
        constraints.append(FixCartesian(atom, fixed[atom]))
    return constraints
