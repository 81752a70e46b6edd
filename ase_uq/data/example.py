"""A labelled structure, and which of its labels count."""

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
WEIGHTS = {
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
    """Return the file that a frame was read from, and its place there.

    That stays with the labels and not in ``info``, so that no path is ever written to a file.
    """
    return getattr(atoms.calc, "origin", None)


def without_fixed_zeros(example: Example) -> Example:
    """Return the example without the forces that a constraint has set to zero."""
    atoms = example.atoms
    forces = example.forces
    if forces is None or not atoms.constraints or len(atoms) == 1:
        return example
    zeroed = fixed_atoms(atoms)
    zeroed &= not forces[zeroed].any()
    for constraint in atoms.constraints:
        if isinstance(constraint, FixCartesian | FixScaled):
            along = forces[:, constraint.mask]
            # In a flat molecule, the forces out of the plane are truly zero.
            zeroed[constraint.index] |= along.any() and not along[constraint.index].any()
    if not zeroed.any():
        return example
    left = None if zeroed.all() else np.where(zeroed[:, None], np.nan, forces)
    return replace(example, forces=left)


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
    own = np.full(3, np.nan)
    for key in (key for key in ("config_weight", *WEIGHTS) if key in atoms.info):
        if not (isinstance(value := atoms.info[key], Real) and 0 <= float(value) < np.inf):
            raise InputError(f"its {key} must be a number from 0 up, not {value!r}")
        if key in WEIGHTS:  # of a stress and a virial, MACE gives the one that is absent no weight
            own[WEIGHTS[key]] = np.fmax(own[WEIGHTS[key]], float(value))
    return atoms.info.get("config_weight", 1.0) * np.nan_to_num(own, nan=1.0)
