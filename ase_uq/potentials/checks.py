"""`check_potential`: what is wrong with an adapter, in words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from ase import Atoms

from ase_uq.data.labels import as_example
from ase_uq.data.units import ENERGY_UNITS
from ase_uq.potentials.base import Potential, Prediction
from ase_uq.potentials.probes import sample_crystal
from ase_uq.potentials.registry import rebuilt
from ase_uq.structures.geometry import changes_between, frozen_copy, has_stress

STEP = 2e-3
"""Å. Large enough for a float32 energy."""


def check_potential(
    potential: Potential, atoms: Atoms | None = None, *, tolerance: float = 1e-3
) -> list[str]:
    """Test a backend, and return one sentence for each fault, or an empty list.

    It checks shapes, and invariance to a relative ``tolerance`` under translation, rotation,
    reordering, and a swap of two cell vectors, which makes a cell left-handed. It checks units:
    forces and stress against the energy, and forces against the labels of ``atoms`` if it has any.
    Batches, and a saved and loaded copy, must give what a single call does. The default structure
    is a rattled crystal of a known element.

    >>> from ase.calculators.emt import EMT
    >>> from ase_uq import CalculatorPotential
    >>> check_potential(CalculatorPotential(EMT()))
    []
    """
    atoms = sample_crystal(potential) if atoms is None else atoms
    probe = frozen_copy(atoms, False)
    try:
        first = _complete(potential, probe)
        problems = [
            f"predict changed the atoms' {name}" for name in changes_between(atoms, probe, False)
        ]
        if problems := problems + list(_shapes(potential, first, len(atoms))):
            return problems
        return [
            *_invariance(potential, atoms, first, tolerance),
            *_handedness(potential, atoms, first, tolerance),
            *_units(potential, atoms, first),
            *dict.fromkeys(_batches(potential, atoms, tolerance)),
            *_saving(potential, atoms, first, tolerance),
        ]
    except Exception as error:  # an adapter can fail in any way, and that is the finding
        return [f"predict raised {type(error).__name__}: {error}"]


def _complete(potential: Potential, atoms: Atoms) -> Prediction:
    result = potential.predict_with_stress(atoms)
    return (
        result if result.latents is not None else replace(result, latents=potential.latents(atoms))
    )


def _batches(potential: Potential, atoms: Atoms, tolerance: float) -> Iterator[str]:
    other = atoms.repeat((2, 1, 1)) if atoms.pbc[0] else atoms[::-1]
    other.rattle(0.02, seed=1)
    frames = [atoms, other]
    batch = potential.complete_all(frames)
    latents = potential.all_latents(frames)
    if len(batch) != 2 or len(latents) != 2:
        yield "predict_all and all_latents must give one result for each structure"
        return
    for own, found, rows in zip(frames, batch, latents, strict=True):
        single = _complete(potential, own)
        names = _differences(single, replace(found, latents=rows), tolerance)
        if found.latents is not None:
            names += _differences(single, found, tolerance)
        yield from (f"a batch gives other {name} than a single call" for name in names)


def _saving(
    potential: Potential, atoms: Atoms, first: Prediction, tolerance: float
) -> Iterator[str]:
    if type(potential).state is Potential.state:
        return  # it does not offer to be saved
    try:
        again = rebuilt(potential)
        names = _differences(first, _complete(again, atoms), tolerance)
    except Exception as error:
        yield f"saving and loading raised {type(error).__name__}: {error}"
        return
    names += ["fingerprint"] * (again.fingerprint != potential.fingerprint)
    yield from (f"after saving and loading, it gives other {name}" for name in names)


def _differences(expected: Prediction, found: Prediction, tolerance: float) -> list[str]:
    names = []
    for name in ("energy", "forces", "stress", "energies", "latents"):
        one = getattr(expected, name)
        other = getattr(found, name)
        if one is None:
            continue
        size = 0.1 * len(np.asarray(expected.latents)) if name == "energy" else abs(one).max()
        alike = other is not None and np.shape(other) == np.shape(one)
        if not alike or not np.max(abs(other - one)) <= tolerance * max(size, 0.01):
            names.append(name)
    return names


def _shapes(potential: Potential, result: Prediction, count: int) -> Iterator[str]:
    width = max(np.asarray(result.latents).shape[-1:], default=1)
    shapes = {
        "energy": (),
        "latents": (count, width),
        "forces": (count, 3),
        "energies": (count,),
        "stress": (6,),
    }
    for name, shape in shapes.items():
        value = getattr(result, name)
        if value is None:
            if name in potential.properties and name == "forces":
                yield f"{name} is listed in properties but not given"
        elif np.shape(value) != shape:
            yield f"{name} has shape {np.shape(value)}, not {shape}"
        elif not np.isfinite(value).all():
            yield f"{name} is not finite"


def _invariance(
    potential: Potential, atoms: Atoms, first: Prediction, tolerance: float
) -> Iterator[str]:
    same = np.arange(len(atoms))
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    turn *= np.linalg.det(turn)
    for change, order, rotation, shift in (
        ("repetition", same, np.eye(3), 0.0),
        ("translation", same, np.eye(3), 1.37),
        ("rotation", same, turn, 0.0),
        ("reordering", same[::-1], np.eye(3), 0.0),
    ):
        moved = atoms[order]
        moved.positions, moved.cell = moved.positions @ rotation + shift, moved.cell @ rotation
        result = _complete(potential, moved)
        pairs = {
            "latents": (first.latents, result.latents),
            "forces": (first.forces, result.forces),
        }
        for name, (before, after) in pairs.items():
            if before is not None and after is not None:
                expected = before[order] @ rotation if name == "forces" else before[order]
                if (
                    share := abs(after - expected).max() / max(abs(before).max(), 0.01)
                ) > tolerance:
                    yield f"the {name} are not invariant under {change}: they change by {share:.2%}"
        if abs(result.energy - first.energy) > 0.1 * tolerance * len(atoms):
            step = result.energy - first.energy
            yield f"the energy is not invariant under {change}: it changes by {step:.3g} eV"


def _handedness(
    potential: Potential, atoms: Atoms, first: Prediction, tolerance: float
) -> Iterator[str]:
    """Describe the same lattice by a cell of the other hand, alone and in a batch."""
    if not has_stress(atoms):
        return
    swapped = atoms.copy()
    swapped.cell = atoms.cell[[1, 0, 2]]
    swapped.pbc = atoms.pbc[[1, 0, 2]]
    names = _differences(first, _complete(potential, swapped), tolerance)
    batch = potential.complete_all([atoms, swapped])
    if len(batch) == 2:  # `_batches` reports any other length
        # A batch need not give latents, so those are not compared again.
        expected, found = (replace(result, latents=first.latents) for result in batch)
        names += _differences(expected, found, tolerance)
    for name in dict.fromkeys(names):
        yield f"a left-handed cell gives other {name} than a right-handed cell of the same lattice"


def _units(potential: Potential, atoms: Atoms, first: Prediction) -> Iterator[str]:
    def slope(displacement: np.ndarray, strain: np.ndarray) -> float:
        energies = []
        for step in (STEP, -STEP):
            moved = atoms.copy()
            stretch = np.eye(3) + step * strain
            moved.positions = (atoms.positions + step * displacement) @ stretch
            moved.cell = atoms.cell @ stretch
            energies.append(potential.predict(moved).energy)
        return (energies[0] - energies[1]) / (2 * STEP)

    if first.forces is not None and (size := float(np.linalg.norm(first.forces))) > 0.05:
        if potential.conservative:
            gradient = -slope(first.forces / size, np.zeros((3, 3)))
            yield from _ratio(
                size / (gradient or np.nan), "the forces are", "the energy's gradient", 0.05
            )
        labels = as_example(atoms).forces if atoms.calc else None
        if labels is not None and np.linalg.norm(labels) > 0.05:
            yield from _ratio(size / np.linalg.norm(labels), "the forces are", "the labels", 0.9)
        elif abs(first.forces).max() > 25 and atoms.calc is None:
            yield f"the forces reach {abs(first.forces).max():.0f}, too much for eV/Å"
    if first.stress is not None and potential.conservative:
        expected = slope(np.zeros((len(atoms), 3)), np.eye(3)) / atoms.cell.volume
        trace = (first.stress - potential.pulay.of(atoms))[:3].sum()
        if max(abs(expected), abs(trace)) > 5e-3:
            yield from _ratio(
                trace / (expected or np.nan),
                "the stress is",
                "the energy's strain derivative",
                0.1,
            )


def _ratio(ratio: float, subject: str, measure: str, slack: float) -> Iterator[str]:
    if not 1 / (1 + slack) < ratio < 1 + slack:
        factors = {name: 1 / size for name, size in ENERGY_UNITS.items()} | {
            "GPa": 160.2,
            "the wrong sign": -1,
        }
        near = [name for name, factor in factors.items() if abs(ratio / factor - 1) < 0.1]
        hint = f" ({near[0]}?)" if near else ""
        yield f"{subject} {ratio:.3g} times {measure}; check sign and units (eV, Å){hint}"
