"""Detecting that a potential has changed, by its predictions on a few test structures.

A calibration of error bars is valid for one potential only. A hash of the weights (the fingerprint)
misses weights that a calculator keeps out of sight, and choices such as a model's head. So recorded
predictions are compared too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.constraints import FixAtoms
from ase.data import atomic_numbers, chemical_symbols, covalent_radii
from ase.io import jsonio

from ase_uq.data.composition import representative
from ase_uq.data.keys import without_labels
from ase_uq.errors import InputError
from ase_uq.potentials.base import Potential, State
from ase_uq.potentials.registry import rebuilt
from ase_uq.storage.arrays import checked
from ase_uq.structures.geometry import fixed_atoms


@dataclass(frozen=True)
class ProbeSettings:
    """How many test structures are kept, and how closely their results must repeat."""

    structures: int = 3
    """The usual number of test structures. More are taken if that is needed for every element."""
    max_structures: int = 8
    """The limit on their number, which bounds the cost of a comparison."""
    energy_tolerance: float = 5e-5
    """eV per atom: about what another device or precision changes."""
    relative_energy_tolerance: float = 5e-7
    """The share of the total energy that is allowed on top, a few roundings in float32."""
    force_tolerance: float = 1e-3
    """eV/Å: about what another device or precision changes."""
    force_tolerance_growth: float = 0.1
    """Å/eV. The force tolerance is multiplied by max(1, this · the largest force)."""
    noise_factor: float = 10.0
    """This many times the measured change between two identical calls is allowed on top."""
    crystal_lattice_constant: float = 2.75
    """The fcc lattice constant of the sample crystal in covalent radii, so atoms almost touch."""
    crystal_rattle: float = 0.08
    """Standard deviation in Å of its displacements, which give it non-zero forces."""
    dimer_length: float = 1.1
    """The bond length of the sample dimer, over the sum of the covalent radii."""


PROBING = ProbeSettings()


@dataclass
class Probes:
    """S test structures with their recorded energies (S,) in eV and forces (atoms, 3) in eV/Å."""

    frames: list[Atoms]
    energies: np.ndarray
    forces: np.ndarray
    noise: np.ndarray
    """(2,): the largest change of an energy and of a force when they were simply computed again."""
    _verdict: tuple[object, str | None] | None = None
    """The `_version` of the potential that was last compared, and the result of `mismatch`."""

    @classmethod
    def of(cls, potential: Potential, frames: Sequence[Atoms]) -> Probes:
        """Choose test structures among the frames, and record the potential's results."""
        numbers = [atoms.numbers for atoms in frames]
        chosen = representative(numbers, PROBING.structures, np.random.default_rng(0))
        structures = [_storable(frames[index]) for index in chosen[: PROBING.max_structures]]
        energies, forces = _results(potential, structures)
        energies_again, forces_again = _results(potential, structures, backwards=True)
        noise = np.array([abs(energies - energies_again).max(), abs(forces - forces_again).max()])
        return cls(structures, energies, forces, noise, (_version(potential), None))

    def mismatch(self, potential: Potential) -> str | None:
        """Return how the potential differs from the recorded one, or None if it does not."""
        version = _version(potential)
        verdict = self._verdict
        if verdict is None or verdict[0] != version:
            verdict = (version, self.difference(potential))
            self._verdict = verdict
        return verdict[1]

    def state(self) -> State:
        """Return the header and the arrays that a model file holds of the probes."""
        arrays = {"energies": self.energies, "forces": self.forces, "noise": self.noise}
        return {"frames": jsonio.encode(self.frames)}, arrays

    @classmethod
    def from_state(cls, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Probes:
        """Rebuild the probes from what `state` returned."""
        frames = jsonio.decode(header["frames"])
        return cls(
            frames,
            checked(arrays, "energies", (len(frames),)),
            checked(arrays, "forces", (sum(map(len, frames)), 3)),
            checked(arrays, "noise", (2,)),
        )

    def difference(self, potential: Potential) -> str | None:
        """Compare the potential with the record, like `mismatch` but without its cache."""
        energies, forces = _results(potential, self.frames)
        sizes = np.array([len(atoms) for atoms in self.frames])
        energy_tolerances = (
            PROBING.noise_factor * self.noise[0]
            + PROBING.energy_tolerance * sizes
            + PROBING.relative_energy_tolerance * abs(self.energies)
        )
        growth = max(1, PROBING.force_tolerance_growth * abs(self.forces).max())
        force_tolerance = PROBING.noise_factor * self.noise[1] + PROBING.force_tolerance * growth
        energy_gaps = abs(energies - self.energies)
        force_gap = abs(forces - self.forces).max()
        if (energy_gaps <= energy_tolerances).all() and force_gap <= force_tolerance:
            return None
        return (
            f"on test structures, its energies differ by up to {energy_gaps.max():.3g} eV "
            f"and its forces by {force_gap:.3g} eV/Å"
        )


def faithful_copy(potential: Potential, probes: Probes | None = None) -> Potential:
    """Return a saved and reloaded copy, or raise `InputError` if it predicts differently."""
    copy = rebuilt(potential)
    # ``stored_whole`` means that the saved state is known to determine all results.
    if probes is None and potential.elements and not potential.stored_whole:
        numbers = [min(potential.elements), max(potential.elements)]
        length = PROBING.dimer_length * covalent_radii[numbers].sum()
        dimer = Atoms(numbers, [[0, 0, 0], [0, 0, length]])
        probes = Probes.of(potential, [sample_crystal(potential), dimer])
    difference = probes.difference(copy) if probes else None
    if difference:
        raise InputError(
            f"cannot save this {type(potential).__name__}: loaded again, it would be another "
            f"potential ({difference}). Its state must hold all that it depends on"
        )
    return copy


def sample_crystal(potential: Potential) -> Atoms:
    """Return a small rattled crystal of the potential's heaviest element, or else of copper."""
    number = max(potential.elements or {atomic_numbers["Cu"]})
    lattice_constant = PROBING.crystal_lattice_constant * covalent_radii[number]
    atoms = bulk(chemical_symbols[number], "fcc", a=lattice_constant, cubic=True).repeat((2, 1, 1))
    atoms.rattle(PROBING.crystal_rattle, seed=0)
    atoms.set_tags(1)  # GemNet-OC refuses a structure without tags
    return atoms


def _version(potential: Potential) -> object:
    """Return a value that changes whenever the potential's results are known to have changed."""
    return id(potential), potential.fingerprint, potential.revision


def _results(
    potential: Potential, frames: list[Atoms], backwards: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the energies and the joined forces, which are zero if the potential gives none.

    With ``backwards``, the frames are evaluated in reverse, but returned in their usual order.
    """
    step = -1 if backwards else 1
    results = [potential.predict(atoms) for atoms in frames[::step]][::step]
    energies = [result.energy for result in results]
    forces = [
        np.zeros((len(atoms), 3)) if result.forces is None else result.forces
        for atoms, result in zip(frames, results, strict=True)
    ]
    return np.array(energies, dtype=float), np.concatenate(forces, dtype=float)


def _storable(atoms: Atoms) -> Atoms:
    """Return the structure as a model file gives it back: with the ``info`` that JSON can hold."""
    stored = without_labels(atoms)
    fixed = fixed_atoms(atoms)
    stored.constraints = [FixAtoms(mask=fixed)] if fixed.any() else []
    stored.info = {}
    for key, value in without_labels(atoms).info.items():
        with suppress(TypeError, ValueError):
            stored.info |= jsonio.decode(jsonio.encode({key: value}))
    return jsonio.decode(jsonio.encode(stored))
