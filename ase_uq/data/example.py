"""`Example`, a structure with its reference labels, and the rules for which labels count.

A label does not count if its calculation did not converge, if the frame gives it a weight of zero,
or if it is a force that a constraint has set to zero. Training and calibration share these rules.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
from ase import Atoms
from ase.constraints import FixCartesian, FixScaled

from ase_uq.errors import InputError
from ase_uq.structures.geometry import fixed_atoms

ACCEPTED = "labels_accepted"
"""The key of ``info`` by which a frame remembers that its labels are to be taken as they are."""
WEIGHT_KEYS = {
    "config_energy_weight": 0,
    "config_forces_weight": 1,
    "config_stress_weight": 2,
    "config_virials_weight": 2,
}
"""MACE's keys for the weights of a structure's labels, each with its place in `loss_weights`."""


@dataclass(frozen=True)
class Example:
    """A structure with checked labels: eV, (N, 3) in eV/Å, and Voigt (6,) in eV/Å³.

    ``energy`` is the free energy where there is one, because the forces are its gradient.
    After `without_fixed_zeros`, an atom whose force is unknown has a row of NaN.
    """

    atoms: Atoms
    energy: float
    forces: np.ndarray | None
    stress: np.ndarray | None


def origin_of(atoms: Atoms) -> tuple[str, int] | None:
    """Return the file that a frame was read from and its index there, or None if it had no file.

    The origin is kept on the calculator and not in ``info``, so that no path is written to a file.
    """
    return getattr(atoms.calc, "origin", None)


def without_fixed_zeros(example: Example) -> Example:
    """Return the example with NaN for the forces that a constraint has set to zero.

    If there are no such forces, the result is the very same object.
    """
    atoms = example.atoms
    forces = example.forces
    if forces is None or not atoms.constraints or len(atoms) == 1:
        return example
    zeroed = fixed_atoms(atoms)
    # If any fixed atom has a force, the file holds the raw forces.
    zeroed &= not forces[zeroed].any()
    for constraint in atoms.constraints:
        if isinstance(constraint, FixCartesian | FixScaled):
            components = forces[:, constraint.mask]
            # In a flat molecule, the forces out of the plane are truly zero.
            zeroed[constraint.index] |= components.any() and not components[constraint.index].any()
    if not zeroed.any():
        return example
    if zeroed.all():
        return replace(example, forces=None)
    return replace(example, forces=np.where(zeroed[:, None], np.nan, forces))


def has_converged(atoms: Atoms) -> bool:
    """Tell whether the frame's calculation converged, as far as its keys say."""
    return str(atoms.info.get("converged")).lower() not in ("false", "f", "0", "0.0", "no")


def is_accepted(atoms: Atoms) -> bool:
    """Tell whether the frame's labels are to be taken as they are."""
    return bool(atoms.info.get(ACCEPTED))


def is_left_out(atoms: Atoms) -> bool:
    """Tell whether the frame did not converge, and the user has not accepted it all the same."""
    return not has_converged(atoms) and not is_accepted(atoms)


def loss_weights(atoms: Atoms) -> np.ndarray:
    """Return the weights (3,) of a structure's energy, forces and stress. Zero means unused."""
    if is_left_out(atoms):
        return np.zeros(3)
    weights = np.full(3, np.nan)
    for key in ("config_weight", *WEIGHT_KEYS):
        if key not in atoms.info:
            continue
        value = atoms.info[key]
        if not (isinstance(value, Real) and 0 <= float(value) < np.inf):
            raise InputError(f"its {key} must be a number from 0 up, not {value!r}")
        if key in WEIGHT_KEYS:
            # Of a stress and a virial, MACE gives the absent one no weight, so the larger counts.
            index = WEIGHT_KEYS[key]
            weights[index] = np.fmax(weights[index], float(value))
    return atoms.info.get("config_weight", 1.0) * np.nan_to_num(weights, nan=1.0)
