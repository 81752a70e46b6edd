"""The check of one structure's error bars against the guard's limits, and the result of a run.

`exceeded` makes the decision, and `objection` adds the explanation for the user. A limit is either
on an error bar, by the names in `BAR_WORDING`, or on the largest error to expect, by the names in
`ERROR_ESTIMATES`.

`Bars` holds the error bars of that one structure, so index 0 selects it. "Novelty" is an atom's
distance from the training data, scaled so that nine in ten calibration atoms are under 1. A "usual"
error is one that nine in ten calibration errors stay under, and `TAIL` times it is the largest
error to expect.
"""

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
    BETTER_MODEL_ADVICE,
    FIXED_CELL_ADVICE,
    LEARN_OR_AUDIT_ADVICE,
    atom_name,
    describe_unfamiliar_atom,
    describe_unfamiliar_cell,
    has_ions_out_of_range,
)
from ase_uq.guard.stiffness import stiffness_of, strain_error
from ase_uq.guard.tolerance import FORCE_TOLERANCE, TAIL, force_errors, pressure_error
from ase_uq.potentials.pretrained.hooks import parts
from ase_uq.uncertainty.bars import Bars
from ase_uq.uncertainty.model import CalibratedModel

Limits = Mapping[str, float]
"""The highest trusted value of each checked quantity, by the quantity's name."""
BAR_WORDING = {
    "uncertainty": ("the energy uncertainty (most novel: {atom})", " eV"),
    "force_uncertainty": ("the force uncertainty of {atom}", " eV/Å"),
    "novelty": ("the novelty of {atom}", ""),
}
"""The error bars that may have a limit, each with its description and unit for messages."""
ERROR_ESTIMATES = {"force_error": force_errors, "strain_error": strain_error}
"""The expected errors that may have a tolerance, each with the function that computes it."""
_ERROR_WORDING = {"force_error": ("the force error of {atom}", " eV/Å")}
_BLAMED_BY = {"uncertainty": "novelty"}
"""For a limit on the whole structure, the per-atom quantity that picks the worst atom."""
UNKNOWN = "unknown"
"""What `exceeded` returns for a structure whose error cannot be bounded, as with a new element."""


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
    """The step at which it ended, as the dynamics count."""
    cause: str
    atoms: Atoms
    """The offending structure, or the final one if the run was not stopped."""
    last_trusted: Atoms | None
    """The last structure that was within the limits; None if the first one was not."""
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
    """Return the atoms' `UncertainCalculator`, which a bias or a restraint may have wrapped."""
    found = _uncertain_calculators_in(atoms.calc)
    if len(found) != 1:
        message = f"a guard needs an UncertainCalculator, not {type(atoms.calc).__name__}"
        if found:
            message += f", which holds {len(found)}"
        raise InputError(message)
    return found[0]


def _uncertain_calculators_in(calculator: Any) -> list[UncertainCalculator]:
    if isinstance(calculator, UncertainCalculator):
        return [calculator]
    wrapped = [getattr(calculator, "calc", None), *parts(calculator)]  # as in ASE's Plumed
    found = []
    for part in wrapped:
        if part is not None:
            found += _uncertain_calculators_in(part)
    return found


def objection(atoms: Atoms, limits: Limits) -> Objection | None:
    """Return why a structure is not trusted under these limits, or None if it is trusted."""
    results = model_of(atoms).results_of(atoms)
    momenta = atoms.arrays.get("momenta")
    computed = results.values[0]
    bars = results.bars
    for name, values in (("forces", computed.get("forces")), ("momenta", momenta)):
        if values is not None and not math.isfinite(np.vdot(values, values)):
            atom = int(np.nan_to_num(abs(values), nan=np.inf).max(axis=1).argmax())
            return Objection(f"the {name} are not finite, first on {atom_name(atoms, atom)}", atom)
    for name in ("energy", "stress"):
        if name in computed and not np.isfinite(computed[name]).all():
            return Objection(f"the {name} is not finite")
    exceeded_name = exceeded(bars, limits)
    if exceeded_name == UNKNOWN:
        return _objection_to_unknown(bars)
    if exceeded_name == "strain_error":
        return _objection_to_strain(bars, limits[exceeded_name])
    return (
        _objection_to_value(bars, exceeded_name, limits[exceeded_name]) if exceeded_name else None
    )


