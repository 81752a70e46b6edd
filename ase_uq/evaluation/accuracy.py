"""A model's errors on a test set: MAE and RMSE overall and by group, and the worst structures.

This is the part of `evaluate` that does not involve error bars.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from ase import Atoms
from ase.units import GPa

from ase_uq.data.example import origin_of
from ase_uq.errors import InputError
from ase_uq.evaluation.records import Errors, ErrorSize, Outlier
from ase_uq.uncertainty.scoring import Residuals

WORST_COUNT = 5
"""How many structures are listed for their energy error, and as many for their force error."""
DEFAULT_GROUP_KEY = "config_type"
"""The key of ``atoms.info`` by which results are split, unless the user names another."""


@dataclass(frozen=True)
class Accuracy:
    """Summarises the residuals (prediction minus label) of S structures with A atoms in all.

    ``sizes`` (S,) holds the number of atoms in each structure.
    """

    residuals: Residuals
    sizes: np.ndarray

    @cached_property
    def structure_of_atom(self) -> np.ndarray:
        """(A,): the index of the structure that each atom belongs to."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def errors(self, chosen: np.ndarray | None = None) -> Errors:
        """Return the errors of all structures, or of those in a mask (S,)."""
        chosen = np.ones(len(self.sizes), bool) if chosen is None else chosen
        energies, forces, stresses = self.residuals
        return Errors(
            int(chosen.sum()),
            _mae_and_rmse(energies[chosen]),
            _mae_and_rmse((energies / self.sizes)[chosen]),
            _mae_and_rmse(forces[chosen[self.structure_of_atom]]),
            _mae_and_rmse(stresses[chosen] / GPa),
        )

    def worst(self, names: Sequence[str], per_atom: bool) -> list[Outlier]:
        """Return the structures with the largest errors of energy, and then of force.

        With ``per_atom``, energy errors are ranked per atom. No structure is listed twice.
        """
        energy_errors, atom_force_errors = self.residuals.sizes()
        first_atoms = np.cumsum(self.sizes) - self.sizes
        largest_force_errors = np.fmax.reduceat(atom_force_errors, first_atoms)
        divisors = self.sizes if per_atom else 1
        by_energy = np.argsort(-energy_errors / divisors, kind="stable")
        # Structures without force labels have NaN, which sorts last.
        with_forces = np.isfinite(largest_force_errors).sum()
        by_force = np.argsort(-largest_force_errors, kind="stable")[:with_forces]
        outliers = []
        for row in dict.fromkeys([*by_energy[:WORST_COUNT], *by_force[:WORST_COUNT]]):
            force_error = largest_force_errors[row]
            outliers.append(
                Outlier(
                    name=names[row],
                    atoms=int(self.sizes[row]),
                    energy_error=float(self.residuals.energies[row]),
                    force_error=None if np.isnan(force_error) else float(force_error),
                )
            )
        return outliers


def names_of(frames: Sequence[Atoms]) -> list[str]:
    """Name each frame by its file and its place there, or else by its place in the list."""
    names = []
    for index, atoms in enumerate(frames):
        origin = origin_of(atoms)
        if origin:
            file, index_in_file = origin
            names.append(f"{file}, frame {index_in_file}")
        else:
            names.append(f"frame {index}")
    return names


def grouped(frames: Sequence[Atoms], key: str | None) -> tuple[str, np.ndarray]:
    """Return what the frames are split by, and each frame's group (S,).

    Without a key, that is ``config_type`` if it tells frames apart, and otherwise their file.
    """
    if key is not None and key != "file" and not any(key in atoms.info for atoms in frames):
        keys = ", ".join(sorted({"file", *(name for atoms in frames for name in atoms.info)}))
        raise InputError(f"no test structure has the key {key!r}; they can be split by {keys}")
    info_key = key or DEFAULT_GROUP_KEY
    values = np.array([str(atoms.info.get(info_key, "(none)")) for atoms in frames])
    if len(set(values)) > 1 or key not in (None, "file"):
        return info_key, values
    files = np.array([_file_of(atoms) for atoms in frames])
    if key is None and len(set(files)) > len(files) / 2:
        # Nearly every frame has a separate file, as in a folder of single points. Keep one group.
        return "file", values
    return "file", files


def _file_of(atoms: Atoms) -> str:
    origin = origin_of(atoms)
    return origin[0] if origin else "(none)"


def _mae_and_rmse(errors: np.ndarray) -> ErrorSize | None:
    """Summarise the errors that are not NaN, or return None if there are none."""
    known = errors[~np.isnan(errors)]
    if len(known) == 0:
        return None
    return ErrorSize(mae=float(abs(known).mean()), rmse=float(np.sqrt(np.mean(known**2))))
