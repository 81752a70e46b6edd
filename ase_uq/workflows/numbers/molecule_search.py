"""Taking a molecule to its minimum or saddle, and getting its Hessian there with a doubt on it.

A model does so by itself, with its variants. The reference is guided by the model where that knows
the molecule, and otherwise by springs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.labels import as_example
from ase_uq.errors import InputError
from ase_uq.guard.guard import Guard
from ase_uq.learning.storage.inquiry import Inquiry
from ase_uq.observables.molecular_vibrations import Point
from ase_uq.observables.spread import Spread
from ase_uq.workflows.numbers import common
from ase_uq.workflows.numbers.labelled_hessian import LabelledHessian, with_change
from ase_uq.workflows.numbers.springs import Springs
from ase_uq.workflows.numbers.stationary import (
    Evaluate,
    evaluator_of,
    largest_move,
    moved,
    newton_path,
    newton_step,
    point_by_differences,
    walk,
)


@dataclass(frozen=True)
class ThermoSettings:
    """When a molecule counts as stationary, and how it gets there. The values were set by hand."""

    near_force: float = 0.15
    """eV/Å. With no larger force, the molecule is near a stationary point of whatever kind."""
    clear_imaginary: float = 200.0
    """cm⁻¹. Further away, it is taken for a saddle's guess if just one mode is this imaginary."""
    relaxed_force: float = 0.01
    """eV/Å. The force to which any other guess is relaxed."""
    settling_steps: int = 3
    """A nearly stationary structure gets at most this many steps towards that force."""
    model_distance: float = 1e-7
    """eV within which a model's stationary point is found."""
    reference_distance: float = 5e-4
    """eV. This near to the reference's stationary point, the rest of the way needs no label."""
    tightening: float = 10.0
    """That distance is divided by this each time that the Hessian is labelled again."""
    unlabelled_move: float = 0.02
    """Å that an atom may go on that rest of the way."""
    reused_move: float = 0.05
    """Å. After a longer way than this, the Hessian is labelled again."""
    most_hessians: int = 3
    """The Hessian is labelled at no more geometries than this."""
    model_share: float = 0.5
    """The change of the Hessian along that way is the model's, and is doubted by this share."""
    draws: int = 64
    """How many plausible Hessians give the bars of the reference's values."""


SETTINGS = ThermoSettings()


def _is_guess_of_minimum(guess: Point, gradient: np.ndarray, saddle: bool) -> bool:
    """Tell whether a structure is far from any stationary point, and is not meant as a saddle."""
    if saddle or largest_move(gradient) <= SETTINGS.near_force:
        return False
    return not _shows_one_imaginary_mode(guess)


def _shows_one_imaginary_mode(point: Point) -> bool:
    return bool(np.sum(point.frequencies < -SETTINGS.clear_imaginary) == 1)


def _order_to_seek(point: Point, gradient: np.ndarray, saddle: bool) -> int:
    """Return how many imaginary modes the stationary point next to this one should have."""
    if saddle:
        return 1
    is_near = largest_move(gradient) <= SETTINGS.near_force
    return point.order if is_near else min(point.order, 1)


def _atom(evaluate: Evaluate, atom: Atoms) -> Point:
    """Return a lone atom, which has no vibrations."""
    return Point(atom, float(evaluate([atom])[0][0]), np.zeros((3, 3)))


def _not_found(order: int) -> InputError:
    kind = "saddle" if order else "minimum"
    return InputError(f"no {kind} was found near this structure. Find one first, with relax or neb")


