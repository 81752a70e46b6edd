"""`check_potential`, a conformance test for anyone who writes a backend or wraps a calculator.

Each private check here yields one sentence for each fault that it finds. ``original`` is always
the prediction for the unchanged test structure. A backend is a subclass of `Potential`, and its
latents are the vectors that describe each atom for the error bars.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from ase import Atoms

from ase_uq.data.labels import as_example
from ase_uq.data.units import ENERGY_UNITS
from ase_uq.potentials.base import Potential, Prediction
from ase_uq.potentials.probes import sample_crystal
from ase_uq.potentials.registry import rebuilt
from ase_uq.structures.geometry import changes_between, frozen_copy, has_stress


@dataclass(frozen=True)
class ConformanceSettings:
    """The test moves and the thresholds of `check_potential`. They were set by hand."""

    step: float = 2e-3
    """The finite-difference step, in Å or as a strain. It is large enough for a float32 energy."""
    translation: float = 1.37
    """Å by which all atoms are shifted along each axis."""
    rattle: float = 0.02
    """Standard deviation in Å of the displacements in the second structure of a batch."""
    energy_scale: float = 0.1
    """eV per atom. The relative tolerance on an energy refers to this, as its zero is arbitrary."""
    min_scale: float = 0.01
    """The relative tolerance refers to at least this size, so that values near zero can pass."""
    min_force: float = 0.05
    """eV/Å. Forces with a smaller norm are too small to check units with."""
    max_force: float = 25.0
    """eV/Å. A larger force on an unlabelled structure suggests another unit."""
    min_stress: float = 5e-3
    """eV/Å³. A smaller trace of the stress is too small to check units with."""
    gradient_tolerance: float = 0.05
    """The relative gap allowed between the forces and the finite difference of the energy."""
    stress_tolerance: float = 0.1
    """The same for the stress."""
    label_tolerance: float = 0.9
    """The same between forces and their labels. It is wide, as only the unit is in question."""
    unit_tolerance: float = 0.1
    """A wrong ratio this close, relatively, to a conversion factor is blamed on that unit."""


CONFORMANCE = ConformanceSettings()
GPA_PER_EV_PER_CUBIC_ANGSTROM = 160.2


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
    # False makes the copy, and the comparison below, cover charges, moments, tags and ``info`` too.
    probe = frozen_copy(atoms, False)
    try:
        original = _full_prediction(potential, probe)
        problems = [
            f"predict changed the atoms' {name}" for name in changes_between(atoms, probe, False)
        ]
        problems += _check_shapes(potential, original, len(atoms))
        if problems:
            return problems
        return [
            *_check_invariance(potential, atoms, original, tolerance),
            *_check_handedness(potential, atoms, original, tolerance),
            *_check_force_units(potential, atoms, original),
            *_check_stress_units(potential, atoms, original),
            *dict.fromkeys(_check_batches(potential, atoms, tolerance)),
            *_check_saving(potential, atoms, original, tolerance),
        ]
    except Exception as error:  # an adapter can fail in any way, and that is the finding
        return [f"predict raised {type(error).__name__}: {error}"]


def _full_prediction(potential: Potential, atoms: Atoms) -> Prediction:
    """Return a prediction with everything that the potential offers, latents included."""
    result = potential.predict_with_stress(atoms)
    if result.latents is None:
        return replace(result, latents=potential.latents(atoms))
    return result


def _check_batches(potential: Potential, atoms: Atoms, tolerance: float) -> Iterator[str]:
    """Check that a batch of two different structures gives what single calls do."""
    other = atoms.repeat((2, 1, 1)) if atoms.pbc[0] else atoms[::-1]
    other.rattle(CONFORMANCE.rattle, seed=1)
    frames = [atoms, other]
    batch = potential.complete_all(frames)
    latents = potential.all_latents(frames)
    if len(batch) != 2 or len(latents) != 2:
        yield "predict_all and all_latents must give one result for each structure"
        return
    for frame, found, frame_latents in zip(frames, batch, latents, strict=True):
        single = _full_prediction(potential, frame)
        names = _differences(single, replace(found, latents=frame_latents), tolerance)
        if found.latents is not None:
            names += _differences(single, found, tolerance)
        yield from (f"a batch gives other {name} than a single call" for name in names)


def _check_saving(
    potential: Potential, atoms: Atoms, original: Prediction, tolerance: float
) -> Iterator[str]:
    """Check that a saved and reloaded copy predicts the same."""
    if type(potential).state is Potential.state:
        return  # it does not offer to be saved
    try:
        reloaded = rebuilt(potential)
        names = _differences(original, _full_prediction(reloaded, atoms), tolerance)
    except Exception as error:
        yield f"saving and loading raised {type(error).__name__}: {error}"
        return
    if reloaded.fingerprint != potential.fingerprint:
        names.append("fingerprint")
    yield from (f"after saving and loading, it gives other {name}" for name in names)


def _differences(expected: Prediction, found: Prediction, tolerance: float) -> list[str]:
    """Return the names of the properties that differ by more than the relative tolerance."""
    names = []
    for name in ("energy", "forces", "stress", "energies", "latents"):
        wanted = getattr(expected, name)
        actual = getattr(found, name)
        if wanted is None:
            continue
        if name == "energy":
            scale = CONFORMANCE.energy_scale * len(np.asarray(expected.latents))
        else:
            scale = abs(wanted).max()
        allowed = tolerance * max(scale, CONFORMANCE.min_scale)
        same_shape = actual is not None and np.shape(actual) == np.shape(wanted)
        if not (same_shape and np.max(abs(actual - wanted)) <= allowed):
            names.append(name)
    return names


def _check_shapes(potential: Potential, result: Prediction, count: int) -> Iterator[str]:
    """Check that the results for ``count`` atoms are finite and have the right shapes."""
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


def _check_invariance(
    potential: Potential, atoms: Atoms, original: Prediction, tolerance: float
) -> Iterator[str]:
    """Check that repeating the call, or moving, rotating or reordering atoms, changes nothing."""
    same_order = np.arange(len(atoms))
    random_rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    random_rotation *= np.linalg.det(random_rotation)  # a reflection becomes a proper rotation
    for change, order, rotation, shift in (
        ("repetition", same_order, np.eye(3), 0.0),
        ("translation", same_order, np.eye(3), CONFORMANCE.translation),
        ("rotation", same_order, random_rotation, 0.0),
        ("reordering", same_order[::-1], np.eye(3), 0.0),
    ):
        moved = atoms[order]
        moved.positions = moved.positions @ rotation + shift
        moved.cell = moved.cell @ rotation
        result = _full_prediction(potential, moved)
        for name in ("latents", "forces"):
            before = getattr(original, name)
            after = getattr(result, name)
            if before is None or after is None:
                continue
            expected = before[order] @ rotation if name == "forces" else before[order]
            share = abs(after - expected).max() / max(abs(before).max(), CONFORMANCE.min_scale)
            if share > tolerance:
                yield f"the {name} are not invariant under {change}: they change by {share:.2%}"
        gap = result.energy - original.energy
        if abs(gap) > CONFORMANCE.energy_scale * tolerance * len(atoms):
            yield f"the energy is not invariant under {change}: it changes by {gap:.3g} eV"


def _check_handedness(
    potential: Potential, atoms: Atoms, original: Prediction, tolerance: float
) -> Iterator[str]:
    """Check that swapping two cell vectors changes nothing, alone or in a batch."""
    if not has_stress(atoms):
        return
    swapped = atoms.copy()
    swapped.cell = atoms.cell[[1, 0, 2]]
    swapped.pbc = atoms.pbc[[1, 0, 2]]
    names = _differences(original, _full_prediction(potential, swapped), tolerance)
    batch = potential.complete_all([atoms, swapped])
    if len(batch) == 2:  # `_check_batches` reports any other length
        # A batch need not give latents, so those are not compared again.
        expected, found = (replace(result, latents=original.latents) for result in batch)
        names += _differences(expected, found, tolerance)
    for name in dict.fromkeys(names):
        yield f"a left-handed cell gives other {name} than a right-handed cell of the same lattice"


def _check_force_units(potential: Potential, atoms: Atoms, original: Prediction) -> Iterator[str]:
    """Check the size of the forces against the energy's gradient, and against any labels."""
    if original.forces is None:
        return
    norm = float(np.linalg.norm(original.forces))
    if norm <= CONFORMANCE.min_force:
        return
    if potential.conservative:
        gradient = -_energy_slope(potential, atoms, original.forces / norm, np.zeros((3, 3)))
        ratio = norm / (gradient or np.nan)
        yield from _check_ratio(
            ratio, "the forces are", "the energy's gradient", CONFORMANCE.gradient_tolerance
        )
    labels = as_example(atoms).forces if atoms.calc else None
    largest = abs(original.forces).max()
    if labels is not None and np.linalg.norm(labels) > CONFORMANCE.min_force:
        ratio = norm / float(np.linalg.norm(labels))
        yield from _check_ratio(ratio, "the forces are", "the labels", CONFORMANCE.label_tolerance)
    elif largest > CONFORMANCE.max_force and atoms.calc is None:
        yield f"the forces reach {largest:.0f}, too much for eV/Å"


