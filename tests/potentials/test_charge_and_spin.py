"""The charge and spin that a structure states reach the calculator, or the work is refused."""

from types import SimpleNamespace

import ase.io
import numpy as np
import pytest
from ase.build import molecule
from ase.calculators.emt import EMT
from ase.calculators.mixing import SumCalculator
from ase.calculators.orca import ORCA, OrcaProfile
from helpers import SEED, labelled

from ase_uq import CalculatorPotential, UncertainCalculator
from ase_uq.cli import main
from ase_uq.errors import InputError
from ase_uq.potentials.pretrained.state import pass_charge_and_spin
from ase_uq.reference.running import run_job


def xtb(**state):
    return pytest.importorskip("tblite.ase").TBLite(verbosity=0, **state)


def formate(seed=0, **info):
    atoms = molecule("HCOOH", info=info)
    del atoms[3]
    atoms.rattle(0.04, seed=SEED + seed)
    return atoms


def test_a_wrapped_xtb_agrees_with_itself_on_anions(tmp_path):
    ions = [labelled(formate(seed, charge=-1), xtb(charge=-1)) for seed in range(20)]
    ase.io.write(data := tmp_path / "anions.extxyz", ions)
    assert main(["calibrate", "xtb", str(data), "-o", str(tmp_path / "x.uq")]) == 0
    calc = UncertainCalculator.load(tmp_path / "x.uq", calculator=xtb(method="GFN2-xTB"))
    assert calc.calibration.errors.force_errors.max() < 0.01


def test_one_wrapped_xtb_serves_each_state_in_turn():
    potential = CalculatorPotential(xtb())
    fingerprint = potential.fingerprint
    for info, state in [
        ({"Total_Charge": -1}, {"charge": -1}),
        ({}, {}),
        ({"charge": -1, "mult": 3}, {"charge": -1, "multiplicity": 3}),
        ({"charge": -1, "spin": 0}, {"charge": -1}),
    ]:
        atoms = formate(**info)
        truth = xtb(**state).get_potential_energy(formate())
        assert potential.predict(atoms).energy == pytest.approx(truth, abs=1e-3)
        assert (atoms.info, set(atoms.arrays)) == (info, {"numbers", "positions"})
    assert potential.fingerprint == fingerprint


@pytest.mark.parametrize("name", ["mace.MACECalculator", "fairchem.FAIRChemCalculator"])
@pytest.mark.parametrize(
    "info",
    [
        {"total_charge": -1, "multiplicity": 3},
        {"Charge": "-1", "spin_multiplicity": 3},
        {"charge": -1, "total_spin": 2},
        {"charge": -1, "mult": 3},
        {},
    ],
)
def test_each_spelling_reaches_a_model_that_reads_info(name, info):
    package, kind = name.split(".")
    atoms = formate(**info)
    if not info:
        atoms.set_initial_charges([-1, 0, 0, 0])
        atoms.set_initial_magnetic_moments([1, 0, 1, 0])
    pass_charge_and_spin(type(kind, (), {"__module__": package})(), atoms, must_arrive=True)
    assert (atoms.info["charge"], atoms.info["spin"]) == (-1, 3)


def test_the_state_reaches_an_oracle_inside_a_sum(tmp_path):
    result = run_job(lambda: SumCalculator([xtb()]), formate(charge=-1), tmp_path, None)
    truth = xtb(charge=-1).get_potential_energy(formate())
    assert result.labels["energy"] == pytest.approx(truth, abs=1e-4)


def test_an_oracle_that_cannot_take_the_state_is_refused_until_it_says_so(tmp_path):
    class Aware(EMT):
        sets_charge_and_spin = True

    refused = run_job(EMT, formate(charge=-1), tmp_path / "refused", None)
    assert refused.labels is None
    assert "charge -1" in refused.cause
    assert np.isfinite(
        run_job(Aware, formate(charge=-1), tmp_path / "aware", None).labels["energy"]
    )
    assert run_job(EMT, formate(charge=0, multiplicity=1), tmp_path / "neutral", None).labels


def test_a_parameter_must_agree_with_the_structure():
    def orca(**state):
        return ORCA(profile=OrcaProfile("orca"), **state)

    pass_charge_and_spin(orca(charge=-1, mult=1), formate(charge=-1, multiplicity=1))
    for calculator in (orca(), orca(charge=0), SumCalculator([xtb(charge=0)])):
        with pytest.raises(InputError, match="states charge -1"):
            pass_charge_and_spin(calculator, formate(charge=-1))


def stand_in(name, **attributes):
    package, kind = name.split(".")
    return type(kind, (), {"__module__": package, **attributes})()


def uma(task):
    return stand_in("fairchem.FAIRChemCalculator", task_name=task)


def mace(*inputs, **attributes):
    model = SimpleNamespace(embedding_specs=dict.fromkeys(inputs))
    return stand_in("mace.MACECalculator", models=[model], **attributes)


@pytest.mark.parametrize("task", ["omat", "oc20", "odac", "omc"])
@pytest.mark.parametrize("info", [{"charge": 0, "spin": 0}, {"multiplicity": 1}, {"spin": 1}, {}])
def test_the_other_tasks_of_uma_get_zero_for_both(task, info):
    atoms = molecule("H2O", info=info)
    pass_charge_and_spin(uma(task), atoms, must_arrive=True)
    assert (atoms.info["charge"], atoms.info["spin"]) == (0, 0)


@pytest.mark.parametrize("must_arrive", [False, True])
@pytest.mark.parametrize(
    "calculator", [uma("omat"), mace(), mace("total_spin"), mace("total_charge", info_keys={})]
)
def test_a_model_with_no_input_for_a_charge_refuses_an_ion(calculator, must_arrive):
    by_atoms = formate()
    by_atoms.set_initial_charges([-1, 0, 0, 0])
    for atoms in (formate(charge=-1), by_atoms):
        with pytest.raises(InputError, match=r"charge -1, .* no input for a charge"):
            pass_charge_and_spin(calculator, atoms, must_arrive)


def test_an_oracle_with_no_input_for_a_spin_refuses_a_triplet():
    for calculator in (uma("omc"), mace("total_charge")):
        with pytest.raises(InputError, match="states multiplicity 3"):
            pass_charge_and_spin(calculator, molecule("H2O", info={"mult": 3}), must_arrive=True)


@pytest.mark.parametrize(
    "calculator", [uma("omol"), mace("total_charge", "total_spin"), mace(model_type="PolarMACE")]
)
@pytest.mark.parametrize(("info", "multiplicity"), [({}, 2), ({"charge": -1}, 1), ({"mult": 4}, 4)])
def test_a_model_with_a_spin_input_gets_the_lowest_unless_told(calculator, info, multiplicity):
    atoms = formate(**info)
    pass_charge_and_spin(calculator, atoms)
    assert (atoms.info.get("charge", 0), atoms.info["spin"]) == (
        info.get("charge", 0),
        multiplicity,
    )
