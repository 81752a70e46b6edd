"""From a few labels to a fast student, whose bars are on the gap to the real labels."""

import json
import shutil

import ase.io
import numpy as np
import pytest
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.calculators.mixing import LinearCombinationCalculator
from chance import least_coverage
from helpers import SEED, force_mae, labelled

from ase_uq import CalculatorPotential, GMPPotential, UncertainCalculator, evaluate
from ase_uq.cli import main
from ase_uq.data.example import Example
from ase_uq.learning.distillation import cells, student
from ase_uq.learning.distillation.growing import Grower
from ase_uq.learning.distillation.held_out import chosen_folds, held_out_errors
from ase_uq.potentials.base import CrossValidationResiduals, Prediction
from ase_uq.structures.identity import structure_keys
from ase_uq.structures.neighbors import all_pairs


def reference():
    """Not quite EMT, which is the base."""
    extra = LennardJones(sigma=2.3, epsilon=0.01, rc=4.5, smooth=True)
    return LinearCombinationCalculator([EMT(), extra], [1.0, 1.0])


def rattled(atoms, count, seed, size=0.05):
    rng = np.random.default_rng(SEED + seed)
    frames = [atoms.copy() for _ in range(count)]
    for own in frames:
        own.rattle(size, rng=rng)
    return [labelled(own, reference()) for own in frames]


CRYSTAL = bulk("Cu", cubic=True) * (2, 1, 1)
LINE = ["train", "few.traj", "--student", "-o", "student.uq", "--json", "--seed", str(SEED)]


@pytest.fixture
def few(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ase.io.write("few.traj", frames := rattled(CRYSTAL, 24, 0))
    return frames


@pytest.mark.slow
def test_one_command_gives_a_student_that_knows_more_than_its_labels(few, capsys):
    assert main([*LINE, "--base", "emt", "--max-steps", "200"]) == 0
    results = json.loads(capsys.readouterr().out)
    calc = UncertainCalculator.load("student.uq")
    assert type(calc.potential) is GMPPotential  # as LAMMPS needs
    assert results["model_labelled"] > 50
    assert results["reference_structures"] == 24  # grown structures make nothing familiar
    slab = fcc111("Cu", (2, 2, 4), vacuum=6, periodic=True)
    far = rattled(slab, 3, 1, 0.1) + rattled(CRYSTAL, 3, 2, 0.2) + rattled((CRYSTAL * 2)[1:], 1, 3)
    own = GMPPotential(seed=SEED).fit(few, max_steps=200)
    assert force_mae(calc.potential, far) < force_mae(own, far)
    for frames in (rattled(CRYSTAL, 40, 4), far):
        found = evaluate(calc, frames)
        covered = min(found.energy.bar.coverage, found.forces.bar.coverage)
        assert covered >= least_coverage(results["calibration_structures"], len(frames))
    near = evaluate(calc, rattled(CRYSTAL, 10, 5)).forces.bar.mean_width
    assert near < np.linalg.norm(few[0].get_forces(), axis=1).mean()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_near_its_labels_a_student_is_better_than_a_teacher_that_is_too_soft():
    frames = rattled(CRYSTAL, 15, 0)
    test = rattled(CRYSTAL, 10, 1)
    teacher = CalculatorPotential(LinearCombinationCalculator([reference()], [0.7]))
    errors = [-0.3 * np.array([a.get_potential_energy() for a in frames])]
    errors += [-0.3 * np.vstack([a.get_forces() for a in frames]), np.full((15, 6), np.nan)]
    teacher.held_out = CrossValidationResiduals(
        structure_keys(frames), np.zeros(15, int), *errors, np.full(15, 8)
    )
    own = GMPPotential(seed=SEED)
    grown = student.teach(own, teacher, frames, scores=6, max_steps=200)
    assert force_mae(own, test) < 0.5 * force_mae(teacher, test)
    # The finish saw the real structures alone, and must not make the others count as too far out.
    model = own.model
    pairs = all_pairs(grown, own.descriptor.cutoff)
    energies = model.forward(np.concatenate([a.numbers for a in grown]), pairs).energies
    assert energies.max() <= model.ranges[29, 1] + 1e-9


def test_the_teacher_outlasts_an_interruption_and_is_not_fitted_again(few, monkeypatch, capsys):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(student._Distillation, "label", interrupted)
        assert main([*LINE, "--base", "emt", "--max-steps", "5"]) == 130
    assert "--base student-teacher.uq" in capsys.readouterr().err
    assert main([*LINE, "--base", "emt"]) == 1
    assert "go on from it with --base student-teacher.uq" in capsys.readouterr().err

    shutil.move("student-teacher.uq", "kept.uq")
    again = [*LINE, "--base", "kept.uq", "--calculator", "emt", "--max-steps", "30"]
    assert main(again) == 0
    assert json.loads(capsys.readouterr().out)["teacher"] == "kept.uq"
    assert UncertainCalculator.load("student.uq").calibrated
    ase.io.write("few.traj", few[:20])
    assert main([*again, "--force"]) == 1
    assert "too narrow" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ([], "needs --base"),
        (["--base", "emt", "--alpha", "0.01"], "99"),
        (["--base", "emt", "--scale", "learned"], "no --scale learned"),
        (["--base", "emt", "--backend", "ibuq"], "no --backend"),
    ],
)
def test_what_cannot_work_is_refused_before_any_fit(few, tmp_path, capsys, more, cause):
    assert main([*LINE, *more]) == 1
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.glob("*.uq"))


