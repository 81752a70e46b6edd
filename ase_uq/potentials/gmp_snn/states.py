"""How the built-in potential sees the total charge and the spin, if its data hold several.

A state is three numbers: the positive charge, the negative charge and the unpaired electrons. Each
atom gets an equal share of them, which shifts the first layer of the network and adds to its
energy. A cell that is repeated with its charge thus has exactly the repeated energy.

An equal share is right only for the compositions that it was fitted on: a charge does not thin out
when a distant molecule is added. So each state is known only for the compositions of its data, and
for their linear combinations.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from ase import Atoms

from ase_uq.data.composition import element_counts, unexplained
from ase_uq.potentials.training.batches import STATE_SIZE, TrainingBatch
from ase_uq.storage.arrays import ELEMENTS, NamedArrays, checked
from ase_uq.structures.electronic_state import charge_and_unpaired, state_in_words

ROUNDING = 1e-6
"""A smaller count of atoms or of electrons is zero."""


@dataclass(frozen=True)
class StateInputs(NamedArrays):
    """The weights by which the state acts, and the record of the states that were trained on."""

    usual_size: np.ndarray
    """The mean number of atoms in training. Times this, a share is of the order of 1."""
    weights: np.ndarray
    """(119, 3, first width): by atomic number, the shift of the first layer for each input."""
    energies: np.ndarray
    """(3,) in eV: the part of the energy that is linear in the state."""
    known: np.ndarray
    """(R, 2 + 119): the charge, the unpaired electrons and the element counts of training
    structures. Those whose composition adds nothing to the others of their state are left out."""

    @classmethod
    def without_effect(cls, structures: Sequence[TrainingBatch], width: int) -> StateInputs:
        """Return inputs that change no result yet, for a first layer of this width."""
        return cls(
            usual_size=np.array(np.mean([len(structure.numbers) for structure in structures])),
            weights=np.zeros((ELEMENTS, STATE_SIZE, width)),
            energies=np.zeros(STATE_SIZE),
            known=np.empty((0, 2 + ELEMENTS)),
        )

    def shifts(self, numbers: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """Return what the atoms' shares (N, 3) of the state add to the first layer's sums."""
        return np.einsum("as,asw->aw", self.usual_size * shares, self.weights[numbers])

    def with_fitted_energies(
        self, structures: Sequence[TrainingBatch], missing: np.ndarray
    ) -> StateInputs:
        """Add to the `energies` what the states explain of energies (S,) that are ``missing``.

        What the compositions can explain as well, as in a protonation, is left to them.
        """
        numbers = [structure.numbers for structure in structures]
        states = np.concatenate([structure.states for structure in structures])
        design = np.transpose([unexplained(numbers, column) for column in states.T])
        design[abs(design) < ROUNDING] = 0
        change = np.linalg.lstsq(design, unexplained(numbers, missing), rcond=ROUNDING)[0]
        return replace(self, energies=self.energies + change)

    def knowing(self, structures: Sequence[TrainingBatch]) -> StateInputs:
        """Return a copy whose `known` states include those of these training structures."""
        positive, negative, unpaired = np.concatenate([one.states for one in structures]).T
        counts = element_counts([structure.numbers for structure in structures])
        rows = np.unique(
            np.vstack([self.known, np.c_[positive - negative, unpaired, counts]]), axis=0
        )
        kept = []
        for state in np.unique(rows[:, :2], axis=0):
            of_state = rows[(rows[:, :2] == state).all(axis=1)]
            # Each turn keeps a row that is not yet spanned, and takes its direction from the rest.
            remainders = of_state.copy()
            while abs(remainders).max() > ROUNDING:
                row = np.linalg.norm(remainders, axis=1).argmax()
                kept.append(of_state[row])
                direction = remainders[row] / np.linalg.norm(remainders[row])
                remainders -= np.outer(remainders @ direction, direction)
        return replace(self, known=np.array(kept))

    def described(self) -> list[str]:
        """Return each state that was trained on, in words."""
        return [state_in_words(*state) for state in self._bases]

    def why_foreign(self, atoms: Atoms) -> str | None:
        """Say why the structure's state counts as never trained on, or return None."""
        charge, unpaired = charge_and_unpaired(atoms)
        described = state_in_words(charge, unpaired)
        basis = self._bases.get((charge, unpaired))
        if basis is None:
            return f"the model was never trained on {described}"
        counts = element_counts([atoms.numbers])[0]
        if _spans(basis, np.r_[charge, unpaired, counts]):
            return None
        # A neutral ground state of a new composition is judged as it is by a model of one state.
        if charge == 0 and unpaired <= 1 and not _spans(self._compositions, counts):
            return None
        formula = atoms.get_chemical_formula()
        return f"the model was trained on {described} only for other compositions than {formula}"

    @cached_property
    def _bases(self) -> dict[tuple[float, float], np.ndarray]:
        """An orthonormal basis of each state's rows of `known`."""
        states = self.known[:, :2]
        return {
            (charge, unpaired): _basis(self.known[(states == (charge, unpaired)).all(axis=1)])
            for charge, unpaired in states.tolist()
        }

    @cached_property
    def _compositions(self) -> np.ndarray:
        """An orthonormal basis of the element counts of all states."""
        return _basis(self.known[:, 2:])

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], width: int) -> StateInputs:
        """Rebuild the inputs from a model file, checking the shapes."""
        return cls(
            checked(arrays, "usual_size", ()),
            checked(arrays, "weights", (ELEMENTS, STATE_SIZE, width)),
            checked(arrays, "energies", (STATE_SIZE,)),
            checked(arrays, "known", (None, 2 + ELEMENTS)),
        )


def _basis(rows: np.ndarray) -> np.ndarray:
    """Return orthonormal columns that span these rows."""
    from scipy.linalg import orth

    return orth(rows.T, rcond=1e-9)


def _spans(basis: np.ndarray, row: np.ndarray) -> bool:
    return bool(abs(row - basis @ (row @ basis)).max() < ROUNDING)