def points_by_model(
    calc: UncertainCalculator, start: Atoms, saddle: bool, seed: int
) -> Spread[Point]:
    """Return the model's stationary point. Each variant of the model has its own."""
    if len(start) == 1:
        return common.by_the_model(calc, lambda one: _atom(evaluator_of(one), start), start, seed)
    model = evaluator_of(UncertainCalculator.of(calc.model))
    guess = point_by_differences(model, start)
    gradient = model([start])[1][0]
    order = _order_to_seek(guess, gradient, saddle)
    if _is_guess_of_minimum(guess, gradient, saddle):
        atoms = common.relaxed_by_model(calc, start, SETTINGS.relaxed_force, cell=False)
        guess = point_by_differences(model, atoms)
        order = guess.order
    found = walk(model, guess, order, SETTINGS.model_distance)
    if found is None:
        raise _not_found(order)
    centre = point_by_differences(model, found)
    if saddle and not centre.order:
        raise _not_found(order)
    lost = []

    def own_point(variant: Any) -> Point:
        evaluate = evaluator_of(variant)
        atoms = walk(evaluate, centre, order, SETTINGS.model_distance)
        lost.append(atoms is None)
        return point_by_differences(evaluate, found if atoms is None else atoms)

    points = common.by_the_model(calc, own_point, found, seed)
    if any(lost):
        reason = f"variants of the model have no such point here. {common.ASK_FOR_AN_ORACLE}"
        return points.without_bar(reason)
    return points