def objection_to_model(
    model: CalibratedModel, limits: Limits, start: Bars | None = None
) -> Objection | None:
    """Return why a model is too inaccurate for these tolerances on any structure, or None.

    This looks at the calibration errors, because a symmetric start has small errors under any
    model. A tolerance tighter than the default is left to the check of each step, since a calm run
    may meet what the whole calibration set does not. The same goes for a calibration that came with
    the package (``shipped_for``), whose set goes far beyond any one run. A limit on the strain
    needs the bars of the ``start``, for its stiffness.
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
        otherwise = FIXED_CELL_ADVICE
    else:
        return None
    return Objection(
        f"this model cannot meet the tolerance of {tolerance}: a tenth of its calibration data "
        f"have {usual}",
        advice=f"{BETTER_MODEL_ADVICE}, {otherwise}",
    )


def exceeded(bars: Bars, limits: Limits) -> str | None:
    """Return the name of the first limit that one structure exceeds, or `UNKNOWN`, or None.

    This is the only check of limits, in ASE and in LAMMPS. A value of NaN exceeds every limit.
    """
    if bars.unknown[0] or has_ions_out_of_range(bars):
        return UNKNOWN
    for name, limit in limits.items():
        if not bars.signals.largest(limited_values(bars, name)) <= limit:
            return name
    return None


def limited_values(bars: Bars, name: str) -> np.ndarray:
    """Return the per-atom or per-structure values that the limit of this name applies to.

    An error bar is zero on fixed atoms if the model ignores those.
    """
    return ERROR_ESTIMATES[name](bars) if name in ERROR_ESTIMATES else bars.on_judged_atoms(name)


def _objection_to_unknown(bars: Bars) -> Objection:
    """Explain a stop for a new charge, spin or element, or for ions out of each other's range."""
    # ``foreign`` explains a new charge or spin, and ``unseen`` marks the atoms of a new element.
    if bars.foreign:
        return Objection(bars.foreign[0])
    if bars.unknown[0]:
        return Objection(bars.cause(0), int(bars.unseen.argmax()))
    # The fragments lie beyond the model's cutoff, and the loose atom is in the smallest of them.
    structure = bars.signals.apart[0]
    return Objection(bars.undetermined.of_fragments(structure).cause, structure.loose_atom)


def _objection_to_value(bars: Bars, name: str, limit: float) -> Objection:
    """Explain a stop for an error bar or an expected force error that is over its limit."""
    atoms = bars.signals.frames[0]
    value = limited_values(bars, name).max()
    atom = int(limited_values(bars, _BLAMED_BY.get(name, name)).argmax())
    what, unit = (BAR_WORDING | _ERROR_WORDING)[name]
    what = what.format(atom=atom_name(atoms, atom))
    if name == "uncertainty" and bars.cause(0):
        return Objection(f"the energy uncertainty is infinite: {bars.cause(0)}")
    if not np.isfinite(value):
        return Objection(f"{what} is not finite", atom)
    if name not in ERROR_ESTIMATES:
        return Objection(f"{what} is {value:.3g}{unit}, over the limit of {limit:.3g}{unit}", atom)
    size = f"may be {value:.3g}{unit}, over the tolerance of {limit:.3g}{unit}"
    return Objection(
        f"{what} {size}. {describe_unfamiliar_atom(bars, atom)}", atom, LEARN_OR_AUDIT_ADVICE
    )


def _objection_to_strain(bars: Bars, limit: float) -> Objection:
    """Explain a stop for a pressure error that would strain the cell by more than the limit."""
    pressure = pressure_error(bars)[0]
    atom = int(force_errors(bars).argmax())
    if np.isinf(pressure):
        cause = "its data have one volume and no stress. Add stress labels, or keep the cell fixed"
        return Objection(f"the model cannot know the pressure: {cause}")
    if np.isnan(pressure):
        return Objection("the pressure error is not finite", atom)
    size = (
        f"the pressure error may be {pressure:.3g} GPa, which would strain the cell by "
        f"{_percent(strain_error(bars)[0])}, over the tolerance of {_percent(limit)}"
    )
    explanation = describe_unfamiliar_cell(bars)
    if not explanation:
        worst_atom = atom_name(bars.signals.frames[0], atom)
        explanation = f"Look at {worst_atom}. {describe_unfamiliar_atom(bars, atom)}"
    sentences = [size, explanation]
    if not bars.pooled.has_stress:
        sentences.append("The model was calibrated without stress")
    return Objection(". ".join(sentences), atom, f"{LEARN_OR_AUDIT_ADVICE}. Or {FIXED_CELL_ADVICE}")


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
