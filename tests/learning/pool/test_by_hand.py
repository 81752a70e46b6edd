"""Structures that are written out, and results that a person hands in."""

import json
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from helpers import labelled, with_labels
from oracles import name

from ase_uq import ActiveLearner, AseUqWarning, InputError
from ase_uq.cli import main
from ase_uq.reference.jobs import Job
from ase_uq.reference.matching import Matcher


def as_a_dft_code_would(atoms):
    """Sorted by element, wrapped, with few decimals and no keys."""
    atoms = atoms[np.argsort(-atoms.numbers)]
    atoms.translate(0.3)
    atoms.wrap()
    atoms.positions = atoms.positions.round(5)
    atoms.info = {}
    return labelled(atoms, EMT())


def test_results_come_back_in_any_order_some_missing_and_some_late(learner, gold_pool, tmp_path):
    proposed = learner().propose(gold_pool, 24)
    assert all(atoms.calc is None for atoms in proposed)
    np.testing.assert_allclose(
        ase.io.read(proposed[3].info["file"]).positions, proposed[3].positions, atol=1e-7
    )
    run = ActiveLearner(directory=tmp_path / "run")
    assert list(map(name, run.propose(gold_pool, 24))) == list(map(name, proposed))

    results = [as_a_dft_code_would(atoms) for atoms in proposed]
    summary = run.add_labels(results[:3:-1])
    assert (summary.labels, summary.rounds) == (20, 1)
    assert "4 proposed structures have none" in summary.reason
    for atoms in run.labelled:
        result = results[atoms.info["job"] - 1]
        assert atoms.get_potential_energy() == result.get_potential_energy()
        order = np.argsort(-atoms.numbers)
        np.testing.assert_allclose(atoms.get_forces()[order], result.get_forces(), atol=1e-10)
    assert np.isfinite(run.calculator.get_property("uncertainty", gold_pool[0]))

    assert run.add_labels(results[10:]).rounds == 1
    assert not set(map(name, run.propose(gold_pool, 24))) & set(map(name, proposed))
    assert run.add_labels(results).labels == 24
    assert run.history[-1]["training"] + run.history[-1]["calibration"] == 324


def test_bad_results_are_left_out_and_foreign_ones_refused(learner, gold_pool, tmp_path):
    run = learner()
    folder = tmp_path / "results"
    with pytest.raises(InputError, match="nothing has been proposed"):
        run.add_labels(gold_pool[:1])
    results = [as_a_dft_code_would(atoms) for atoms in run.propose(gold_pool[:100], 4)]
    with pytest.raises(InputError, match=r"result 4 .* none of the proposed"):
        run.add_labels([*results, gold_pool[200]])
    assert not run.labelled
    folder.mkdir()
    ase.io.write(folder / "a.extxyz", [with_labels(results[0], energy=np.nan), *results[1:3]])
    (folder / "vasprun.xml").write_text("<modeling><generator>")
    with pytest.warns(AseUqWarning, match="left out"):
        assert run.add_labels(folder).labels == 2
    assert "NaN" in run.failures[1]
    assert (run.add_labels(results[:1]).labels, run.failures) == (3, {})


def test_from_the_command_line_with_vasp_inputs(
    alloy_sets, gold_pool, tmp_path, monkeypatch, capsys
):
    def run(line):
        assert main([*line.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    ase.io.write("data.extxyz", alloy_sets[0][:40])
    ase.io.write("pool.extxyz", [atoms.copy() for atoms in gold_pool[:30]])
    run("train data.extxyz --max-steps 10 --save-split parts")
    start = "--model model.uq --training parts/training.traj --calibration parts/calibration.traj"
    files = run(f"learn run {start} --max-steps 10 --pool pool.extxyz --propose 6 --format vasp")[
        "files"
    ]
    ase.io.write("results.extxyz", [labelled(ase.io.read(file), EMT()) for file in files[1:]])
    results = run("learn run --add-labels results.extxyz")
    assert results["labels"] == 5
    assert Path(results["model"]).parent.name == "0001"


def test_tags_and_moments_return_to_the_atoms_that_had_them(learner, gold_pool):
    pool = [atoms.copy() for atoms in gold_pool[:4]]
    for atoms in pool:
        atoms.set_tags(range(8))
        atoms.set_initial_magnetic_moments([1, -1] * 4)
    run = learner()
    (proposed,) = run.propose(pool, 1)
    result = as_a_dft_code_would(proposed)
    del result.arrays["tags"], result.arrays["initial_magmoms"]
    run.add_labels([result])
    (stored,) = run.labelled
    assert stored.get_tags().tolist() == list(range(8))
    assert stored.get_initial_magnetic_moments().tolist() == [1, -1] * 4
    np.testing.assert_allclose(stored.get_forces(), EMT().get_forces(proposed), atol=1e-3)


def test_the_result_of_a_dropped_job_does_not_come_back(learner, gold_pool):
    results = [labelled(atoms, EMT()) for atoms in learner().propose(gold_pool, 4)]
    (run := learner()).add_labels(results)
    run.drop_labels([1])
    with pytest.warns(AseUqWarning, match="job 1, which was dropped"):
        run.add_labels(results)
    run.drop_labels([2])  # no round was left open
    assert [atoms.info["job"] for atoms in run.labelled] == [3, 4]


def test_results_are_matched_for_large_atoms_too():
    cells = [bulk("K", cubic=True).repeat(2) for _ in range(4)]
    for seed, atoms in enumerate(cells):
        atoms.rattle(0.1, seed)
    match = Matcher([Job(atoms, number=number) for number, atoms in enumerate(cells[:3])])
    assert [[job.number for job, _ in match(atoms)] for atoms in cells] == [[0], [1], [2], []]


def test_proposals_take_the_options_of_a_writer_and_any_text(learner, pool):
    for atoms in pool:
        atoms.info["note"] = "two\nlines"
    assert ase.io.read(learner().propose(pool, 1)[0].info["file"]).info["note"] == "two\nlines"
    options = {"pseudopotentials": {"Cu": "Cu.upf", "Ag": "Ag.upf"}}
    own = learner().propose(pool, 1, format="espresso-in", write_options=options)[0]
    assert "Cu.upf" in Path(own.info["file"]).read_text()
