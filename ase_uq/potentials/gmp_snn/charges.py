"""The two kinds of charges that give the built-in potential a long range.

`FixedCharges` depend only on the element, and serve any structure. `LearnedCharges` follow each
atom's surroundings, and serve only structures that are not periodic. Both are shifted evenly, so
that they add up to the structure's total charge. Neither is a result: many sets of charges give the
same energies. Charges are in e, N counts atoms and S structures.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from ase_uq.errors import InputError
from ase_uq.potentials.coulomb import Coulomb, coulomb_of, direct_sum, potential_changes
from ase_uq.potentials.training.batches import TrainingBatch
from ase_uq.storage.arrays import ELEMENTS, NamedArrays, checked
from ase_uq.structures.electronic_state import charge_and_unpaired

LARGEST_CHARGE = 4.0
"""A learned charge levels off smoothly at this. It is part of the meaning of a saved model."""
FIRST_WEIGHT_GAIN = 0.3
"""The size of the first learned charges, over that of the latents. It was set by hand."""
LARGEST_SHIFT = 0.05
"""e per atom. The user's charges may miss a structure's total by this much, as if by rounding."""


def shifted(charges: np.ndarray, sizes: np.ndarray, totals: np.ndarray | float) -> np.ndarray:
    """Add a constant to the values (N,) of each structure, so that they have these totals (S,)."""
    sums = np.add.reduceat(charges, np.cumsum(sizes) - sizes)
    return charges + np.repeat((totals - sums) / sizes, sizes)


@dataclass(frozen=True)
class FixedCharges(NamedArrays):
    """One charge for each element."""

    table: np.ndarray
    """(119,) by atomic number."""
    screening: np.ndarray
    """The factor on the Coulomb energy. It is 1 for the user's charges. For formal charges it is
    fitted, and stands for the inverse of the electrons' dielectric constant."""
    is_formal: np.ndarray
    """Whether the charges are formal oxidation states."""

    @classmethod
    def of(cls, charges: Mapping[int, float], is_formal: bool) -> FixedCharges:
        """Take charges by atomic number, with no screening."""
        table = np.zeros(ELEMENTS)
        table[list(charges)] = list(charges.values())
        return cls(table, np.array(1.0), np.array(is_formal))

    def coulomb(self, frames: Sequence[Atoms], width: float) -> Coulomb:
        """Return the electrostatic part of the results of these structures."""
        results = []
        for atoms in frames:
            total, _ = charge_and_unpaired(atoms)
            charges = shifted(self.table[atoms.numbers], np.array([len(atoms)]), total)
            results.append(coulomb_of(atoms, charges, width))
        parts = zip(*results, strict=True)
        return Coulomb(*(self.screening * np.concatenate(part) for part in parts))

    def check_balance(self, frames: Sequence[Atoms]) -> None:
        """Refuse charges that add up to the total charge of none of these structures."""
        sums = [self.table[atoms.numbers].sum() for atoms in frames]
        totals = [charge_and_unpaired(atoms)[0] for atoms in frames]
        shifts = (np.array(totals) - sums) / [len(atoms) for atoms in frames]
        if abs(shifts).min() > LARGEST_SHIFT:
            raise InputError(
                "the given charges add up to the total charge of no training structure: in "
                f"{frames[0].get_chemical_formula()} they make {sums[0]:+g}, and not {totals[0]:g}"
            )

    def taken_from(self, structure: TrainingBatch) -> TrainingBatch:
        """Return the structure with the energy that is left for the network to learn."""
        assert structure.coulomb is not None
        energy = structure.totals(structure.coulomb.energies)
        return replace(structure, energies=structure.energies - energy)

    def __str__(self) -> str:
        numbers = np.flatnonzero(self.table)
        listed = ", ".join(f"{chemical_symbols[z]} {self.table[z]:+g}" for z in numbers)
        if self.is_formal:
            return f"formal charges ({listed}), with {self.screening:.2f} of their Coulomb energy"
        return f"fixed charges ({listed})"

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> FixedCharges:
        """Rebuild the charges from a model file, checking the shapes."""
        table = checked(arrays, "table", (ELEMENTS,))
        return cls(table, checked(arrays, "screening", ()), checked(arrays, "is_formal", (), "b"))


