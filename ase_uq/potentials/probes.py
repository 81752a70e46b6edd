"""Telling whether a potential is still the same one, by what it predicts.

A hash misses weights that a calculator keeps out of sight, and choices such as a model's head.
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
from ase.data import chemical_symbols, covalent_radii
from ase.io import jsonio

from ase_uq.data.composition import representative
from ase_uq.data.keys import without_labels
from ase_uq.errors import InputError
from ase_uq.potentials.base import Potential, State
from ase_uq.potentials.registry import rebuilt
from ase_uq.storage.arrays import checked
from ase_uq.structures.geometry import fixed_atoms

COUNT, MOST = 3, 8
"""Structures to probe with; there are more where that is needed to hold every element."""
ENERGY_ROOM, FORCE_ROOM = 5e-5, 1e-3
"""eV for each atom, and eV/Å: about what another device or precision changes."""


@dataclass
class Probes:
    """A few structures, and the energies (P,) in eV and forces (A, 3) in eV/Å that they got."""

    frames: list[Atoms]
    energies: np.ndarray
    forces: np.ndarray
    noise: np.ndarray
    """(2,): how far an energy and a force moved when they were simply computed again."""
    _verdict: tuple[object, str | None] | None = None

    @classmethod
    def of(cls, potential: Potential, frames: Sequence[Atoms]) -> Probes:
        """Choose among the frames, and record what the potential gives."""
        chosen = representative([a.numbers for a in frames], COUNT, np.random.default_rng(0))
        own = [_storable(frames[index]) for index in chosen[:MOST]]
        first = _results(potential, own)
        second = _results(potential, own, backwards=True)
        noise = np.array([abs(a - b).max() for a, b in zip(first, second, strict=True)])
        return cls(own, *first, noise, (_version(potential), None))

    def mismatch(self, potential: Potential) -> str | None:
        """Return how the potential differs from the recorded one, or None if it does not."""
        version = _version(potential)
        verdict = self._verdict
        if verdict is None or verdict[0] != version:
            verdict = self._verdict = version, self.difference(potential)
        return verdict[1]

    def state(self) -> State:
        arrays = {"energies": self.energies, "forces": self.forces, "noise": self.noise}
        return {"frames": jsonio.encode(self.frames)}, arrays

    @classmethod
    def from_state(cls, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Probes:
        frames = jsonio.decode(header["frames"])
        return cls(
            frames,
            checked(arrays, "energies", (len(frames),)),
            checked(arrays, "forces", (sum(map(len, frames)), 3)),
            checked(arrays, "noise", (2,)),
        )

    def difference(self, potential: Potential) -> str | None:
        """Return `mismatch`, computed anew."""
        energies, forces = _results(potential, self.frames)
        sizes = np.array([len(atoms) for atoms in self.frames])
        energy_room = 10 * self.noise[0] + ENERGY_ROOM * sizes + 5e-7 * abs(self.energies)
        force_room = 10 * self.noise[1] + FORCE_ROOM * max(1, 0.1 * abs(self.forces).max())
        energy_gaps = abs(energies - self.energies)
        force_gap = abs(forces - self.forces).max()
        if (energy_gaps <= energy_room).all() and force_gap <= force_room:
            return None
        return (
            f"on test structures, its energies differ by up to {energy_gaps.max():.3g} eV "
            f"and its forces by {force_gap:.3g} eV/Å"
        )


def faithful_copy(potential: Potential, probes: Probes | None = None) -> Potential:
    """Return `rebuilt`, or raise `InputError` if that would predict something else."""
    copy = rebuilt(potential)
    if probes is None and potential.elements and not potential.stored_whole:
        ends = [min(potential.elements), max(potential.elements)]
        dimer = Atoms(ends, [[0, 0, 0], [0, 0, 1.1 * covalent_radii[ends].sum()]])
        probes = Probes.of(potential, [sample_crystal(potential), dimer])
    if probes and (difference := probes.difference(copy)):
        raise InputError(
            f"cannot save this {type(potential).__name__}: loaded again, it would be another "
            f"potential ({difference}). Its state must hold all that it depends on"
        )
    return copy


def sample_crystal(potential: Potential) -> Atoms:
    """Return a small rattled crystal of an element that the potential knows."""
    number = max(potential.elements or {29})
    atoms = bulk(
        chemical_symbols[number], "fcc", a=2.75 * covalent_radii[number], cubic=True
    ).repeat((2, 1, 1))
    atoms.rattle(0.08, seed=0)
    atoms.set_tags(1)
    return atoms


def _version(potential: Potential) -> object:
    return id(potential), potential.fingerprint, potential.revision


def _results(
    potential: Potential, frames: list[Atoms], backwards: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    step = -1 if backwards else 1
    results = [potential.predict(atoms) for atoms in frames[::step]][::step]
    both = zip(frames, results, strict=True)
    forces = [np.zeros((len(a), 3)) if own.forces is None else own.forces for a, own in both]
    return np.array([own.energy for own in results], dtype=float), np.concatenate(
        forces, dtype=float
    )


def _storable(atoms: Atoms) -> Atoms:
    """Return the structure as a model file gives it back: with the ``info`` that JSON can hold."""
    own = without_labels(atoms)
    fixed = fixed_atoms(atoms)
    own.constraints = [FixAtoms(mask=fixed)] * bool(fixed.any())
    own.info = {}
    for key, value in without_labels(atoms).info.items():
        with suppress(TypeError, ValueError):
            own.info |= jsonio.decode(jsonio.encode({key: value}))
    return jsonio.decode(jsonio.encode(own))
