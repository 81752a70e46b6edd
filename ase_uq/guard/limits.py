"""Holding one structure's bars against limits, and how a guarded run ends."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import AseUqError, InputError
from ase_uq.guard.causes import (
    BETTER_MODEL,
    FIXED_CELL,
    NEXT_STEPS,
    has_loose_ions,
    named,
    unfamiliar,
    unfamiliar_cell,
)
from ase_uq.guard.stiffness import stiffness_of, strain_error
from ase_uq.guard.tolerance import FORCE_TOLERANCE, TAIL, force_errors, pressure_error
from ase_uq.potentials.pretrained.hooks import parts
from ase_uq.uncertainty.bars import Bars
from ase_uq.uncertainty.model import CalibratedModel

Limits = Mapping[str, float]
"""The highest trusted value of some bars or `ERRORS`, by name."""
WORDS = {
    "uncertainty": ("the energy uncertainty (most novel: {atom})", " eV"),
    "force_uncertainty": ("the force uncertainty of {atom}", " eV/Å"),
    "novelty": ("the novelty of {atom}", ""),
}
ERRORS = {"force_error": force_errors, "strain_error": strain_error}
_ERROR_WORDS = {"force_error": ("the force error of {atom}", " eV/Å")}
_BLAMED_BY = {"uncertainty": "novelty"}
"""What names the worst atom, for a limit on the whole structure."""
UNKNOWN = "unknown"
"""Stands for the limit that always holds: nothing may be new to the model that it cannot bound."""


class Objection(NamedTuple):
    """Why a structure is not trusted, its worst atom if one is to blame, and what to do."""

    cause: str
    atom: int | None = None
    advice: str = ""


@dataclass(frozen=True)
class Outcome:
    """How a guarded run ended. Structures are copies, with momenta, results and bars."""

    stopped: bool
    step: int
    """The dynamics' own step count."""
    cause: str
    atoms: Atoms
    """The offending structure, or the final one if the run was not stopped."""
    last_trusted: Atoms | None
    """The last structure that passed; None if the first one did not."""
    worst_atom: int | None = None
    converged: bool = False
    """Whether an optimiser reached its ``fmax``."""
    advice: str = ""

    @property
    def reason(self) -> str:
        """The cause, and then what to do about it."""
        return f"{self.cause}. {self.advice}" if self.advice else self.cause

    def __str__(self) -> str:
        return f"stopped at step {self.step}: {self.reason}" if self.stopped else self.reason


class UncertaintyExceeded(AseUqError, RuntimeError):
    """Raised between two steps by an attached guard; ``outcome`` has the details."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome


def model_of(atoms: Atoms) -> UncertainCalculator:
    """Return the atoms' calculator, or the one with bars under a bias or a restraint."""

    def inside(calculator: Any) -> list[UncertainCalculator]:
        if isinstance(calculator, UncertainCalculator):
            return [calculator]
        wrapped = [getattr(calculator, "calc", None), *parts(calculator)]  # as in ASE's Plumed
        return [own for part in wrapped if part is not None for own in inside(part)]

    if len(found := inside(atoms.calc)) != 1:
        has = f", which holds {len(found)}" * bool(found)
        raise InputError(
            f"a guard needs an UncertainCalculator, not {type(atoms.calc).__name__}{has}"
        )
    return found[0]


def objection(atoms: Atoms, limits: Limits) -> Objection | None:
    """Return what its calculator has against a structure, or None if it is trusted."""
    results = model_of(atoms).results_of(atoms)
    momenta = atoms.arrays.get("momenta")
    known = results.values[0]
    bars = results.bars
    for name, values in (("forces", known.get("forces")), ("momenta", momenta)):
        if values is not None and not math.isfinite(np.vdot(values, values)):
            atom = int(np.nan_to_num(abs(values), nan=np.inf).max(axis=1).argmax())
            return Objection(f"the {name} are not finite, first on {named(atoms, atom)}", atom)
    for name in ("energy", "stress"):
        if name in known and not np.isfinite(known[name]).all():
            return Objection(f"the {name} is not finite")
    passed = exceeded(bars, limits)
    if passed == UNKNOWN:
        return _unknown(bars)
    if passed == "strain_error":
        return _over_in_strain(bars, limits[passed])
    return _over(bars, passed, limits[passed]) if passed else None


