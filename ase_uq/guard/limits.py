"""Holding one structure's bars against limits, and how a guarded run ends."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from ase import Atoms

from ase_uq.errors import AseUqError
from ase_uq.model.results import Results

Limits = Mapping[str, float]
"""The highest trusted value of some bars, by name."""
Objection = tuple[str, int | None]
"""Why a structure is not trusted, and its worst atom if one is to blame."""
WORDS = {
    "uncertainty": ("the energy uncertainty (most novel: {atom})", " eV"),
    "force_uncertainty": ("the force uncertainty of {atom}", " eV/Å"),
    "novelty": ("the novelty of {atom}", ""),
}


@dataclass(frozen=True)
class Outcome:
    """How a guarded run ended. Structures are copies, with momenta, results and bars."""

    stopped: bool
    step: int
    """The dynamics' own step count."""
    reason: str
    atoms: Atoms
    """The offending structure, or the final one if the run was not stopped."""
    last_trusted: Atoms | None
    """The last structure that passed; None if the first one did not."""
    worst_atom: int | None = None
    converged: bool = False
    """Whether an optimiser reached its ``fmax``."""

    def __str__(self) -> str:
        return f"stopped at step {self.step}: {self.reason}" if self.stopped else self.reason


class UncertaintyExceeded(AseUqError, RuntimeError):
    """Raised between two steps by an attached guard; ``outcome`` has the details."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome


def objection(results: Results, limits: Limits, momenta: np.ndarray | None) -> Objection | None:
    """Return what speaks against the one structure of ``results``, or None if it is trusted."""
    atoms, known, bars = results.frames[0], results.values[0], results.bars
    for name, values in (("forces", known.get("forces")), ("momenta", momenta)):
        if values is not None and not math.isfinite(np.vdot(values, values)):
            atom = int(np.nan_to_num(abs(values), nan=np.inf).max(axis=1).argmax())
            return f"the {name} are not finite, first on {_named(atoms, atom)}", atom
    for name in ("energy", "stress"):
        if name in known and not np.isfinite(known[name]).all():
            return f"the {name} is not finite", None
    if bars.foreign:
        return bars.foreign[0], None
    if bars.unknown[0]:
        atom = int(bars.unseen.argmax())
        cause = "is of an element that was never trained on, or not yet calibrated"
        return f"{_named(atoms, atom)} {cause}", atom
    for name, limit in limits.items():
        value = bars.of_judged(name).max()
        if not value <= limit:
            atom = int(bars.of_judged("novelty" if name == "uncertainty" else name).argmax())
            what, unit = WORDS[name]
            size = f"{value:.3g}{unit}, over the limit of {limit:.3g}{unit}"
            size = size if np.isfinite(value) else "not finite"
            return f"{what.format(atom=_named(atoms, atom))} is {size}", atom
    return None


def remedy(results: Results) -> str:
    """Return what to do about a starting structure that is not trusted."""
    if results.bars.foreign:
        return "use a model that was trained and calibrated on this charge and spin"
    if results.bars.unknown[0]:
        return "add structures with that element to the training and calibration data"
    return (
        "either it is unlike the training data (relax it, or add such structures), or the limit "
        "is too tight for this model"
    )


def _named(atoms: Atoms, atom: int) -> str:
    return f"atom {atom} ({atoms.symbols[atom]})"
