"""The reference energy, forces and stress that travel with a structure."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import FileIOCalculator, PropertyNotImplementedError, all_properties
from ase.calculators.genericfileio import GenericFileIOCalculator
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixCartesian, FixScaled
from ase.stress import full_3x3_to_voigt_6_stress

from ase_uq.errors import InputError
from ase_uq.structures.geometry import changes_between, check_geometry, fixed_atoms, has_stress
from ase_uq.structures.neighbors import check_separation, find_pairs

LABELS = ("energy", "free_energy", "forces", "stress")
TEACHER = "labelled_by_model"
"""The key of ``info`` that names the model, where one stood in for the reference."""
ACCEPTED = "labels_accepted"
"""The key of ``info`` by which a frame remembers that its labels are to be taken as they are."""
WEIGHTS = {
    "config_energy_weight": 0,
    "config_forces_weight": 1,
    "config_stress_weight": 2,
    "config_virials_weight": 2,
}
"""MACE's keys for the weights of a structure's labels, each with its place in `loss_weights`."""
MIN_SEPARATION = 0.25
"""Å. Closer atoms in reference data are a mistake, such as one atom listed twice."""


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


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Put ``place`` in front of the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from error.__cause__


def with_results(atoms: Atoms, results: Mapping[str, Any]) -> Atoms:
    """Return a copy of ``atoms`` that carries these results."""
    copy = atoms.copy()
    copy.calc = SinglePointCalculator(copy, **results) if results else None
    return copy


def origin_of(atoms: Atoms) -> tuple[str, int] | None:
    """Return the file that a frame was read from, and its place there.

    That stays with the labels and not in ``info``, so that no path is ever written to a file.
    """
    return getattr(atoms.calc, "origin", None)


def attached_results(atoms: Atoms) -> dict[str, Any]:
    """Return what the atoms' calculator holds, with the raw forces on constrained atoms.

    A live calculator is asked, since frames may share one and its stored results be another's.
    """
    calculator = atoms.calc
    if calculator is None:
        return {}
    if isinstance(calculator, SinglePointCalculator):
        # The exact comparison is quick; ASE's own, with its tolerance, decides the rest.
        changes = set(changes_between(calculator.atoms, atoms, geometry_only=True))
        if changes and (changes := changes.intersection(calculator.check_state(atoms))):
            check_geometry(atoms)
            raise InputError(f"its {' and '.join(sorted(changes))} changed after it was labelled")
        return {name: own for name, own in calculator.results.items() if name in all_properties}
    # The costliest first, since a code that is asked for it gives the others in the same run.
    wanted = ["stress"] * has_stress(atoms) + ["forces", "energy"]
    results = {}
    runs_a_program = isinstance(calculator, FileIOCalculator | GenericFileIOCalculator)
    has_run = False
    for name in wanted:
        if runs_a_program and has_run and name not in calculator.results:
            continue  # its input does not ask for this, and a second run would not either
        has_run |= name in getattr(calculator, "implemented_properties", ())
        # GPAW raises the last where its mode has no stress.
        with suppress(
            PropertyNotImplementedError, *[NotImplementedError, AttributeError] * (name == "stress")
        ):
            results[name] = calculator.get_property(name, atoms)
    if "free_energy" in getattr(calculator, "results", {}):
        results["free_energy"] = calculator.results["free_energy"]
    return results


def checked_labels(results: Mapping[str, Any], atom_count: int) -> dict[str, Any]:
    """Return the labels among ``results`` as finite float64 of the usual shapes."""
    labels: dict[str, Any] = {}
    for name in LABELS:
        if results.get(name) is None:
            continue
        try:
            value = np.array(results[name], dtype=float)
        except (TypeError, ValueError):
            raise InputError(f"the {name} label is not a number: {results[name]!r:.60}") from None
        if not np.isfinite(value).all():
            raise InputError(f"the {name} label is NaN or infinite")
        if name == "forces" and value.shape == (atom_count, 3):
            labels[name] = value
        elif name == "stress" and value.size in (6, 9):
            full = value.size == 9
            labels[name] = (
                full_3x3_to_voigt_6_stress(value.reshape(3, 3)) if full else value.ravel()
            )
        elif name.endswith("energy") and value.size == 1:
            labels[name] = value.item()
        else:
            raise InputError(f"the {name} label has the wrong shape, {value.shape}")
    return labels


def check_structure(atoms: Atoms) -> None:
    """Raise `GeometryError` unless this geometry is fit to be reference data."""
    check_separation(find_pairs(atoms, MIN_SEPARATION), MIN_SEPARATION)


def as_example(atoms: Atoms) -> Example:
    """Check one labelled structure."""
    check_structure(atoms)
    labels = checked_labels(attached_results(atoms), len(atoms))
    energy = labels.get("free_energy", labels.get("energy"))
    if energy is None:
        raise InputError(
            "the energy label is missing (Atoms.copy() drops labels, and labels under other "
            "keys need read_dataset)"
        )
    if is_prediction(atoms, energy):
        raise InputError(
            "its energy is a model's own prediction; label it with the reference method"
        )
    weights = loss_weights(atoms)  # a label without weight is only a placeholder
    stress = labels.get("stress") if weights[2] and has_stress(atoms) else None
    return Example(atoms, energy, labels.get("forces") if weights[1] else None, stress)


def without_fixed_zeros(example: Example) -> Example:
    """Return the example without the forces that a constraint has set to zero."""
    atoms, forces = example.atoms, example.forces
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


def accepted(frames: Iterable[Atoms]) -> list[Atoms]:
    """Return copies of labelled frames that no check will question again."""
    copies = [with_results(atoms, attached_results(atoms)) for atoms in frames]
    for atoms in copies:
        atoms.info[ACCEPTED] = True
    return copies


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


def rows_with_energy(examples: list[Example], role: str) -> np.ndarray:
    """Return the indices of the structures whose energy is no placeholder. There must be one."""
    if not len(rows := np.flatnonzero([loss_weights(own.atoms)[0] for own in examples])):
        raise InputError(
            f"every {role} structure gives its energy a weight of zero, or did not converge"
        )
    return rows


def is_prediction(atoms: Atoms, energy: float | None) -> bool:
    """Tell whether this energy is the one that ase-uq predicted when it wrote the frame."""
    predicted = atoms.info.get("predicted_energy")
    return energy is not None and isinstance(predicted, float) and abs(predicted - energy) < 1e-10


def as_frames(frames: Iterable[Atoms], role: str) -> list[Atoms]:
    """Return the frames as a list that is not empty; ``role`` names them in errors."""
    listed = list(frames) if isinstance(frames, Iterable) else [frames]
    if not all(isinstance(atoms, Atoms) for atoms in listed):
        raise InputError(f"the {role} data must be a list of Atoms; read files with read_dataset")
    if not listed:
        raise InputError(f"there are no {role} structures")
    return listed


def as_examples(frames: Iterable[Atoms], role: str) -> list[Example]:
    """Check labelled structures, each alone and all together; an error names the bad frames.

    There is one example for each frame. One that did not converge has no `loss_weights`.
    """
    from ase_uq.data.suspects import screened  # which builds on this module

    examples = []
    for index, atoms in enumerate(as_frames(frames, role)):
        with naming(f"{role} frame {index}"):
            examples.append(as_example(atoms))
    return screened(examples, role)


def training_examples(frames: Iterable[Atoms]) -> dict[int, Example]:
    """Return the examples that a fit may use, by their place among the frames."""
    examples = as_examples(frames, "training")
    rows_with_energy(examples, "training")
    return {index: own for index, own in enumerate(examples) if not is_left_out(own.atoms)}


def rows_among(usable: Iterable[int], places: Iterable[int]) -> list[int]:
    """Return where some places among the frames lie among the `training_examples`."""
    wanted = set(places)
    return [row for row, place in enumerate(usable) if place in wanted]
