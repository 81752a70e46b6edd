"""The calculator in ASE's own tools, held against EMT, which labelled its training data."""

import copy
import pickle
import subprocess
import sys

import ase.db
import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.filters import FrechetCellFilter
from ase.md.nose_hoover_chain import IsotropicMTKNPT
from ase.md.velocitydistribution import thermalize_momenta
from ase.md.verlet import VelocityVerlet
from ase.mep import NEB
from ase.optimize import BFGS, FIRE, LBFGS
from ase.phonons import Phonons
from ase.vibrations import Vibrations
from helpers import SEED, each_backend

from ase_uq.dynamics import langevin

pytestmark = [each_backend, pytest.mark.usefixtures("backend")]


@pytest.mark.parametrize("optimiser", [BFGS, LBFGS, FIRE])
def test_optimisers_find_the_perfect_crystal(copper, optimiser):
    assert optimiser(copper, logfile=None).run(fmax=1e-3, steps=200)
    assert np.sort(copper.get_all_distances(mic=True)[0])[1] == pytest.approx(
        3.61 / 2**0.5, abs=2e-3
    )


def test_a_cell_filter_finds_the_lattice_constant(calc):
    volumes = []
    for calculator in (calc, EMT()):
        atoms = bulk("Cu", a=3.68)
        atoms.calc = calculator
        assert BFGS(FrechetCellFilter(atoms), logfile=None).run(fmax=1e-4, steps=50)
        volumes.append(atoms.get_volume())
    assert volumes[0] == pytest.approx(volumes[1], rel=0.005)


def test_nve_conserves_energy(copper):
    thermalize_momenta(copper, 500, rng=np.random.default_rng(SEED))
    energies = [copper.get_total_energy() for _ in VelocityVerlet(copper, 2 * units.fs).irun(500)]
    assert np.ptp(energies) / len(copper) < 1e-4


def test_langevin_holds_the_temperature(copper):
    dynamics = langevin(copper, 400, 5, 0.05, np.random.default_rng(SEED))
    temperatures = [copper.get_temperature() for _ in dynamics.irun(1000)]
    assert np.mean(temperatures[100:]) == pytest.approx(400, rel=0.15)


def test_npt_follows_the_pressure(copper):
    thermalize_momenta(copper, 100, rng=np.random.default_rng(SEED))
    start = copper.get_volume()
    dynamics = IsotropicMTKNPT(
        copper, 4 * units.fs, 100, 5 * units.GPa, 50 * units.fs, 200 * units.fs
    )
    volumes = [copper.get_volume() for _ in dynamics.irun(300)]
    assert 0.93 < np.mean(volumes[100:]) / start < 0.98


@pytest.mark.parametrize("shared", [True, False])
def test_neb_gives_a_symmetric_barrier(calc, shared):
    first = bulk("Cu", cubic=True).repeat(2)
    vacancy = first.pop(0).position
    last = first.copy()
    last.positions[0] = vacancy
    images = [first, first.copy(), first.copy(), first.copy(), last]
    for image in images:
        image.calc = calc if shared else copy.deepcopy(calc)
    band = NEB(images, method="improvedtangent", allow_shared_calculator=shared)
    band.interpolate()
    assert FIRE(band, logfile=None).run(fmax=0.1, steps=100)
    energies = [image.get_potential_energy() for image in images]
    assert np.argmax(energies) == 2
    assert energies[1] == pytest.approx(energies[3], abs=1e-3)
    bars = [image.calc.get_property("uncertainty", image) for image in images]
    assert bars[2] != bars[0] == pytest.approx(bars[4])


def test_vibrations_of_a_perfect_crystal(calc, tmp_path):
    energies = []
    for index, calculator in enumerate((calc, EMT())):
        atoms = bulk("Cu", cubic=True)
        atoms.calc = calculator
        vibrations = Vibrations(atoms, name=tmp_path / str(index))
        vibrations.run()
        energies.append(vibrations.get_energies().real[3:])
    np.testing.assert_allclose(*energies, rtol=0.03)


def test_phonons_do_not_depend_on_the_displacement(calc, tmp_path):
    bands = []
    for delta in (1e-4, 1e-2):
        phonons = Phonons(
            bulk("Cu"),
            calc,
            (3, 3, 3),
            delta=delta,
            name=tmp_path / str(delta),
            use_mean_minimum_images=True,
        )
        phonons.run()
        phonons.read()
        bands.append(phonons.band_structure(np.array([[0.5, 0, 0.5], [0.5, 0.5, 0.5]])))
    assert bands[0].min() > 0.005
    np.testing.assert_allclose(*bands, rtol=0.005)


@pytest.mark.parametrize("suffix", ["traj", "extxyz", "db", "json"])
def test_ase_writers_work_after_bars_were_asked_for(copper, calc, tmp_path, suffix):
    calc.set(alpha=np.float32(0.25))
    calc.calculate(copper, ["forces", "uncertainty", "novelty"])
    assert calc.results["uncertainty"] == calc.get_property("uncertainty")
    ase.io.write(tmp_path / f"out.{suffix}", copper)
    np.testing.assert_allclose(
        ase.io.read(tmp_path / f"out.{suffix}").get_forces(), copper.get_forces(), atol=1e-7
    )


def test_get_properties_and_single_points(copper, calc):
    bar = calc.get_property("uncertainty")
    assert (
        SinglePointCalculator(copper, **calc.results).get_potential_energy()
        == calc.results["energy"]
    )
    both = copper.get_properties(["energy", "uncertainty"])
    assert both["uncertainty"] == bar
    assert copper.get_properties(["energy", "forces", "stress"])["energy"] == both["energy"]
    assert copper.get_potential_energy(force_consistent=True) == both["energy"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda atoms: pickle.loads(pickle.dumps(atoms))])
def test_a_clone_answers_for_its_own_atoms(copper, calc, clone):
    bar = calc.get_property("uncertainty")
    twin = clone(copper)
    assert twin.calc.get_property("uncertainty") == bar
    twin.rattle(0.1)
    assert twin.calc.get_property("uncertainty") == calc.get_property("uncertainty", twin) != bar


def test_a_cluster_has_no_stress(calc):
    with pytest.raises(PropertyNotImplementedError):
        calc.get_stress(Atoms("Cu2", [[0, 0, 0], [0, 0, 2.3]]))


@pytest.mark.slow
def test_it_is_an_ase_plugin():
    listing = subprocess.check_output([sys.executable, "-m", "ase", "info", "--plugins"], text=True)
    assert "ase_uq" in listing.split("CalculatorPlugin")[-1]
    from ase.calculators.calculator import get_calculator_class

    from ase_uq import UncertainCalculator, plugin

    assert get_calculator_class(plugin.CALCULATOR_NAME) is UncertainCalculator


@pytest.mark.slow
def test_ase_finds_it_by_name_without_its_private_plugin_class():
    script = (
        "import sys; from ase.calculators.calculator import get_calculator_class as find;"
        "sys.modules['ase._4.plugins.plugin'] = None;"
        "import ase_uq.plugin; print(find('ase_uq').__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", script]) == b"UncertainCalculator\n"