@dataclass(frozen=True)
class LearnedCharges(NamedArrays):
    """Charges that are a second output of the network."""

    readout: np.ndarray
    """(D + 1,): the weights on the D latents, and a bias."""

    @classmethod
    def random(cls, latent_count: int, seed: int) -> LearnedCharges:
        """Draw the first weights. They are not zero, since no force would then change them."""
        spread = FIRST_WEIGHT_GAIN / np.sqrt(latent_count)
        return cls(np.r_[np.random.default_rng([seed, 2]).normal(0, spread, latent_count), 0])

    def coulomb(
        self, frames: Sequence[Atoms], latents: np.ndarray, width: float
    ) -> tuple[Coulomb, np.ndarray]:
        """Return the results at constant charges, and the energy's derivative by the latents."""
        check_not_periodic(frames)
        molecules = Molecules(
            np.concatenate([atoms.positions for atoms in frames]),
            np.array([len(atoms) for atoms in frames]),
            np.array([charge_and_unpaired(atoms)[0] for atoms in frames]),
            width,
        )
        charged = ChargedMolecules(molecules, latents @ self.readout[:-1] + self.readout[-1])
        results = Coulomb(charged.energies, charged.forces, np.zeros((len(frames), 3, 3)))
        return results, np.outer(charged.by_outputs, self.readout[:-1])

    def __str__(self) -> str:
        return "learned charges, for structures that are not periodic"


def check_not_periodic(frames: Sequence[Atoms]) -> None:
    """Refuse periodic structures, for which learned charges have no sum."""
    if any(atoms.pbc.any() for atoms in frames):
        raise InputError(
            "this model learned charges from ions that lie far apart, and so takes no periodic "
            "structure. For a molecule in a box, set pbc=False. For a periodic system, train with "
            "periodic structures among the data, or with charges={}"
        )


class Molecules(NamedTuple):
    """What the Coulomb energy needs of S structures that are not periodic."""

    positions: np.ndarray
    sizes: np.ndarray
    total_charges: np.ndarray
    width: float
    """Å. That of the clouds of charge."""


class ChargedMolecules:
    """The Coulomb energy of molecules, as a function of the network's ``outputs`` (N,)."""

    def __init__(self, molecules: Molecules, outputs: np.ndarray) -> None:
        self._molecules = molecules
        positions, sizes, total_charges, width = molecules
        squashed = np.tanh(outputs.astype(float) / LARGEST_CHARGE)
        self._slopes = 1 - squashed**2
        self._curvatures = -2 * squashed * self._slopes / LARGEST_CHARGE
        self.charges = shifted(LARGEST_CHARGE * squashed, sizes, total_charges)
        potentials, fields = direct_sum(positions, sizes, self.charges, width)
        self.energies = self.charges * potentials / 2
        """(N,) in eV."""
        self.forces = self.charges[:, None] * fields
        """(N, 3) in eV/Å, at constant charges."""
        self._by_charges = shifted(potentials, sizes, 0.0)
        self.by_outputs = self.through_charges(potentials)
        """(N,): the derivative of the energy by the outputs."""

    def through_charges(self, by_charges: np.ndarray) -> np.ndarray:
        """Turn a derivative (N,) by the `charges` into that by the outputs."""
        # The shift takes back the mean of any change of the charges.
        return shifted(by_charges, self._molecules.sizes, 0.0) * self._slopes

    def changes_of_derivative(self, output_changes: np.ndarray, moves: np.ndarray) -> np.ndarray:
        """Return the first-order change of `by_outputs` as the outputs and the positions change."""
        positions, sizes, _, width = self._molecules
        charge_changes = shifted(self._slopes * output_changes, sizes, 0.0)
        changes = direct_sum(positions, sizes, charge_changes, width)[0]
        changes += potential_changes(positions, sizes, self.charges, width, moves)
        through_slopes = self._by_charges * self._curvatures * output_changes
        return self.through_charges(changes) + through_slopes