def test_a_student_that_copies_its_teacher_has_the_teachers_held_out_error():
    """The teacher has learned the labels by heart, so the student's plain error is zero."""
    forces = np.random.default_rng(SEED).normal(size=(60, 3))
    sizes = np.full(30, 2)
    held = CrossValidationResiduals(
        np.arange(30), np.arange(30) % 5 - 1, np.ones(30), forces, np.ones((30, 6)), sizes
    )
    folds = chosen_folds(held, 9, np.random.default_rng(SEED))
    assert (folds >= 0).sum() >= 9
    assert (folds[held.folds < 0] < 0).all()
    label = Example(None, 5.0, np.ones((2, 3)), None)
    exact = Prediction(5.0, None, np.ones((2, 3)))
    first, second = np.flatnonzero(folds >= 0)[:2].tolist()
    cancelling = Prediction(4.0, None, np.ones((2, 3)))
    own = held_out_errors(
        held, folds, {first: (label, exact, exact), second: (label, cancelling, exact)}
    )
    assert abs(own.energies[[first, second]]).tolist() == [1, 1]
    np.testing.assert_array_equal(own.forces[2 * first], forces[2 * first])
    assert np.isnan(own.stresses).all()


def test_a_warm_supercell_folds_to_its_unit_and_a_random_alloy_does_not():
    atoms = bulk("NaCl", "rocksalt", a=5.6, cubic=True) * (3, 2, 1)
    atoms.rattle(0.08, seed=SEED)
    unit = cells.folded(atoms, 2.8)
    assert unit.get_chemical_formula() == "Cl4Na4"
    np.testing.assert_allclose(unit.cell.lengths(), 5.6)
    atoms.symbols[0] = "K"
    assert len(cells.folded(atoms, 2.8)) == len(atoms)


@pytest.mark.parametrize("start", [bulk("Cu", cubic=True) * 2, molecule("H2O")], ids=len)
def test_grown_structures_are_sound_and_only_solids_are_cut(start):
    grower = Grower([start], CalculatorPotential(EMT()), np.random.default_rng(SEED))
    grown = [own[1] for _ in range(8) if (own := grower.draw())]
    assert len(grown) > 3
    shortest = np.sort(start.get_all_distances(mic=True))[:, 1].min()
    for atoms in grown:
        assert np.sort(atoms.get_all_distances(mic=True))[:, 1].min() > 0.7 * shortest
        assert start.pbc.any() or len(atoms) == len(start)
