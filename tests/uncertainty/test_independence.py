"""Bars count what is independent: structures and runs, not atoms, frames or copies."""

import numpy as np
import pytest
from ase.calculators.emt import EMT
from helpers import SEED, labelled
from samples import alloys, off_by

from ase_uq import AseUqWarning, CalculatorPotential, InputError, UncertainCalculator, split
from ase_uq.uncertainty.conformal.quantile import hierarchical_quantile
from ase_uq.uncertainty.conformal.quantiles import Quantiles, Rules
from ase_uq.uncertainty.conformal.scores import CalibrationErrors


def test_copies_count_once(calc, alloy_sets):
    frames = alloy_sets[1][:20]
    turned = [own.repeat((1, 2, 1))[::-1] for own in frames]
    for atoms in turned:
        atoms.rotate(30, "x", rotate_cell=True)
    with pytest.raises(InputError, match=r"distinct .* at least 9, and there are 1"):
        calc.calibrate([frames[0]] * 40)
    copies = [labelled(atoms, EMT()) for atoms in turned]
    assert len(calc.calibrate(frames + frames + copies).calibration.errors) == 20


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda sets, i: sets[0][i].copy(), "copies of training"),
        (lambda sets, i: sets[0][i].repeat((1, 2, 1)), "copies of training"),
        (lambda sets, i: sets[1][0].copy(), "copies of each other"),
    ],
)
def test_near_copies_get_a_warning(calc, alloy_sets, make, words):
    frames = [make(alloy_sets, index) for index in range(20)]
    for index, atoms in enumerate(frames):
        atoms.rattle(0.001, seed=SEED + index)
    with pytest.warns(AseUqWarning, match=words):
        calc.calibrate([labelled(atoms, EMT()) for atoms in frames])


@pytest.mark.parametrize("count", [9, 14, 20])
def test_force_quantiles_cover_when_the_atoms_of_a_structure_err_together(count):
    rng = np.random.default_rng(SEED + count)
    owners = np.repeat(np.arange(count), 30)
    covered = []
    for _ in range(10_000):
        scores = rng.lognormal(size=(count + 1, 1)) * rng.uniform(0.9, 1.1, (count + 1, 30))
        covered.append(
            np.mean(scores[-1] <= hierarchical_quantile(scores[:-1].ravel(), owners, 0.1))
        )
    margin = 4 * np.std(covered) / np.sqrt(len(covered))
    assert 0.9 - margin < np.mean(covered) < 0.9 + 1 / (count + 1) + margin


def test_with_nine_structures_a_force_bar_covers_their_worst_atom(calc, alloy_sets):
    errors = calc.calibrate(alloy_sets[1][:9], scale="constant").calibration.errors
    assert calc.get_property("force_uncertainty", alloy_sets[2][0])[0] == errors.force_errors.max()


def test_nine_in_ten_atoms_are_covered_whatever_the_sizes_of_the_cells():
    """One cell in ten is large, and its errors are three times as large."""
    rng = np.random.default_rng(SEED)
    covered = 0
    atoms = 0
    for _ in range(400):
        large = rng.random(140) < 0.1
        owners = np.repeat(np.arange(140), np.where(large, 108, 4))
        scores = rng.lognormal(size=len(owners)) * np.where(large, 3, 1)[owners]
        known = owners < 80
        bar = hierarchical_quantile(scores[known], owners[known], 0.1)
        covered = covered + np.sum(scores[~known] <= bar)
        atoms = atoms + np.sum(~known)
    assert 0.9 < covered / atoms < 0.99


def force_factors(scores, numbers):
    """Return the factors by element, for scores and atomic numbers (runs, frames, atoms)."""
    runs, frames, atoms = scores.shape
    of_structures = np.ones(runs * frames)
    of_atoms = np.ones(scores.size)
    errors = CalibrationErrors(
        sizes=np.full(runs * frames, atoms),
        energy_errors=of_structures,
        energy_scales=of_structures,
        distances=of_structures,
        numbers=numbers.ravel(),
        force_errors=scores.ravel(),
        force_scales=of_atoms,
        atom_distances=of_atoms,
        stress_errors=of_structures,
        stress_scales=of_structures,
        units=np.repeat(np.arange(runs), frames),
    )
    return Quantiles(errors, Rules(0.1, 0.9, "atom", "per_atom"), np.ones(119, bool)).forces


@pytest.mark.parametrize("runs_with_gold", [1, 3, 10])
def test_an_element_of_few_runs_is_covered_in_a_new_run(runs_with_gold):
    """The errors of a run are alike, and the eleventh run is the new one."""
    rng = np.random.default_rng(SEED + runs_with_gold)
    covered = []
    numbers = np.full((10, 12, 4), 29)
    numbers[:runs_with_gold, :, 0] = 79
    for _ in range(800):
        scores = rng.lognormal(0, 0.5, (11, 1, 1)) * rng.lognormal(0, 0.25, (11, 12, 4))
        covered.append(np.mean(scores[10] <= force_factors(scores[:10], numbers)[79]))
    margin = 4 * np.std(covered) / np.sqrt(len(covered))
    assert 0.9 - margin < np.mean(covered) < 0.9 + 1 / 11 + margin


def test_the_pool_does_not_hide_large_errors_of_an_element_in_one_run():
    numbers = np.full((20, 12, 4), 29)
    numbers[0, :, 0] = 79
    factors = force_factors(np.where(numbers == 79, 5.0, 1.0), numbers)
    assert (factors[29], factors[79]) == (1, 5)


def in_runs(count, length):
    """Frames on which EMT errs by 1, 2, 3 ... meV an atom in each run, under the key ``series``."""
    runs = np.repeat(np.arange(count), length)
    frames = off_by(alloys(len(runs), 40), 1e-3 * (1 + runs))
    for run, atoms in zip(runs, frames, strict=True):
        atoms.info["series"] = int(run)
    return frames


def constant_bar(frames):
    calc = UncertainCalculator(CalculatorPotential(EMT()), scale="constant")
    calc.calibrate(frames, alloys(20, 41))
    return calc.get_property("uncertainty", frames[0]) / len(frames[0]), calc.calibration.caveats


def test_runs_count_in_the_quantile():
    frames = in_runs(10, 8)
    # Of 75 frames it is the 69th, and of 10 runs it is the worst.
    frames[-8:] = frames[-8:-5]
    assert constant_bar(frames) == (pytest.approx(0.009), [])
    (grouped,) = split(frames, (1.0,), group_by="series")
    assert constant_bar(grouped) == (pytest.approx(0.010), [])


def test_with_too_few_runs_the_bars_are_called_an_estimate():
    calibration, _ = split(in_runs(2, 15), (0.5, 0.5), group_by="series")
    bar, (caveat,) = constant_bar(calibration)
    assert 0.0009 < bar < 0.0021
    assert "1 of the 9 independent runs" in caveat
    assert "estimate" in caveat


def test_the_runs_are_stored(calc, tmp_path):
    frames = alloys(40, 42)
    for index, atoms in enumerate(frames):
        atoms.info["run"] = index // 10
    calc.calibrate(frames).save(tmp_path / "model.uq")
    again = UncertainCalculator.load(tmp_path / "model.uq")
    assert again.calibration.caveats == calc.calibration.caveats != []
    assert again.quantiles.energy == calc.quantiles.energy
