"""`crystal_properties` and its command, against the same quantities computed with EMT."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, make_supercell
from ase.calculators.emt import EMT
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS
from ase.stress import voigt_6_to_full_3x3_strain
from helpers import SEED
from scipy.optimize import brentq
from unkind import UnkindOracle, hand_in, results_of_waiting

from ase_uq import AseUqError, AseUqWarning, InputError, crystal_properties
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


def lattice_by(calculator, atoms):
    atoms = atoms.copy()
    atoms.calc = calculator
    BFGS(FrechetCellFilter(atoms), logfile=None).run(1e-5)
    return atoms.cell.lengths()


def test_a_model_that_lacks_an_element_still_gives_the_references_lattice(calc):
    atoms = Atoms("CuAu", [(0, 0, 0), (1.4, 1.4, 1.8)], cell=[2.8, 2.8, 3.6], pbc=True)
    table = crystal_properties(calc, atoms, oracle="emt", rows=["a", "c"])
    assert table.converged
    a, _, c = lattice_by(EMT(), atoms)
    assert (table["a"].value, table["c"].value) == pytest.approx((a, c), abs=0.002)


def test_the_lattice_is_where_the_printed_stress_vanishes(calc):
    oracle = UnkindOracle(pulay=2.0)
    with pytest.warns(AseUqWarning, match="higher cutoff"):
        table = crystal_properties(calc, bulk("Cu"), oracle=oracle, rows=["a", "bulk modulus"])
    assert table.converged
    a = brentq(lambda a: oracle.plain().get_stress(bulk("Cu", a=a))[0], 3.4, 3.8)
    assert table["a"].value == pytest.approx(a, abs=0.002)
    assert "+2 GPa from the slope" in str(table)


def test_a_k_mesh_cancels_in_the_vacancy_and_is_named_for_a_surface(calc, copper_by_emt):
    class Meshed(EMT):
        """Its error for each atom depends on the cell alone, as that of a k-mesh does."""

        def calculate(self, atoms, *arguments):
            super().calculate(atoms, *arguments)
            error = 0.01 * np.round(atoms.cell.lengths().max() / 3.6)
            for name in ("energy", "free_energy"):
                self.results[name] += len(atoms) * error

    rows = ["vacancy", "surface (111)"]
    table = crystal_properties(calc, bulk("Cu"), oracle=Meshed, rows=rows, max_atoms=40)
    assert table["vacancy"].converged
    assert table["vacancy"].value == pytest.approx(copper_by_emt["vacancy"], abs=0.02)
    assert not table["surface (111)"].converged
    assert "denser k-mesh" in table["surface (111)"].reason


@pytest.mark.parametrize("name", ["film-vacuum-12.vasp", "film-vacuum-24.vasp"])
def test_a_film_is_refused(calc, cases, name):
    film = ase.io.read(cases / name)
    skewed = make_supercell(film, [[1, 0, 1], [0, 1, 2], [0, 0, 1]])
    for atoms in (film, skewed):
        with pytest.raises(InputError, match="no bulk crystal"):
            crystal_properties(calc, atoms, oracle="emt")
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", ["graphite.vasp", "mos2.vasp"])
def test_a_layered_crystal_is_no_film(cases, name):
    assert Crystal.of(ase.io.read(cases / name)).lattice_names == ["a", "c"]


def test_moments_that_nearly_agree_keep_the_symmetry_and_opposite_ones_do_not(calc, cases):
    nickel = ase.io.read(cases / "nickel-uneven-moments.extxyz")
    table = crystal_properties(calc, nickel, oracle="emt", rows=["C11"])
    assert table.space_group == "Fm-3m"
    cube = bulk("Ni", a=lattice_by(EMT(), bulk("Ni", cubic=True))[0], cubic=True)
    assert table["C11"].value == pytest.approx(stiffness_by_emt(cube)[0, 0], abs=3)
    cube.set_initial_magnetic_moments([0.6, 0.6, -0.6, -0.6])
    assert Crystal.of(cube).symbol == "P4/mmm"


def test_an_unstable_crystal_is_named(calc, cases):
    atoms = ase.io.read(cases / "bcc-copper.vasp")
    rows = ["C11", "C12", "shear modulus"]
    with pytest.warns(AseUqWarning, match="elastically unstable"):
        table = crystal_properties(calc, atoms, oracle="emt", rows=rows)
    assert table["C11"].value < table["C12"].value
    assert table["shear modulus"].uncertainty == np.inf
    assert "elastically unstable" in table.notes[0]


def test_bars_whose_coverage_was_never_measured_claim_none(known_errors):
    table = crystal_properties(known_errors(np.full(20, 0.01)), bulk("Cu"), max_atoms=40)
    for name, row in table.items():
        assert ("90%" in str(row)) == name.startswith(("vacancy", "surface")), name
    assert "a; C11; C12; C44; bulk modulus; shear modulus are rough guides" in str(table)


class Spoilt(EMT):
    """Its stress is multiplied by a factor, in the strained cells that are stretched along x."""

    def __init__(self, factor, everywhere):
        super().__init__()
        self.factor = factor
        self.everywhere = everywhere

    def calculate(self, atoms, *arguments):
        super().calculate(atoms, *arguments)
        lengths = atoms.cell.lengths()
        if self.everywhere or lengths[0] > 1.003 * lengths[1]:
            self.results["stress"] = self.factor * self.results["stress"]


@pytest.mark.filterwarnings("ignore::ase_uq.AseUqWarning")
@pytest.mark.parametrize(
    ("factor", "everywhere"),
    [(160.2, False), (10, False), (-1, False), (0, False), (-1, True), (0, True)],
)
def test_a_wrong_stress_gives_no_converged_constants(calc, copper_by_emt, factor, everywhere):
    oracle = partial(Spoilt, factor, everywhere)
    with suppress(AseUqError):  # a whole batch that is held back ends the call
        table = crystal_properties(
            calc, bulk("Cu", a=copper_by_emt["a"]), oracle=oracle, rows=["C11"], max_labels=12
        )
        assert not table.converged
    assert json.loads(Path("ase-uq-properties/held-back.json").read_bytes())


def test_without_an_oracle_an_unknown_element_is_refused_at_once(calc):
    with pytest.raises(InputError, match=r"does not know C,.*Give an oracle"):
        crystal_properties(calc, bulk("C"))


@pytest.mark.parametrize("oracle", [None, "emt"])
def test_the_table_follows_the_symmetry_that_relaxing_gives(calc, copper_by_emt, oracle):
    stretched = bulk("Cu", a=3.6, cubic=True)
    stretched.set_cell([3.55, 3.55, 3.7], scale_atoms=True)
    rows = ["a", "c", "C11"]
    with pytest.warns(AseUqWarning, match="changed the symmetry from I4/mmm.* to Fm-3m"):
        table = crystal_properties(calc, stretched, oracle=oracle, rows=rows)
    assert table.space_group == "Fm-3m"
    assert any("changed the symmetry" in note for note in table.notes)
    assert table["c"].reason == "relaxing changed the symmetry"
    cubic = crystal_properties(calc, bulk("Cu", a=3.6), oracle=oracle, rows=["a", "C11"])
    assert table["a"].value == pytest.approx(cubic["a"].value, abs=0.004)
    assert table["C11"].value == pytest.approx(cubic["C11"].value, abs=6)
    if oracle:
        assert table["a"].value == pytest.approx(copper_by_emt["a"], abs=0.002)


def test_magnetic_order_keeps_a_cubic_lattice_tetragonal(calc):
    atoms = bulk("Cu", a=3.6, cubic=True)
    atoms.set_initial_magnetic_moments([1, 1, -1, -1])
    table = crystal_properties(calc, atoms, rows=["a", "c", "C33", "C66"])
    assert table.space_group == "P4/mmm"
    assert table["c"].value == pytest.approx(2**0.5 * table["a"].value, abs=0.002)
    assert np.isfinite([table["C33"].value, table["C66"].value]).all()
    assert not table.caveats


def test_a_surface_with_too_many_atoms_leaves_the_other_rows(calc, tmp_path):
    rows = ["a", "surface (110)"]
    table = crystal_properties(
        calc, bulk("Cu"), oracle="emt", rows=rows, max_atoms=8, directory=tmp_path / "run"
    )
    assert table["a"].converged
    assert not table["surface (110)"].converged
    assert "--max-atoms" in table["surface (110)"].reason
