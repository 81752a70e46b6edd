"""Errors in the units that people compare: overall, by group, and for the worst structures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from ase import Atoms
from ase.units import GPa

from ase_uq.data.example import origin_of
from ase_uq.errors import InputError
from ase_uq.evaluation.records import Errors, Outlier, Size
from ase_uq.uncertainty.scoring import Residuals

WORST = 5
"""How many structures are named for their energy, and as many for their forces."""
USUAL_KEY = "config_type"


@dataclass(frozen=True)
class Accuracy:
    """The residuals of S structures, which have these ``sizes`` (S,)."""

    residuals: Residuals
    sizes: np.ndarray

    @cached_property
    def owners(self) -> np.ndarray:
        """The structure (A,) of each atom."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def errors(self, chosen: np.ndarray | None = None) -> Errors:
        """Return the errors of all structures, or of those in a mask (S,)."""
        chosen = np.ones(len(self.sizes), bool) if chosen is None else chosen
        energies, forces, stresses = self.residuals
        return Errors(
            int(chosen.sum()),
            _size(energies[chosen]),
            _size((energies / self.sizes)[chosen]),
            _size(forces[chosen[self.owners]]),
            _size(stresses[chosen] / GPa),
        )

    def worst(self, names: Sequence[str], per_atom: bool) -> list[Outlier]:
        """Return the structures with the largest errors of energy, and then of force."""
        energies, lengths = self.residuals.sizes()
        forces = np.fmax.reduceat(lengths, np.cumsum(self.sizes) - self.sizes)
        by_energy = np.argsort(-energies / (self.sizes if per_atom else 1), kind="stable")
        by_force = np.argsort(-forces, kind="stable")[: np.isfinite(forces).sum()]
        return [
            Outlier(
                names[row],
                int(self.sizes[row]),
                float(self.residuals.energies[row]),
                None if np.isnan(forces[row]) else float(forces[row]),
            )
            for row in dict.fromkeys([*by_energy[:WORST], *by_force[:WORST]])
        ]


def names_of(frames: Sequence[Atoms]) -> list[str]:
    """Name each frame by its file and its place there, or else by its place in the list."""
    origins = map(origin_of, frames)
    return [f"{own[0]}, frame {own[1]}" if own else f"frame {i}" for i, own in enumerate(origins)]


def grouped(frames: Sequence[Atoms], key: str | None) -> tuple[str, np.ndarray]:
    """Return what the frames are split by, and each frame's group (S,).

    Without a key, that is ``config_type`` if it tells frames apart, and otherwise their file.
    """
    if key is not None and key != "file" and not any(key in atoms.info for atoms in frames):
        keys = ", ".join(sorted({"file", *(name for atoms in frames for name in atoms.info)}))
        raise InputError(f"no test structure has the key {key!r}; they can be split by {keys}")
    values = np.array([str(atoms.info.get(key or USUAL_KEY, "(none)")) for atoms in frames])
    if len(set(values)) > 1 or key not in (None, "file"):
        return key or USUAL_KEY, values
    files = np.array([(origin_of(atoms) or ["(none)"])[0] for atoms in frames])
    one_each = key is None and len(set(files)) > len(files) / 2  # as in a folder of single points
    return "file", values if one_each else files


def _size(errors: np.ndarray) -> Size | None:
    known = errors[~np.isnan(errors)]
    return Size(float(abs(known).mean()), float(np.sqrt(np.mean(known**2)))) if len(known) else None
