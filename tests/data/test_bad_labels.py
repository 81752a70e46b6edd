"""Labels that cannot be right are refused or left out wherever they come in, and true ones pass."""

import shutil

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.calculators.morse import MorsePotential
from ase.constraints import FixAtoms, FixCartesian
from helpers import SEED, labelled, with_labels
from samples import alloys, rattled
from unkind import UnkindOracle

from ase_uq import (
    CalculatorPotential,
    CorrectedPotential,
    EnsemblePotential,
    GMPPotential,
    UncertainCalculator,
    audit,
    evaluate,
    read_dataset,
    split_isolated_atoms,
)
from ase_uq.cli import main
from ase_uq.data.labels import as_examples
from ase_uq.errors import AseUqError, AseUqWarning, InputError


def copper(count, seed=0):
    def crystal(rng):
        return bulk("Cu", cubic=True, a=rng.uniform(3.55, 3.67)) * 2

    return rattled(crystal, count, 70 + seed, 0.1)


def changed(atoms, shift=0.0, sign=1):
    forces = sign * atoms.get_forces(apply_constraint=False)
    return with_labels(atoms, energy=atoms.get_potential_energy() + shift, forces=forces)


def fit(frames):
    return GMPPotential(hidden=[8]).fit(frames, max_steps=2)


@pytest.fixture(scope="module")
def sound():
    return copper(24)


@pytest.fixture(scope="module")
def spoilt(sound):
    lone = [with_labels(Atoms("Cu"), energy=energy) for energy in (3.5, 2.0)]
    in_kbar = [labelled(a, EMT(), stress=-1602 * a.get_stress()) for a in sound]
    return {
        "frames 0 to 23, the forces seem to have the wrong": [changed(a, sign=-1) for a in sound],
        r"frame 3, the energy is \+": [changed(a, 50 * (i == 3)) for i, a in enumerate(sound[:15])],
        "frames 24 to 25, isolated Cu atoms disagree": sound + lone,
        "the stress is too large": in_kbar,
    }


@pytest.mark.parametrize("door", ["read", "fit", "ensemble", "corrected", "calibrate", "evaluate"])
def test_each_door_refuses_each_fault_by_name(door, spoilt, calc):
    enter = {
        "read": read_dataset,
        "fit": fit,
        "ensemble": EnsemblePotential().fit,
        "corrected": CorrectedPotential(CalculatorPotential(EMT())).fit,
        "calibrate": calc.calibrate,
        "evaluate": lambda frames: evaluate(calc, frames),
    }[door]
    for cause, frames in spoilt.items():
        with pytest.raises(InputError, match=f"{cause}.*accept_labels"):
            enter(frames)


def test_the_user_has_the_last_word(sound, tmp_path, capsys):
    ase.io.write(path := tmp_path / "a.extxyz", [changed(atoms, sign=-1) for atoms in sound])
    train = ["train", str(path), "--max-steps", "2", "-o", str(tmp_path / "m.uq")]
    assert main(train) == 1
    assert "a.extxyz: in frames 0 to 23, the forces" in capsys.readouterr().err
    assert not (tmp_path / "m.uq").exists()
    assert main([*train, "--accept-labels"]) == 0
    assert fit(read_dataset(path, accept_labels=True)).trained


def test_isolated_atoms_may_differ_by_state_alone():
    lone = [with_labels(Atoms("O"), energy=energy) for energy in (-3.0, -1.0)]
    with pytest.raises(InputError, match="isolated O atoms disagree"):
        split_isolated_atoms(lone)
    lone[0].info["multiplicity"] = 3
    lone[1].info["multiplicity"] = 1
    assert split_isolated_atoms(lone)[1] == {"O": -3.0}


def test_one_reversed_frame_is_found_by_the_model(calc):
    frames = copper(6)
    frames[4] = changed(frames[4], sign=-1)
    with pytest.raises(InputError, match="frame 4, the forces seem to have the wrong sign"):
        evaluate(calc, frames)
    with pytest.raises(InputError, match="frame 4, the forces seem to have the wrong sign"):
        calc.calibrate(frames + copper(6, 1))


