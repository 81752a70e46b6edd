"""`melting_point`, and the parts with which it tells a crystal from its melt."""

import json
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111
from ase.constraints import FixAtoms
from ase.spacegroup import crystal
from helpers import SEED

from ase_uq import InputError, melting_point
from ase_uq.cli import main
from ase_uq.workflows.numbers.melting_cells import DensityWaves, SolidShare, half_cell

CRYSTALS = {
    "fcc": bulk("Cu"),
    "a supercell": bulk("Al", cubic=True).repeat((3, 1, 2)),
    "bcc": bulk("W"),
    "hcp": bulk("Mg"),
    "diamond": bulk("Si"),
    "rock salt": bulk("NaCl", "rocksalt", a=5.64),
    "fluorite": bulk("CaF2", "fluorite", a=5.46),
    "rhombohedral": bulk("Bi"),
    "triclinic": crystal("Ag", [(0, 0, 0)], spacegroup=2, cellpar=(2.8, 2.9, 3.1, 71, 80, 66)),
}


@pytest.fixture(autouse=True)
def in_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def partly_molten(half, solid_share, rng):
    """Two halves, in which the atoms beyond a height are in random places."""
    both = half.repeat((1, 1, 2))
    both.rattle(0.15, rng=rng)
    fractions = both.get_scaled_positions()
    is_liquid = fractions[:, 2] > solid_share
    fractions[is_liquid, :2] = rng.random((is_liquid.sum(), 2))
    both.set_scaled_positions(fractions)
    return both


@pytest.mark.parametrize("name", CRYSTALS)
def test_the_solid_share_of_any_lattice_is_measured(name):
    rng = np.random.default_rng(SEED)
    half = half_cell(CRYSTALS[name], 640)
    assert 200 < len(half) < 480
    assert half.get_volume() / len(half) == pytest.approx(
        CRYSTALS[name].get_volume() / len(CRYSTALS[name])
    )
    waves = DensityWaves.of(half)
    whole = partly_molten(half, 1, rng)
    share = SolidShare(waves, whole, waves.order(whole))
    found = [share.order(partly_molten(half, true, rng)) for true in (0, 0.4, 0.6, 1)]
    assert found == pytest.approx([0, 0.4, 0.6, 1], abs=0.12)


def test_the_gradient_of_the_solid_share_is_that_of_finite_differences():
    rng = np.random.default_rng(SEED)
    half = half_cell(CRYSTALS["rhombohedral"], 400)
    atoms = partly_molten(half, 0.5, rng)
    share = SolidShare(DensityWaves.of(half), atoms, 0.6)
    direction = rng.normal(size=atoms.positions.shape)
    ahead, behind = (atoms.copy() for _ in range(2))
    ahead.positions += 1e-6 * direction
    behind.positions -= 1e-6 * direction
    slope = (share.order(ahead) - share.order(behind)) / 2e-6
    assert np.vdot(share.with_gradient(atoms)[1], direction) == pytest.approx(slope, abs=1e-6)


def test_a_model_that_lacks_the_element_gives_no_number(model_path, capsys):
    bulk("Pt").write("pt.cif")
    assert main(f"melting-point {model_path} pt.cif --json".split()) == 0
    found = json.loads(capsys.readouterr().out)["temperature"]
    assert found["value"] is None
    assert "Pt" in found["basis"]
    assert "An oracle" in found["basis"]


@pytest.mark.slow
def test_a_model_of_the_cold_crystal_gives_no_number(calc):
    found = melting_point(calc, bulk("Cu"), cell_atoms=400, seed=SEED)
    assert np.isnan(found.temperature.value)
    assert "unknown" in str(found)
    found.save("out")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_oracle_gives_the_melting_point_of_direct_coexistence(calc):
    """benchmarks/direct_sampling.py gives EMT's copper 1240 K, by another method."""
    settings = {"oracle": "emt", "seed": SEED}
    found = melting_point(calc, bulk("Cu"), **settings)
    assert abs(found.temperature.value - 1240) < 2 * found.temperature.uncertainty < 80
    assert len(list(found.directory.glob("jobs/*"))) == found.labels <= 120
    again = melting_point(calc, bulk("Cu"), **settings)
    assert (again.temperature, again.labels) == (found.temperature, found.labels)


def glass():
    fractions = np.random.default_rng(SEED).random((100, 3))
    return Atoms("Cu100", scaled_positions=fractions, cell=[11, 11, 11], pbc=True)


def constrained():
    atoms = bulk("Cu", cubic=True)
    atoms.set_constraint(FixAtoms([0]))
    return atoms


@pytest.mark.parametrize(
    ("atoms", "arguments", "cause"),
    [
        (fcc111("Cu", (2, 2, 2), vacuum=6), {}, "fills a periodic cell"),
        (glass(), {}, "no strong Bragg peak"),
        (constrained(), {}, "constraint"),
        (bulk("Cu"), {"pressure": np.nan}, "number of GPa"),
        (bulk("Cu"), {"steps": 100}, "at least 4000"),
        (bulk("Cu"), {"cell_atoms": 100}, "at least 400"),
        (bulk("Cu"), {"max_labels": 100}, "needs an oracle"),
        (bulk("Cu"), {"oracle": "emt", "max_atoms": 16}, "labels of 30 atoms"),
    ],
)
def test_what_cannot_be_run_is_refused(calc, atoms, arguments, cause):
    with pytest.raises(InputError, match=cause):
        melting_point(calc, atoms, **arguments)
    assert not list(Path().iterdir())