@dataclass
class ReferenceSearch:
    """Finds the reference's stationary point and its Hessian, and counts the labels."""

    calc: UncertainCalculator
    inquiry: Inquiry
    temperature: float
    tolerance: float
    seed: int
    relaxation_labels: int = 0
    hessian_labels: int = 0

    def points(self, atoms: Atoms, saddle: bool) -> Spread[Point]:
        """Return the stationary point next to a structure, with the doubt that its labels leave."""
        if len(atoms) == 1:
            atom = _atom(self._reference, atoms)
            return Spread.of_noise(atom, [atom], "the reference's energy", self.calc.settings.alpha)
        atoms = self._approached(atoms, saddle)
        for attempt in range(SETTINGS.most_hessians):
            guide = self._guide(atoms)
            guess = point_by_differences(guide, atoms)
            hessian = LabelledHessian(self._reference, guide, guess)
            self.hessian_labels += len(hessian.one_sided)
            order = _order_to_seek(hessian.point, hessian.gradient, saddle)
            distance = SETTINGS.reference_distance / SETTINGS.tightening**attempt
            near = walk(self._reference, hessian.point, order, distance)
            if near is None:
                break
            atoms, energy = self._after_last_step(near, hessian.point.hessian, order)
            on_the_way = point_by_differences(guide, atoms).hessian - guess.hessian
            point = Point(atoms, energy, hessian.point.hessian + on_the_way)
            if largest_move(atoms.positions - guess.atoms.positions) > SETTINGS.reused_move:
                continue
            is_last = attempt == SETTINGS.most_hessians - 1
            if saddle and not point.order:
                break
            if is_last or self._hardly_changes(point, on_the_way, order):
                return self._refined(point, hessian, on_the_way, order)
        raise _not_found(order)

    def _guide(self, atoms: Atoms) -> Evaluate:
        """Return the model if it knows this molecule, and otherwise springs."""
        if self._is_known(atoms):
            return evaluator_of(UncertainCalculator.of(self.calc.model))
        return Springs(atoms)

    def _is_known(self, atoms: Atoms) -> bool:
        """Tell whether the model is trained, and its guard, if it has one, lets this pass."""
        if not self.calc.calibrated:
            return self.calc.potential.trained
        copy = atoms.copy()
        copy.calc = UncertainCalculator.of(self.calc.model)
        # The bars that ship with a universal model are wide for any molecule, good or not.
        tolerance = np.inf if self.calc.calibration.shipped_for else None
        return not Guard(tolerance=tolerance).objection(copy)

    def _approached(self, atoms: Atoms, saddle: bool) -> Atoms:
        """Bring a rough structure near its stationary point, before any Hessian is labelled."""
        guess = point_by_differences(self._guide(atoms), atoms)
        gradient = self._reference([atoms])[1][0]
        if _is_guess_of_minimum(guess, gradient, saddle):
            prior = self.calc if self._is_known(atoms) else None
            atoms, self.relaxation_labels = common.relaxed_by_reference(
                prior, atoms, self.inquiry, SETTINGS.relaxed_force, cell=False
            )
        elif saddle and _shows_one_imaginary_mode(guess):
            atoms = walk(self._reference, guess, 1, SETTINGS.reference_distance) or atoms
        else:
            atoms = self._settled(guess)
        return atoms

    def _settled(self, guess: Point) -> Atoms:
        """Return the structure with the least force after a few steps on the guide's Hessian.

        A residual force changes the soft modes, and would otherwise cost a second Hessian.
        """
        stops = []
        path = newton_path(self._reference, guess, guess.order)
        for stop in islice(path, SETTINGS.settling_steps + 1):
            stops.append(stop)
            if stop.force < SETTINGS.relaxed_force:
                break
        return min(stops, key=lambda stop: stop.force).atoms

    def _after_last_step(self, near: Atoms, hessian: np.ndarray, order: int) -> tuple[Atoms, float]:
        """Return the structure and its energy after one more step of Newton's, with no label."""
        energies, gradients = self._reference([near])
        step = newton_step(near, hessian, gradients[0], order)[0]
        share = min(1, SETTINGS.unlabelled_move / (largest_move(step) + 1e-12))
        energy = float(energies[0] + (share - share**2 / 2) * gradients[0] @ step)
        return moved(near, share * step), energy

    def _hardly_changes(self, point: Point, on_the_way: np.ndarray, order: int) -> bool:
        """Tell whether the Hessian's change on the way here matters little for the Gibbs energy."""
        gibbs = self._gibbs(order)
        return abs(gibbs(with_change(point, -on_the_way)) - gibbs(point)) < self.tolerance

    def _gibbs(self, order: int) -> Callable[[Point], float]:
        return partial(Point.gibbs, temperature=self.temperature, order=order, symmetry_number=1)

    def _reference(self, frames: Sequence[Atoms]) -> tuple[np.ndarray, np.ndarray]:
        labels = [as_example(atoms) for atoms in self.inquiry.label(frames)]
        gradients = [-np.ravel(np.asarray(label.forces)) for label in labels]
        return np.array([label.energy for label in labels]), np.array(gradients)

    def _refined(
        self, point: Point, hessian: LabelledHessian, on_the_way: np.ndarray, order: int
    ) -> Spread[Point]:
        """Label modes on their other side, until the bar of the Gibbs energy is narrow enough."""
        gibbs = self._gibbs(order)
        while True:
            point = replace(point, hessian=hessian.point.hessian + on_the_way)
            points = self._with_variants(point, hessian, on_the_way)
            if points.estimate(gibbs, "eV").uncertainty <= self.tolerance:
                return points
            effects = {
                mode: abs(gibbs(with_change(point, hessian.doubt(mode))) - gibbs(point))
                for mode in hessian.one_sided
            }
            if not effects or self.inquiry.labels >= self.inquiry.max_labels:
                cause = (
                    "max_labels is spent" if effects else "the SCF is too noisy, or modes too flat"
                )
                return replace(points, reason=f"{points.reason}. They miss the tolerance: {cause}")
            hessian.label_other_side([max(effects, key=effects.__getitem__)])
            self.hessian_labels += 1

    def _with_variants(
        self, point: Point, hessian: LabelledHessian, on_the_way: np.ndarray
    ) -> Spread[Point]:
        rng = np.random.default_rng(self.seed)
        errors = (
            hessian.random_error(rng) + rng.normal(0, SETTINGS.model_share) * on_the_way
            for _ in range(SETTINGS.draws)
        )
        variants = [with_change(point, error) for error in errors]
        reason = "the disagreement within the reference's own energies and forces"
        return Spread.of_noise(point, variants, reason, self.calc.settings.alpha)
