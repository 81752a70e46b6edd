"""PySCF as an oracle by name, held against finite differences and against PySCF called directly."""

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, molecule

from ase_uq.errors import InputError
from ase_uq.reference.inputs import pyscf as pyscf_module
from ase_uq.reference.labelling import Labelling
from ase_uq.reference.oracles import as_oracle
from ase_uq.reference.running import run_job

pyscf = pytest.importorskip("pyscf")


def diatomic(formula, length=1.0, **info):
    return Atoms(formula, [(0, 0, 0), length * np.array([0.6, 0.48, 0.64])], info=info)


@pytest.mark.parametrize(
    ("name", "atoms"),
    [
        ("pyscf:PBE/sto-3g", diatomic("OH", charge=-1)),
        ("PySCF:b3lyp/6-31G*", diatomic("HeH")),
        ("pyscf:hf/sto-3g", diatomic("OH")),
    ],
)
def test_forces_are_the_slope_of_the_energy(name, atoms):
    atoms.calc = as_oracle(name)()
    forces = atoms.get_forces()
    step = 1e-3
    energies = []
    for move in (step, -2 * step):
        atoms.positions[1, 0] += move
        energies.append(atoms.get_potential_energy())
    assert forces[1, 0] == pytest.approx((energies[1] - energies[0]) / (2 * step), abs=2e-4)
    assert abs(forces.sum(axis=0)).max() < 1e-7  # only so with the response of the grid


@pytest.mark.parametrize(
    ("info", "charge", "spin"),
    [({}, 0, 0), ({"charge": 1}, 1, 1), ({"multiplicity": 3}, 0, 2), ({"charge": -1}, -1, 1)],
)
def test_a_job_has_the_charge_and_spin_of_its_structure(tmp_path, info, charge, spin):
    water = molecule("H2O")
    water.info = info
    result = run_job(as_oracle("pyscf:hf/sto-3g"), water, tmp_path, None)
    atom = list(zip(water.symbols, water.positions, strict=True))
    direct = pyscf.M(atom=atom, basis="sto-3g", charge=charge, spin=spin, verbose=0).HF().kernel()
    assert result.labels["energy"] == pytest.approx(direct * units.Hartree, abs=1e-5)


def test_a_new_charge_is_a_new_calculation():
    atoms = diatomic("H2")
    atoms.calc = as_oracle("pyscf:hf/sto-3g")()
    neutral = atoms.get_potential_energy()
    atoms.info["charge"] = 1
    assert atoms.get_potential_energy() > neutral + 10


def test_a_heavy_element_gets_its_core_potential():
    atoms = diatomic("HI", 1.6)
    atoms.calc = as_oracle("pyscf:hf/def2-SVP")()
    direct = pyscf.M(atom="H 0 0 0; I 0 0 1.6", basis="def2-svp", ecp={"I": "def2-svp"}, verbose=0)
    assert atoms.get_potential_energy() == pytest.approx(direct.HF().kernel() * units.Hartree)


def test_an_unconverged_scf_is_a_failed_job(tmp_path, monkeypatch):
    monkeypatch.setattr(pyscf_module, "MAX_CYCLES", 1)
    result = run_job(as_oracle("pyscf:hf/6-31g"), molecule("H2O"), tmp_path, None)
    assert result.labels is None
    assert "did not converge" in result.cause


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("pyscf:pbe", "a functional and a basis set"),
        ("pyscf:pbee/sto-3g", "functional 'pbee'"),
        ("pyscf:mp2/sto-3g", "functional 'mp2'"),
        ("pyscf:b2plyp/sto-3g", "b2plyp"),
        ("pyscf:mgga_x_tb09/sto-3g", "no energy"),
        ("pyscf:pbe/def3-svp", "basis set 'def3-svp'"),
        ("pyscf:pbe/gth-dzvp", "needs a pseudopotential"),
    ],
)
def test_a_bad_name_is_refused_at_once(name, cause):
    with pytest.raises(InputError, match=cause):
        as_oracle(name)


@pytest.mark.parametrize(
    ("atoms", "cause"),
    [
        (bulk("Si"), "molecules only"),
        (diatomic("AuH"), "no functions for Au"),
        (diatomic("OH", multiplicity=1), "cannot have multiplicity 1"),
        (diatomic("H2", charge=0.5), "charge 0.5"),
        (Atoms("H2", [(0, 0, 0), (0, 0, 3)], magmoms=[1, -1]), "broken-symmetry"),
    ],
)
def test_a_structure_that_is_not_covered_is_refused_before_any_job(atoms, cause):
    with pytest.raises(InputError, match=cause):
        Labelling("pyscf:pbe/6-31g").check_covers(atoms)


def test_the_name_is_not_taken_for_a_function():
    assert not as_oracle("pyscf:pbe/sto-3g").is_imported


def test_a_dispersion_correction_names_the_package_that_it_needs(monkeypatch):
    monkeypatch.setattr(pyscf_module, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install pyscf-dispersion"):
        as_oracle("pyscf:b3lyp-d3bj/sto-3g")