def too_rough(
    model: CalibratedModel, limits: Limits, start: Bars | None = None
) -> Objection | None:
    """Return why a model is too poor for these tolerances, whatever a structure's bars are.

    A symmetric start has small errors under any model. A tolerance tighter than the default is
    left to the bars, since a calm run may meet what the whole calibration set does not. So is a
    shipped calibration, whose set goes far beyond any one run. A limit on the strain needs the
    ``start``, for its stiffness.
    """
    if model.calibration.shipped_for:
        return None
    quantiles = model.quantiles()
    force = quantiles.usual_force_error if quantiles.has_forces else 0.0
    stress = quantiles.usual_stress_error / units.GPa
    if TAIL * force > max(limits.get("force_error", math.inf), FORCE_TOLERANCE):
        tolerance = f"{limits['force_error']:.3g} eV/Å"
        usual = f"force errors over {force:.3g} eV/Å"
        otherwise = "or accept such errors with a larger tolerance (--tolerance)"
    elif (
        start is not None
        and "strain_error" in limits
        and TAIL * stress > limits["strain_error"] * stiffness_of(start)
    ):
        tolerance = f"{_percent(limits['strain_error'])} on the strain"
        strain = _percent(stress / stiffness_of(start))
        usual = f"stress errors over {stress:.3g} GPa, which would strain this cell by {strain}"
        otherwise = FIXED_CELL
    else:
        return None
    return Objection(
        f"this model cannot meet the tolerance of {tolerance}: a tenth of its calibration data "
        f"have {usual}",
        advice=f"{BETTER_MODEL}, {otherwise}",
    )


def exceeded(bars: Bars, limits: Limits) -> str | None:
    """Return the name of the first limit that one structure passes, or `UNKNOWN`, or None.

    This is the one check of limits, in ASE and in LAMMPS.
    """
    if bars.unknown[0] or has_loose_ions(bars):
        return UNKNOWN
    for name, limit in limits.items():
        if not bars.signals.largest(measured(bars, name)) <= limit:
            return name
    return None


def measured(bars: Bars, name: str) -> np.ndarray:
    """Return the values that the limit of this name is on."""
    return ERRORS[name](bars) if name in ERRORS else bars.of_judged(name)


def _unknown(bars: Bars) -> Objection:
    if bars.foreign:
        return Objection(bars.foreign[0])
    if bars.unknown[0]:
        return Objection(bars.cause(0), int(bars.unseen.argmax()))
    structure = bars.signals.apart[0]
    return Objection(bars.undetermined.of_fragments(structure).cause, structure.loose_atom)


def _over(bars: Bars, name: str, limit: float) -> Objection:
    atoms = bars.signals.frames[0]
    value = measured(bars, name).max()
    atom = int(measured(bars, _BLAMED_BY.get(name, name)).argmax())
    what, unit = (WORDS | _ERROR_WORDS)[name]
    what = what.format(atom=named(atoms, atom))
    if name == "uncertainty" and bars.cause(0):
        return Objection(f"the energy uncertainty is infinite: {bars.cause(0)}")
    if not np.isfinite(value):
        return Objection(f"{what} is not finite", atom)
    if name not in ERRORS:
        return Objection(f"{what} is {value:.3g}{unit}, over the limit of {limit:.3g}{unit}", atom)
    size = f"may be {value:.3g}{unit}, over the tolerance of {limit:.3g}{unit}"
    return Objection(f"{what} {size}. {unfamiliar(bars, atom)}", atom, NEXT_STEPS)


def _over_in_strain(bars: Bars, limit: float) -> Objection:
    pressure = pressure_error(bars)[0]
    atom = int(force_errors(bars).argmax())
    if np.isinf(pressure):
        cause = "its data have one volume and no stress. Add stress labels, or keep the cell fixed"
        return Objection(f"the model cannot know the pressure: {cause}")
    if np.isnan(pressure):
        return Objection("the pressure error is not finite", atom)
    sentences = [
        f"the pressure error may be {pressure:.3g} GPa, which would strain the cell by "
        f"{_percent(strain_error(bars)[0])}, over the tolerance of {_percent(limit)}",
        unfamiliar_cell(bars)
        or f"Look at {named(bars.signals.frames[0], atom)}. {unfamiliar(bars, atom)}",
    ]
    if not bars.pooled.has_stress:
        sentences.append("The model was calibrated without stress")
    return Objection(". ".join(sentences), atom, f"{NEXT_STEPS}. Or {FIXED_CELL}")


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
