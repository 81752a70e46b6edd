"""A screening's labels: whose they are, when they are bought, and what happens to bad ones."""

import json
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from helpers import SEED, labelled
from unkind import UnkindOracle, hand_in, results_of_waiting

from ase_uq import AseUqWarning, InputError, screen
from ase_uq.cli import main


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def candidates():
    rng = np.random.default_rng(SEED)
    frames = [bulk("Cu", a=3.62, cubic=True).repeat((2, 1, 1)) for _ in range(40)]
    for atoms in frames:
        atoms.rattle(rng.uniform(0.02, 0.12), rng=rng)
    return frames


@pytest.fixture(scope="module")
def energies(candidates):
    return np.array([EMT().get_potential_energy(atoms) for atoms in candidates])


def by_hand(calc, frames, **question):
    done = set()
    found = screen(calc, frames, **question)
    while found.waiting:
        for batch in hand_in(results_of_waiting(found.directory, done), SEED):
            found = screen(calc, frames, results=batch, **question)
    return found


def test_orderings_that_differ_only_far_away_each_get_their_own_result(calc):
    crystal = bulk("Cu", a=3.62, cubic=True).repeat(3)
    distances = crystal.get_distances(0, range(len(crystal)), mic=True).round(3)
    frames = []
    for distance in np.unique(distances[distances > 3.5])[:5]:
        frames.append(crystal.copy())
        frames[-1].symbols[[0, np.flatnonzero(distances == distance)[0]]] = "Ag"
    found = by_hand(calc, frames, lowest=5)
    for row in found.table:
        truth = EMT().get_potential_energy(frames[row["index"]])
        assert row["reference"] == pytest.approx(truth, abs=2e-6)
    assert len(found.table) == 5


def test_a_repeated_candidate_is_labelled_once(calc, candidates, energies):
    best = int(energies.argmin())
    frames = [*candidates[:8], candidates[best], candidates[best]]
    found = by_hand(calc, frames, lowest=2)
    assert [row["reference"] for row in found.table] == pytest.approx(
        [energies[best]] * 2, abs=1e-5
    )
    assert len(list(found.directory.glob("rounds/*/proposed/*"))) == found.labels < 10


def test_another_threshold_buys_no_label_again(calc, candidates, energies):
    oracle = UnkindOracle()
    for share in (0.3, 0.4, 0.2):
        threshold = float(np.quantile(energies, share))
        found = screen(calc, candidates, below=threshold, oracle=oracle, max_labels=16)
        assert found.selected
    assert len(set(oracle.asked)) == oracle.calls
    assert [path.name for path in Path().iterdir()] == ["ase-uq-screen"]


class Magnetic(EMT):
    """The moment of the first atom costs energy."""

    def calculate(self, atoms, *arguments):
        super().calculate(atoms, *arguments)
        for name in ("energy", "free_energy"):
            self.results[name] += atoms.get_initial_magnetic_moments()[0]


@pytest.mark.parametrize("directory", [None, "named"])
def test_other_moments_are_other_structures(calc, candidates, energies, directory):
    frames = [atoms.copy() for atoms in candidates[:6]]
    options = {"below": 100.0, "oracle": Magnetic, "directory": directory}
    screen(calc, frames, **options)
    for atoms in frames:
        atoms.set_initial_magnetic_moments([0.5] * 8)
    table = screen(calc, frames, **options).table
    assert [row["reference"] for row in table] == pytest.approx(np.sort(energies[:6]) + 0.5)


def test_a_passing_failure_is_retried(calc, candidates, energies):
    oracle = UnkindOracle(seed=SEED, jobs={1: "passing_failure", 2: "passing_failure"})
    with pytest.warns(AseUqWarning, match="2 of .* jobs failed"):
        found = screen(calc, candidates, lowest=3, oracle=oracle)
    assert found.selected == np.argsort(energies)[:3].tolist()
    assert None not in [row["reference"] for row in found.table]


