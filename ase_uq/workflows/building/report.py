"""Judging a build by its records, and putting what it has measured into words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.evaluation.evaluation import Evaluation
from ase_uq.reference.input_check import CHECK_FOLDER
from ase_uq.reference.jobs import stored_result
from ase_uq.reference.progress import duration
from ase_uq.reference.store import waiting_note
from ase_uq.structures.electronic_state import charge_and_multiplicity, is_molecule
from ase_uq.structures.vacuum import filled_axes
from ase_uq.workflows.building.findings import tested_on_later_labels
from ase_uq.workflows.building.policy import BuildPolicy
from ase_uq.workflows.building.result import Build

MORE_LABELS = "Run it again with a larger max_labels (--max-labels)"


def summarise(policy: BuildPolicy, waiting: Sequence[Atoms]) -> Build:
    """Return the result of a build as it stands, where these jobs are ``waiting`` for the user."""
    run = policy.run
    labels, seconds = _cost(policy)
    unfinished = Build(None, False, "", labels, run.folder.path, reference_seconds=seconds)
    if waiting:
        return replace(unfinished, reason=waiting_note(waiting), waiting=list(waiting))
    if policy.ending is None:
        store = run.folder.store
        reason = (
            f"too few held-out labels are usable to test the bars, since {len(store.failures)} "
            f"jobs failed and {len(store.held_back)} labels are held back; see {store.path}"
        )
        return replace(unfinished, reason=reason)
    calculator = UncertainCalculator.of(run.model.model)
    evaluation = tested_on_later_labels(calculator, policy.held_out, run.needed)
    faults = _faults(policy, evaluation)
    facts = _conditions(policy) | _errors(policy, evaluation) | _reference(policy, labels, seconds)
    tolerance = policy.conditions.tolerance
    passed = f"no held-out force is off by {tolerance:g} eV/Å, and the guarded run finished"
    return replace(
        unfinished,
        calculator=calculator,
        converged=not faults,
        reason=f"{'; '.join(faults)}. {_advice(policy)}" if faults else passed,
        evaluation=evaluation,
        mesh_noise=policy.mesh_noise,
        facts=facts,
    )


def _cost(policy: BuildPolicy) -> tuple[int, float | None]:
    """Return how many jobs have run, and their seconds if all of them were timed."""
    store = policy.run.folder.store
    numbers = store.all_labels.keys() | store.failures.keys()
    folders = [store.job_path(store.jobs[number]) for number in numbers]
    checks = list((store.path / CHECK_FOLDER).glob("*"))
    results = [stored_result(folder) for folder in folders + checks]
    times = [result.seconds for result in results if result and result.seconds is not None]
    is_timed = len(times) >= len(store.all_labels) > 0
    return len(results), sum(times) if is_timed else None


def _faults(policy: BuildPolicy, evaluation: Evaluation) -> list[str]:
    """Return the ways in which the model has failed its check."""
    assert policy.ending is not None
    tolerance = policy.conditions.tolerance
    faults = [f"in the guarded run, {objection}" for objection in policy.ending.objections]
    if policy.largest_error > tolerance:
        faults.append(
            f"a held-out force is off by {policy.largest_error:.2g} eV/Å, which is over the "
            f"tolerance of {tolerance:g}"
        )
    if policy.is_under_noise and policy.mesh_noise:
        faults.append(
            f"the tolerance is under the reference's own noise, since a denser k-mesh changes a "
            f"force by {policy.mesh_noise.largest_force:.2g} eV/Å"
        )
    if evaluation.forces and evaluation.forces.bar.high < 1 - 2 * evaluation.alpha:
        faults.append(f"the bars cover only {evaluation.forces.bar.coverage:.0%} of the forces")
    return faults


def _advice(policy: BuildPolicy) -> str:
    if policy.is_under_noise:
        return "Use more k-points in a new folder, or a wider tolerance"
    if not policy.room:
        return MORE_LABELS
    return "More labels of this kind will not help. Try a wider tolerance, or larger cells"


def _conditions(policy: BuildPolicy) -> dict[str, str]:
    """Return the lines that say what the model holds for."""
    atoms = policy.atoms
    conditions = policy.conditions
    is_free = is_molecule(atoms)
    system = atoms.get_chemical_formula(empirical=not is_free)
    for name, value in charge_and_multiplicity(atoms).items():
        system += f", {name} {value:g}"
    where = f"{conditions.temperature:g} K" if is_free else str(conditions)
    if filled_axes(atoms).all() and not is_free:
        volumes = [job.atoms.get_volume() / len(job.atoms) for job in policy.held_out]
        where += f", with about {np.median(volumes):.3g} Å³ for each atom"
    assert policy.ending is not None
    outcome = "was stopped" if policy.ending.objections else "finished"
    return {
        "holds for": f"{system} up to {where}",
        "not tried": "other phases, defects, surfaces and reactions. Keep the guard on for those",
        "guarded run": f"{len(policy.large_cell)} atoms for {policy.large_steps:,} steps, at a "
        f"tolerance of {conditions.tolerance:g} eV/Å: it {outcome}",
    }


def _errors(policy: BuildPolicy, evaluation: Evaluation) -> dict[str, str]:
    """Return the lines on the model's errors and bars."""
    largest_cell = max(len(job.atoms) for job in policy.held_out)
    facts = {
        "tested on": f"{evaluation.structures} frames of fresh runs, of up to {largest_cell} "
        f"atoms, with bars from {evaluation.calibration_structures} others"
    }
    for name, quantity in evaluation.quantities.items():
        facts[name] = (
            f"MAE {1e3 * quantity.mae:.1f} {evaluation.unit(name)}; the "
            f"{1 - evaluation.alpha:.0%} bars cover {quantity.bar.coverage:.0%} "
            f"(a constant bar: {quantity.constant_bar.coverage:.0%})"
        )
    stress = evaluation.errors["test"].stress_gpa
    if stress and not is_molecule(policy.atoms):
        facts["stress"] = f"MAE {stress.mae:.2g} GPa"
    facts["worst force"] = f"off by {policy.largest_error:.2g} eV/Å, on all held-out labels"
    facts["bars"] = f"an estimate, calibrated on all {len(policy.held_out)} held-out labels"
    return facts


def _reference(policy: BuildPolicy, labels: int, seconds: float | None) -> dict[str, str]:
    """Return the lines on the reference: its cost, its noise and its Pulay stress."""
    run = policy.run
    store = run.folder.store
    sizes = np.array([len(job.atoms) for job in store.labels.values()])
    cost = f"{labels} jobs of up to {sizes.max()} atoms, {len(run.training())} of them for training"
    if store.failures or store.held_back:
        cost += f"; {len(store.failures)} failed, and {len(store.held_back)} are held back"
    facts = {"labels": cost}
    if seconds is not None:
        facts["reference time"] = duration(seconds)
    if policy.mesh_noise:
        facts["k-mesh noise"] = f"{policy.mesh_noise}, from one label on a denser mesh"
    notes = run.model.calibration.caveats
    return facts | ({"note": ". Also, ".join(notes)} if notes else {})