def _check_stress_units(potential: Potential, atoms: Atoms, original: Prediction) -> Iterator[str]:
    """Check the trace of the stress against the energy's change under a uniform expansion."""
    if original.stress is None or not potential.conservative:
        return
    slope = _energy_slope(potential, atoms, np.zeros((len(atoms), 3)), np.eye(3))
    expected = slope / atoms.cell.volume
    # The Pulay stress is a constant that the potential adds to the slope of its energy.
    trace = (original.stress - potential.pulay.of(atoms))[:3].sum()
    if max(abs(expected), abs(trace)) > CONFORMANCE.min_stress:
        ratio = trace / (expected or np.nan)
        yield from _check_ratio(
            ratio, "the stress is", "the energy's strain derivative", CONFORMANCE.stress_tolerance
        )


def _energy_slope(
    potential: Potential, atoms: Atoms, displacement: np.ndarray, strain: np.ndarray
) -> float:
    """Return the energy's central difference along a displacement (N, 3) and a strain (3, 3)."""
    energies = []
    for step in (CONFORMANCE.step, -CONFORMANCE.step):
        moved = atoms.copy()
        stretch = np.eye(3) + step * strain
        moved.positions = (atoms.positions + step * displacement) @ stretch
        moved.cell = atoms.cell @ stretch
        energies.append(potential.predict(moved).energy)
    return (energies[0] - energies[1]) / (2 * CONFORMANCE.step)


def _check_ratio(ratio: float, subject: str, measure: str, tolerance: float) -> Iterator[str]:
    """Report a ratio that should be 1 and is not, with the unit that would explain it."""
    if 1 / (1 + tolerance) < ratio < 1 + tolerance:
        return
    # ENERGY_UNITS holds the size of each unit in eV.
    factors = {name: 1 / size for name, size in ENERGY_UNITS.items()}
    factors["GPa"] = GPA_PER_EV_PER_CUBIC_ANGSTROM
    factors["the wrong sign"] = -1
    suspects = [
        name
        for name, factor in factors.items()
        if abs(ratio / factor - 1) < CONFORMANCE.unit_tolerance
    ]
    hint = f" ({suspects[0]}?)" if suspects else ""
    yield f"{subject} {ratio:.3g} times {measure}; check sign and units (eV, Å){hint}"
