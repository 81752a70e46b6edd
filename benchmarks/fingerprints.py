"""A short digest of the seeded result of each workflow, to compare before and after a change.

    python fingerprints.py [NAME ...]

A change that is meant to alter no behaviour must print the same lines on the same machine.
"""

from __future__ import annotations

import hashlib
import sys
import tempfile
import warnings
from contextlib import chdir
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.mep import NEB

import ase_uq
from ase_uq import ActiveLearner, UncertainCalculator
from ase_uq.dynamics import Thermostat

TESTS = Path(__file__).resolve().parents[1] / "tests"
BRIEF = {"max_steps": 10}


def alloys(count: int, seed: int) -> list[Atoms]:
    """Return rattled and strained cells of copper with some silver, labelled by EMT."""
    rng = np.random.default_rng(seed)
    frames = []
    for _ in range(count):
        atoms = bulk("Cu", a=3.65, cubic=True).repeat((2, 1, 1))
        atoms.symbols[rng.permutation(8)[: rng.integers(3)]] = "Ag"
        atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, 0.02, (3, 3))), scale_atoms=True)
        atoms.rattle(rng.uniform(0.03, 0.15), rng=rng)
        calculator = EMT()
        calculator.get_stress(atoms)
        labels = {name: calculator.results[name] for name in ("energy", "forces", "stress")}
        atoms.calc = SinglePointCalculator(atoms, **labels)
        frames.append(atoms)
    return frames


def model() -> UncertainCalculator:
    return UncertainCalculator.load(TESTS / "fixtures" / "inputs-3" / "model.uq")


def start() -> Atoms:
    return ase.io.read(TESTS / "fixtures" / "inputs-3" / "frames.traj", 0).copy()


def predictions(calculator: UncertainCalculator, frames: list[Atoms]) -> list[Any]:
    names = ("energy", "forces", "uncertainty", "force_uncertainty", "novelty")
    return [getattr(result, name) for result in calculator.predict(frames) for name in names]


def labels(learner: ActiveLearner) -> list[Any]:
    return [atoms.positions for atoms in learner.labelled]


def stored_models() -> list[Any]:
    values = []
    for path in sorted(TESTS.glob("fixtures/models-*/*.uq")):
        if path.stem not in ("wrapped", "corrected"):  # those need their calculator
            frames = ase.io.read(path.with_name("structures.traj"), ":")
            values += predictions(UncertainCalculator.load(path), frames)
    return values


def training() -> list[Any]:
    values = []
    for backend in ("gmp", "ibuq", "dropout", "ensemble"):
        trained = ase_uq.train(alloys(40, 0), backend=backend, max_steps=12)
        values += [*predictions(trained.calculator, alloys(2, 1)), trained.evaluation.summary()]
    return values


def correcting() -> list[Any]:
    potential = ase_uq.CorrectedPotential(model().potential).fit(alloys(12, 2), max_steps=8)
    return predictions(UncertainCalculator(potential).calibrate(alloys(12, 2)), alloys(2, 1))


def wrapping() -> list[Any]:
    calculator = UncertainCalculator(ase_uq.CalculatorPotential(model()))
    return predictions(calculator.calibrate(alloys(24, 3)), alloys(2, 1))


def pool() -> list[Any]:
    data = {"training": alloys(12, 0), "calibration": alloys(12, 1)}
    learner = ActiveLearner(oracle="emt", fit_options=BRIEF, **data)
    learner.learn_from_pool(alloys(30, 2), rounds=2, batch_size=6)
    return labels(learner) + predictions(learner.calculator, alloys(2, 3))


def learning_in_md() -> list[Any]:
    learner = ActiveLearner(oracle="emt", fit_options=BRIEF)
    options = {"steps": 60, "max_labels": 30, "audit_rate": 0.05}
    summary = learner.learn_from_md(Thermostat(900), start(), **options)
    return [*labels(learner), str(summary)]


def md() -> list[Any]:
    plain = ase_uq.run_md(model(), start().repeat(2), temperature=600, steps=40, pressure=0.0)
    options = {"oracle": "emt", "max_atoms": 16, "max_labels": 24, "fit_options": BRIEF}
    hot = {"temperature": 5000, "timestep": 4, "tolerance": 0.3, "steps": 20}
    learned = ase_uq.run_md(model(), start().repeat(2), output="hot.traj", **hot, **options)
    bought = labels(ActiveLearner(directory="hot-labels"))
    return [plain.atoms.positions, plain.reason, learned.atoms.positions, *bought]


def searches() -> list[Any]:
    learner = ActiveLearner(oracle="emt")
    learner.relax(molecule("H2O"))
    learner.relax(start(), cell=True)
    crystal = bulk("Cu", cubic=True).repeat((2, 2, 1))
    images = [crystal[1:] for _ in range(5)]
    images[-1].positions[0] = crystal.positions[0]
    NEB(images, method="improvedtangent").interpolate()
    barrier = learner.neb(images).barrier
    return [barrier, *labels(learner)]


def properties() -> list[Any]:
    rows = ["a", "shear modulus", "vacancy", "surface (111)"]
    learned = ase_uq.crystal_properties(model(), bulk("Cu"), oracle="emt", rows=rows, max_atoms=40)
    plain = ase_uq.crystal_properties(model(), bulk("Cu"), rows=["a", "vacancy"], max_atoms=40)
    return [
        learned.labels,
        *([row.value, row.uncertainty] for row in (*learned.values(), *plain.values())),
    ]


def screening_and_audit() -> list[Any]:
    frames = [atoms.copy() for atoms in alloys(60, 4)]
    for atoms in frames:
        atoms.symbols = "Cu8"
    below = ase_uq.screen(model(), frames, below=1.0, oracle="emt", max_labels=20)
    lowest = ase_uq.screen(model(), frames, lowest=3, oracle="emt", directory="lowest")
    audited = ase_uq.audit(model(), frames, "emt", labels=12)
    difference = ase_uq.energy_difference(model(), frames[0], frames[1])
    selections = [below.selected, below.basis, lowest.selected, difference.uncertainty]
    return [*selections, str(audited), *predictions(audited.calculator, frames[:2])]


WORKFLOWS = (
    stored_models,
    training,
    correcting,
    wrapping,
    pool,
    learning_in_md,
    md,
    searches,
    properties,
    screening_and_audit,
)


def digest(values: list[Any]) -> str:
    content = hashlib.sha256()
    for value in values:
        content.update(value.encode() if isinstance(value, str) else np.array(value).tobytes())
    return content.hexdigest()[:12]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for workflow in WORKFLOWS:
        if workflow.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                print(workflow.__name__, digest(workflow()), flush=True)
