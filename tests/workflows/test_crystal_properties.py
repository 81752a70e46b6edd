"""`crystal_properties` and its command, against the same quantities computed with EMT."""

import json
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.stress import voigt_6_to_full_3x3_strain
from helpers import SEED
from unkind import UnkindOracle, hand_in, results_of_waiting

from ase_uq import AseUqWarning, InputError, crystal_properties
from ase_uq.cli import main
from ase_uq.observables.crystal import Crystal


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stiffness_by_emt(atoms):
    """Return the whole Voigt matrix in GPa, for a crystal whose atoms stay on their sites."""
    columns = []
    for strain in 0.003 * np.eye(6):
        stresses = []
        for sign in (1, -1):
            strained = atoms.copy()
            strained.set_cell(atoms.cell @ voigt_6_to_full_3x3_strain(sign * strain), True)
            stresses.append(EMT().get_stress(strained))
        columns.append((stresses[0] - stresses[1]) / 0.006 / units.GPa)
    return np.transpose(columns)


def test_the_rows_that_are_asked_for_come_from_the_reference(calc, copper_by_emt):
    rows = ["shear modulus", "bulk modulus"]
    oracle = UnkindOracle(sort=True, turn=True, seed=SEED)
    table = crystal_properties(calc, bulk("Cu", a=3.7), oracle=oracle, rows=rows)
    assert list(table) == rows
    assert table.converged
    matrix = stiffness_by_emt(bulk("Cu", a=copper_by_emt["a"], cubic=True))
    tetragonal = (matrix[0, 0] - matrix[0, 1]) / 2
    voigt = (2 * tetragonal + 3 * matrix[3, 3]) / 5
    reuss = 5 / (2 / tetragonal + 3 / matrix[3, 3])
    assert table["shear modulus"].value == pytest.approx((voigt + reuss) / 2, abs=3)
    assert table["bulk modulus"].value == pytest.approx(copper_by_emt["modulus"], abs=3)
    again = crystal_properties(calc, bulk("Cu", a=3.7), oracle=oracle, rows=rows)
    assert again.labels == table.labels == oracle.calls


def test_the_independent_constants_fix_the_whole_matrix():
    atoms = bulk("Cu", a=3.8, cubic=True)
    atoms.symbols[[1, 2]] = "Au"
    crystal = Crystal.of(atoms)
    crystal = crystal.at(crystal.relaxed(EMT()))
    matrix = crystal.stiffness(crystal.elastic(EMT()))
    np.testing.assert_allclose(matrix, stiffness_by_emt(crystal.atoms), atol=2)


def test_without_an_oracle_the_values_are_the_models(calc):
    table = crystal_properties(calc, bulk("Cu", a=3.7), rows=["a"])
    (a,) = Crystal.of(bulk("Cu", a=3.7)).lattice(calc)
    assert table["a"].value == pytest.approx(a, abs=1e-3)
    assert table.labels == 0
    assert not list(Path().iterdir())
    with pytest.raises(InputError, match=r"rows must be among 'a', 'C11'.*Young"):
        crystal_properties(calc, bulk("Cu"), rows=["Young"])


@pytest.mark.slow
def test_results_by_hand_in_any_order_and_a_run_that_remembers(model_path, copper_by_emt, capsys):
    def table(options):
        assert main(f"properties {model_path} Cu.cif --json {options}".split()) == 0
        return json.loads(capsys.readouterr().out)["properties"]

    bulk("Cu", a=3.7).write("Cu.cif")
    rows = table("--propose --format vasp --max-atoms 40")
    done = set()
    while not all(row["converged"] for row in rows.values()):
        results = results_of_waiting("Cu-properties", done)
        assert results
        (batch,) = hand_in(results[::-1], SEED, shuffle=False, turn=False, late=0)
        ase.io.write("results.extxyz", batch)
        rows = table("--add-labels results.extxyz")
    assert {path.suffix for path in done} == {".vasp"}
    matrix = stiffness_by_emt(bulk("Cu", a=copper_by_emt["a"], cubic=True))
    assert rows["C44"]["value"] == pytest.approx(matrix[3, 3], abs=3)
    assert rows["vacancy"]["value"] == pytest.approx(copper_by_emt["vacancy"], abs=0.02)


class AstrayOnTheVacancy(EMT):
    def calculate(self, atoms, *arguments):
        super().calculate(atoms, *arguments)
        for name in ("energy", "free_energy"):
            self.results[name] += 50 * (len(atoms) == 31)


def test_a_vacancy_whose_label_is_far_off_is_not_converged(calc):
    options = {"oracle": AstrayOnTheVacancy, "rows": ["a", "vacancy"], "max_atoms": 40}
    with pytest.warns(AseUqWarning, match="held back"):
        table = crystal_properties(calc, bulk("Cu", a=3.7), **options)
    assert not table["vacancy"].converged
    assert "held back" in table["vacancy"].reason
    assert table["vacancy"].value < 3
