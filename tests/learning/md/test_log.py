"""The log of an MD run, and its means."""

import ase.io
import numpy as np
import pytest
from ase import units
from ase.build import bulk
from ase.calculators.emt import EMT
from helpers import SEED
from scipy.signal import lfilter

from ase_uq import InputError, run_md
from ase_uq.uncertainty.conformal.series import equilibration_length, sampling_error

COPPER = bulk("Cu", a=3.6, cubic=True).repeat(2)


def table_of(outcome):
    return np.genfromtxt(outcome.log, delimiter=",", names=True)


@pytest.mark.parametrize("oracle", [None, "emt"])
def test_the_log_has_each_frames_values_also_after_a_kill_and_a_resume(calc, oracle, tmp_path):
    settings = {"output": tmp_path / "md.traj", "pressure": 0, "seed": SEED, "oracle": oracle}
    first = run_md(calc, COPPER, steps=30, **settings, **({"max_labels": 10} if oracle else {}))
    with first.log.open("a") as stream:
        stream.write("40,80,300,0,1,2,3\n50,10")
    table = table_of(run_md(calc, COPPER, steps=60, resume=True, **settings))
    frames = ase.io.read(tmp_path / "md.traj", ":")
    assert table["step"].tolist() == [atoms.info["step"] for atoms in frames]
    assert table["time_fs"] == pytest.approx(2 * table["step"])
    for row, atoms in zip(table, frames, strict=True):
        assert row["volume_A3"] == pytest.approx(atoms.get_volume())
        assert row["total_energy_eV"] == pytest.approx(atoms.get_total_energy(), abs=1e-6)
        assert row["temperature_K"] == pytest.approx(atoms.get_temperature() * 32 / 31)
        virial = calc.get_stress(atoms)[:3].mean()
        kinetic = 2 * atoms.get_kinetic_energy() / 3 / atoms.get_volume()
        assert row["pressure_GPa"] == pytest.approx((kinetic - virial) / units.GPa, abs=0.02)


def test_the_means_are_those_that_the_thermostat_and_the_barostat_hold(calc, tmp_path):
    settings = {"temperature": 400, "pressure": 1, "timestep": 5, "friction": 0.05, "seed": SEED}
    means = run_md(calc, COPPER, steps=3000, output=tmp_path / "md.csv", **settings).means
    assert 0 < means.first_step <= 1510
    for name, target, widest in (("temperature", 400, 30), ("pressure", 1, 0.3)):
        assert abs(means.values[name].value - target) < 3 * means.values[name].uncertainty
        assert means.values[name].uncertainty < widest


def test_the_mean_pressure_has_the_models_error_in_its_bar(calc, tmp_path):
    outcome = run_md(
        calc, COPPER, steps=1500, timestep=5, friction=0.05, output=tmp_path / "md.traj", seed=SEED
    )
    frames = ase.io.read(outcome.trajectory, "75::5")
    errors = [
        (calc.get_stress(one) - EMT().get_stress(one))[:3].mean() / units.GPa for one in frames
    ]
    assert abs(np.mean(errors)) < 2 * outcome.means.values["pressure"].model_error < 10


def test_a_short_run_or_a_ramp_has_no_means(calc, tmp_path):
    ramp = run_md(
        calc, COPPER, steps=50, interval=1, final_temperature=400, output=tmp_path / "a.csv"
    )
    assert not ramp.means.values
    assert "after its ramp" in str(ramp.means)


def test_another_file_is_not_taken_for_the_log(calc, tmp_path):
    (tmp_path / "md-log.csv").write_text("my,own\n1,2\n")
    with pytest.raises(InputError, match="is no log"):
        run_md(calc, COPPER, steps=10, output=tmp_path / "md.traj")
    assert (tmp_path / "md-log.csv").read_text() == "my,own\n1,2\n"


def test_the_bar_after_equilibration_covers_the_mean_of_a_relaxing_process():
    rng = np.random.default_rng(SEED)
    covered = []
    for _ in range(300):
        noise = lfilter([np.sqrt(1 - 0.8**2)], [1, -0.8], rng.normal(size=600))
        series = (noise + 8 * np.exp(-np.arange(600) / 25))[:, None]
        kept = series[equilibration_length(series) :]
        covered.append(abs(kept.mean()) < sampling_error(kept, 0.1)[0])
    assert 0.8 < np.mean(covered) < 0.97


def test_a_steady_drift_never_equilibrates():
    noise = np.random.default_rng(SEED).normal(size=(500, 1))
    assert equilibration_length(np.linspace(0, 40, 500)[:, None] + noise) is None
