"""Finding the minimum or the saddle next to a molecule, by Newton's method.

An `Evaluate` stands for a model or for the reference. It gives energies and gradients at several
sets of positions. N counts the atoms.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from ase_uq.observables.molecular_vibrations import Point, internal_basis

Evaluate = Callable[[Sequence[Atoms]], tuple[np.ndarray, np.ndarray]]
"""Returns the energies (S,) in eV and the gradients (S, 3N) in eV/Å of S structures."""


@dataclass(frozen=True)
class NewtonSettings:
    """The steps of Newton's method and of a model's Hessian. The values were set by hand."""

    difference: float = 0.005
    """Å. The step of the central differences that give a model's Hessian."""
    softest: float = 0.05
    """eV/Å². A flatter direction is taken to have this curvature, so that a step stays finite."""
    longest_move: float = 0.1
    """Å that any atom may move in one step."""
    most_steps: int = 40
    """After this many steps, there is no stationary point nearby."""


NEWTON = NewtonSettings()


class Stop(NamedTuple):
    """A structure on the way to a stationary point."""

    atoms: Atoms
    force: float
    """The largest force on an atom, in eV/Å."""
    distance: float
    """How far the stationary point seems to be, in eV; see `newton_step`."""


def evaluator_of(calculator: Any) -> Evaluate:
    """Return the `Evaluate` of an ASE calculator."""

    def evaluate(frames: Sequence[Atoms]) -> tuple[np.ndarray, np.ndarray]:
        rows = [
            np.append(-calculator.get_forces(atoms), calculator.get_potential_energy(atoms))
            for atoms in frames
        ]
        return np.array(rows)[:, -1], np.array(rows)[:, :-1]

    return evaluate


def moved(atoms: Atoms, move: np.ndarray) -> Atoms:
    """Return a copy that is displaced by (3N,) in Å."""
    copy = atoms.copy()
    copy.positions += move.reshape(-1, 3)
    return copy


def largest_move(move: np.ndarray) -> float:
    """Return the longest of the atoms' vectors in (3N,)."""
    return float(np.linalg.norm(move.reshape(-1, 3), axis=1).max())


def point_by_differences(evaluate: Evaluate, atoms: Atoms) -> Point:
    """Return the energy and the Hessian of a cheap, smooth potential, from 6N + 1 calls."""
    steps = NEWTON.difference * np.eye(3 * len(atoms))
    ahead = evaluate([moved(atoms, step) for step in steps])[1]
    behind = evaluate([moved(atoms, -step) for step in steps])[1]
    hessian = (ahead - behind) / (2 * NEWTON.difference)
    return Point(atoms, float(evaluate([atoms])[0][0]), (hessian + hessian.T) / 2)


def newton_step(
    atoms: Atoms, hessian: np.ndarray, gradient: np.ndarray, order: int
) -> tuple[np.ndarray, float]:
    """Return the step (3N,) that climbs the ``order`` lowest modes and descends the others.

    With it comes the distance from the stationary point as an energy: the eV that the step would
    gain or lose along each mode, added up without their signs.
    """
    basis = internal_basis(atoms, np.ones(len(atoms)))
    curvatures, vectors = np.linalg.eigh(basis.T @ hessian @ basis)
    directions = basis @ vectors
    stiffnesses = np.maximum(abs(curvatures), NEWTON.softest)
    slopes = gradient @ directions
    signs = np.where(np.arange(len(curvatures)) < order, 1, -1)
    return directions @ (signs * slopes / stiffnesses), float(np.sum(slopes**2 / stiffnesses) / 2)


def newton_path(evaluate: Evaluate, start: Point, order: int) -> Iterator[Stop]:
    """Yield the start, and then each structure on the way to a stationary point of this ``order``.

    The start's Hessian is improved at each step. A structure is evaluated only once it is wanted.
    """
    atoms = start.atoms
    hessian = start.hessian
    gradient = evaluate([atoms])[1][0]
    while True:
        step, distance = newton_step(atoms, hessian, gradient, order)
        yield Stop(atoms, largest_move(gradient), distance)
        step *= min(1, NEWTON.longest_move / largest_move(step))
        atoms = moved(atoms, step)
        new_gradient = evaluate([atoms])[1][0]
        hessian = _bofill_update(hessian, step, new_gradient - gradient)
        gradient = new_gradient


def walk(evaluate: Evaluate, start: Point, order: int, tolerance: float) -> Atoms | None:
    """Return a structure within ``tolerance`` eV of the stationary point, or None if none is."""
    path = islice(newton_path(evaluate, start, order), NEWTON.most_steps)
    return next((stop.atoms for stop in path if stop.distance < tolerance), None)


def _bofill_update(hessian: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Return a Hessian that explains a step's ``change`` of the gradient, and may be indefinite.

    Bofill's formula mixes the symmetric update of rank one with Powell's.
    """
    miss = change - hessian @ step
    if not miss.any():
        return hessian
    overlap = miss @ step
    length = step @ step
    share = overlap**2 / (length * (miss @ miss))
    weighted_rank_one = overlap * np.outer(miss, miss) / (length * (miss @ miss))
    crossed = np.outer(miss, step)
    powell = (crossed + crossed.T) / length - overlap * np.outer(step, step) / length**2
    return hessian + weighted_rank_one + (1 - share) * powell
