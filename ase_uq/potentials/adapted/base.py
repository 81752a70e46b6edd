"""`AdaptedPotential`: the common base class of `TunedPotential` and `CorrectedPotential`.

Both adapt another potential, their "base", to a few labels (reference energies and forces). The
functions here help them to save and load that base and their cross-validation residuals.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from ase import Atoms

from ase_uq.errors import InputError, NotFittedError
from ase_uq.potentials.base import CrossValidationResiduals, Potential, State, Supplied
from ase_uq.potentials.registry import packed, unpacked
from ase_uq.storage.arrays import prefixed, under

Part = TypeVar("Part")


class AdaptedPotential(Potential):
    """A potential that is fitted to a few labels on top of a ``base``, which is never changed."""

    def __init__(self, base: Potential, *, seed: int = 0) -> None:
        if not isinstance(base, Potential) or "forces" not in base.properties:
            raise InputError(
                f"the base must be a Potential with forces, not {type(base).__name__}; an ASE "
                "calculator, or a name such as 'chgnet', goes in CalculatorPotential"
            )
        self.base = base
        self.seed = int(seed)
        self.properties = tuple(
            name for name in ("energy", "forces", "stress") if name in base.properties
        )
        # These three flags say whether the base ignores charge and spin, whether it was trained on
        # free atoms only, and whether its saved state determines all its results.
        self.geometry_only = base.geometry_only
        self.free_atoms_only = base.free_atoms_only
        self.stored_whole = base.stored_whole

    @property
    @abstractmethod
    def error_ratio(self) -> float:
        """The force error in cross-validation, divided by that of the base."""

    @property
    def revision(self) -> object:  # type: ignore[override]
        """The base's revision, which changes when its results may have."""
        return self.base.revision

    @property
    def conservative(self) -> bool:  # type: ignore[override]
        """Whether the forces are the gradient of the energy, which depends on the base."""
        return self.base.conservative

    @abstractmethod
    def all_latents(self, frames: Sequence[Atoms]) -> list[np.ndarray]:
        """Return each structure's latents (N, D): the fitted network's hidden values by atom."""

    def latents(self, atoms: Atoms) -> np.ndarray:
        """Return the latents (atoms, components) of one structure."""
        return self.all_latents([atoms])[0]

    def supplied(self) -> Supplied:
        """Return what loading the base needs besides the model file."""
        return self.base.supplied()

    def _base_state(self) -> State:
        """Return the part of `state` that does not depend on the fit."""
        header, arrays = packed(self.base)
        return {"base": header, "seed": self.seed}, prefixed("base", arrays)

    def _held_out_arrays(self) -> dict[str, np.ndarray]:
        """Return the cross-validation residuals for a model file, if there are any."""
        return prefixed("held_out", self.held_out.arrays()) if self.held_out else {}


def stored_base(
    settings: dict[str, Any], arrays: dict[str, np.ndarray], supplied: Supplied
) -> Potential:
    """Rebuild the base from the state of an adapted potential."""
    return unpacked(settings["base"], under("base", arrays), supplied)


def stored_held_out(arrays: dict[str, np.ndarray]) -> CrossValidationResiduals | None:
    """Return the cross-validation residuals in the state of an adapted potential, if it has any."""
    stored = under("held_out", arrays)
    return CrossValidationResiduals.from_arrays(stored) if stored else None


def require_fitted(part: Part | None) -> Part:
    """Return a part that only a fit makes, or raise `NotFittedError`."""
    if part is None:
        raise NotFittedError("this CorrectedPotential is not trained yet; call fit first")
    return part