def test_a_stray_energy_is_found_by_the_model_among_cells_of_other_sizes(calc):
    cells = iter([(1, 1, 1), (2, 1, 1), (3, 1, 1), (2, 2, 1)] * 3)
    frames = rattled(lambda rng: bulk("Cu", a=3.65, cubic=True) * next(cells), 12, 3, 0.1)
    frames[5] = changed(frames[5], 50)
    with pytest.raises(InputError, match=r"frame 5, the energy is .* from the model's"):
        evaluate(calc, frames)
    with pytest.raises(InputError, match=r"frame 5, the energy is .* from the model's"):
        calc.calibrate(frames)


def test_unconverged_labels_change_nothing(sound, calc, alloy_sets):
    failed = [changed(atoms, 2.0) for atoms in copper(3, 1)]
    for atoms in failed:
        atoms.info["converged"] = False
    with pytest.warns(AseUqWarning, match=r"frames 0 to 2 did not converge.*left out"):
        assert len(read_dataset(failed + sound)) == len(sound)
    with pytest.warns(AseUqWarning, match="left out"):
        assert fit(failed + sound).fingerprint == fit(sound).fingerprint
    with pytest.warns(AseUqWarning, match="left out"):
        assert evaluate(calc, failed + alloy_sets[2][:20]).structures == 20
    with pytest.warns(AseUqWarning, match="left out"):
        assert len(calc.calibrate(failed + alloy_sets[2][:20]).calibration.errors) == 20


@pytest.mark.parametrize("constraint", [FixAtoms(range(4)), FixCartesian(range(4), (0, 0, 1))])
def test_zeros_on_fixed_atoms_are_left_out(constraint, calc):
    raw = alloys(10, 40)
    zeroed = []
    for atoms in raw:
        atoms.set_constraint(constraint)
        zeroed.append(labelled(atoms, EMT(), forces=atoms.get_forces()))
    assert all(np.isfinite(own.forces).all() for own in as_examples(raw, "test"))
    with pytest.warns(AseUqWarning, match="exactly zero, which are left out"):
        found = evaluate(calc, zeroed)
    errors = [(calc.get_forces(a) - a.get_forces(apply_constraint=False))[4:] for a in raw]
    assert found.forces.mae == pytest.approx(np.abs(errors).mean(), rel=1e-3)
    for potential in (GMPPotential(), CorrectedPotential(CalculatorPotential(EMT()))):
        with pytest.warns(AseUqWarning, match="exactly zero"):
            potential.retrain(zeroed[:4], [], restart=True, max_steps=2)
        assert np.isfinite(potential.predict(raw[0]).forces).all()


def test_a_model_that_predicts_nothing_gets_no_good_verdict(alloy_sets):
    poor = UncertainCalculator(CalculatorPotential(LennardJones(sigma=2.34, epsilon=0.41, rc=6)))
    poor.calibrate(alloy_sets[1][:30], training=alloy_sets[0][:20])
    verdict = evaluate(poor, alloy_sets[2][:30]).verdict
    assert verdict.startswith("Do not trust this model")
    assert "hold" not in verdict


def test_wild_but_true_labels_pass(sound, calc):
    morse = MorsePotential(epsilon=4.7, r0=0.74, rho0=1.44, rcut1=6, rcut2=7)
    tail = [Atoms("H2", [(0, 0, 0), (0, 0, d)]) for d in np.linspace(1.2, 2.6, 40)]
    torn = [bulk("Cu", a=a) for a in np.linspace(4.6, 4.8, 20)]
    collided = sound[0].copy()
    collided.set_distance(0, 1, 0.9)
    wild = [collided, bulk("Cu", a=2.6, cubic=True) * 2, bulk("Cu", a=6, cubic=True) * 2]
    read_dataset([labelled(atoms, morse) for atoms in tail])
    read_dataset([labelled(atoms, EMT()) for atoms in torn])
    evaluate(calc, sound + [labelled(atoms, EMT()) for atoms in wild])
    frames = alloys(60, 41)
    rng = np.random.default_rng(SEED)
    for count in rng.integers(1, 12, 60):
        as_examples([frames[row] for row in rng.permutation(60)[:count]], "training")


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*left out")
@pytest.mark.exhaustive
def test_no_public_set_is_refused(data):
    for folder in ("periodic", "molecules", "universal"):
        for path in sorted((data / folder).rglob("*.extxyz.gz")):
            as_examples(read_dataset(path), "training")