def test_a_lasting_failure_counts_among_the_missed_and_can_be_retried(calc, candidates, energies):
    threshold = float(np.sort(energies)[10])
    broken = Path("broken").absolute()
    broken.touch()

    class Picky(EMT):
        def calculate(self, atoms, *arguments):
            if broken.exists() and atoms == candidates[energies.argmin()]:
                raise RuntimeError("no luck")
            super().calculate(atoms, *arguments)

    with pytest.warns(AseUqWarning, match="jobs failed"):
        found = screen(calc, candidates, below=threshold, oracle=Picky)
    assert "About 1 more may be under it" in found.basis
    assert f"1 jobs failed (candidate {energies.argmin()})" in found.basis
    assert main(["learn", str(found.directory), "--retry-failed", "--oracle", "emt"]) == 0
    found = screen(calc, candidates, below=threshold, oracle="emt")
    assert found.selected == np.argsort(energies)[:10].tolist()


def test_a_label_that_is_far_off_is_held_back(calc, candidates, energies):
    best = int(energies.argmin())

    class Astray(EMT):
        def calculate(self, atoms, *arguments):
            super().calculate(atoms, *arguments)
            if atoms == candidates[best]:
                self.results["energy"] = self.results["free_energy"] = energies[best] + 50

    with pytest.warns(AseUqWarning, match="held back"):
        found = screen(calc, candidates, lowest=3, oracle=Astray)
    assert best in found.selected
    assert found.basis.startswith("estimate")
    assert "held back" in found.basis


def test_a_budget_for_all_candidates_drops_no_label(calc, candidates, energies):
    oracle = UnkindOracle()
    threshold = float(np.sort(energies)[30])
    screen(calc, candidates, below=threshold, oracle=oracle, max_labels=24)
    found = screen(calc, candidates, below=threshold, oracle=oracle, max_labels=40)
    assert found.selected == np.argsort(energies)[:30].tolist()
    assert found.labels == oracle.calls == 40


def test_a_resume_keeps_the_budget_and_the_seed(calc, candidates, energies):
    oracle = UnkindOracle()
    question = {"below": float(np.median(energies)), "oracle": oracle}
    first = screen(calc, candidates, max_labels=12, seed=3, alpha=0.3, **question)
    assert screen(calc, candidates, **question).selected == first.selected
    assert oracle.calls == 12


def test_the_promise_is_never_rounded_down(calc):
    frames = [bulk("Cu", a=a) for a in np.linspace(3.5, 3.7, 400)]
    calc.set(alpha=0.025)
    found = screen(calc, frames, below=10.0, oracle="emt", max_labels=80)
    assert "at most 2.5% of the picks" in found.basis


def test_the_command_saves_the_selected_frames_of_one_level(
    model_path, candidates, energies, capsys
):
    frames = [labelled(atoms, EMT()) for atoms in candidates]
    for index, atoms in enumerate(frames):
        atoms.info["xc"] = "PBE" if index % 2 else "LDA"
    ase.io.write("mixed.extxyz", frames)
    line = f"screen {model_path} mixed.extxyz --theory PBE -o out.extxyz --json --force"
    assert main(f"{line} --lowest 3".split()) == 0
    expected = (1 + 2 * np.argsort(energies[1::2])[:3]).tolist()
    assert json.loads(capsys.readouterr().out)["selected"] == expected
    for index, saved in zip(expected, ase.io.read("out.extxyz", ":"), strict=True):
        np.testing.assert_allclose(saved.positions, candidates[index].positions, atol=1e-7)
    assert main(f"{line} --below -100".split()) == 0
    assert not Path("out.extxyz").read_text()


def test_cells_of_one_composition_are_ranked_for_each_atom(calc):
    fcc = bulk("Al", a=4.0, cubic=True)
    simple_cubic = bulk("Al", "sc", a=2.7).repeat(2)

    class Bound(EMT):
        def calculate(self, atoms, *arguments):
            super().calculate(atoms, *arguments)
            for name in ("energy", "free_energy"):
                self.results[name] -= 3.7 * len(atoms)

    found = screen(calc, [simple_cubic, fcc], lowest=1, oracle=Bound)
    assert found.selected == [1]
    assert "for one atom" in found.basis
    with pytest.raises(InputError, match="differ in composition"):
        screen(calc, [fcc, bulk("Cu", cubic=True)], lowest=1, oracle=Bound)