def jumpy():
    return UnkindOracle(jobs={2: "far_off"})()


class Gradients(EMT):
    def calculate(self, *arguments):
        super().calculate(*arguments)
        self.results["forces"] = -self.results["forces"]


def test_a_stray_label_of_an_oracle_is_held_back_until_it_is_accepted(learner):
    run = learner(oracle=jumpy)
    pool = alloys(20, 42)

    def used():
        return sorted(job for record in run._folder.records for job in record.labelled)

    with pytest.warns(AseUqWarning, match=r"job 2, the energy is \+.*held back"):
        run.learn_from_pool(pool, 1, 4)
    assert used() == [1, 3, 4]
    run = learner(oracle=jumpy)
    run.learn_from_pool(pool, 2, 4)
    assert used() == [1, 3, 4, 5, 6, 7, 8]
    assert main(["learn", str(run.directory), "--accept", "2"]) == 0
    run = learner(oracle=jumpy)
    assert 2 in used()


def test_an_oracle_that_gives_gradients_stops_the_run(learner, calc):
    run = learner(oracle=Gradients)
    with pytest.raises(AseUqError, match=r"wrong sign.*Check the oracle"):
        run.learn_from_pool(copper(8), 2, 4)
    assert run.calculator.potential.fingerprint == calc.potential.fingerprint


def test_forces_that_may_be_of_another_energy_must_be_named(sound):
    atoms = labelled(sound[0], EMT())
    atoms.info["dft_energy"] = -100.0
    with pytest.raises(InputError, match=r"'forces' may belong to 'energy'.*forces_key"):
        read_dataset(atoms, energy_key="dft_energy")
    read = read_dataset(atoms, energy_key="dft_energy", forces_key="forces")[0]
    assert read.get_potential_energy() == -100


def test_cp2k_takes_the_cell_from_the_log(data, tmp_path):
    frames = read_dataset(data / "cases/cp2k-md-cell-in-log")
    assert [(a.cell.lengths().tolist(), a.pbc.all()) for a in frames] == [([5, 5, 5], True)] * 2
    for source in (data / "cases/cp2k").iterdir():
        shutil.copyfile(source, tmp_path / source.name)
    with pytest.raises(InputError, match="nothing states its cell"):
        read_dataset(tmp_path)
    log = (data / "cases/cp2k-md-cell-in-log/run.out").read_text()
    (tmp_path / "run.out").write_text(log.replace("NVT", "NPT_I"))
    with pytest.raises(InputError, match="its cell moves"):
        read_dataset(tmp_path)
    (tmp_path / "run.out").write_text(log.replace("XYZ", "NONE").replace("   0\n", "   2\n"))
    (water,) = read_dataset(tmp_path)
    assert (water.pbc.any(), water.info["charge"]) == (False, 2)
    assert water.get_potential_energy() == pytest.approx(-466.947, rel=1e-5)
    assert water.get_forces()[0] == pytest.approx((0.51422, 1.02844, 0), rel=1e-4)


@pytest.mark.parametrize("hidden", [[4096] * 100, [8] * 17, [4096, 4096]])
def test_a_huge_network_is_refused_at_once(hidden):
    with pytest.raises(InputError, match="hidden may have"):
        GMPPotential(hidden=hidden)


def test_an_audit_refuses_a_stray_label_until_it_is_accepted(calc, tmp_path):
    """No composition has enough frames to show the stray by itself."""
    by_silver = [[a for a in alloys(60, 43) if a.symbols.count("Ag") == k][:5] for k in range(3)]
    arguments = calc, [atoms for own in by_silver for atoms in own], jumpy
    with pytest.raises(InputError, match=r"the energy is \+.*accept_labels"):
        audit(*arguments, labels=15, directory=tmp_path)
    found = audit(*arguments, labels=15, directory=tmp_path, accept_labels=True)
    assert found.calculator.get_property("uncertainty", found.labelled[0]) > 10
