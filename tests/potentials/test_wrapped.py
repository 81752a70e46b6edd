import json
import pickle
from dataclasses import replace

import ase.io
import numpy as np
import pytest
import torch
from ase import units
from ase.build import bulk, molecule
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.calculators.mixing import SumCalculator
from chance import assert_fits
from helpers import SEED, with_labels
from samples import rattled

from ase_uq import (
    AseUqWarning,
    CalculatorPotential,
    InputError,
    ModelFileError,
    NotCalibratedError,
    Potential,
    UncertainCalculator,
    check_potential,
    evaluate,
    read_dataset,
)
from ase_uq.cli import main
from ase_uq.potentials.pretrained.presets import packaged_calculator
from ase_uq.reference.oracles import NamedOracle
from ase_uq.uncertainty.latent.space import LatentSpace


def rough_emt(epsilon=0.01):
    return SumCalculator([EMT(), LennardJones(sigma=2.3, epsilon=epsilon, rc=5.0, smooth=True)])


class Tiny(Calculator):
    """A torch model of each atom's coordination."""

    implemented_properties = ("energy", "forces")

    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            layers = [torch.nn.Linear(1, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1)]
            self.model = torch.nn.Sequential(*layers).double()

    def calculate(self, atoms, *arguments):
        super().calculate(atoms, *arguments)
        positions = torch.tensor(atoms.positions, requires_grad=True)
        density = torch.exp(-((positions[:, None] - positions) ** 2).sum(2)).sum(1, keepdim=True)
        energy = self.model(density).sum()
        self.results = {
            "energy": energy.item(),
            "forces": -torch.autograd.grad(energy, positions)[0].numpy(),
        }


def test_any_calculator_gets_bars_from_gmp_features(alloy_sets):
    calc = UncertainCalculator(CalculatorPotential(rough_emt()))
    assert calc.calibrate(alloy_sets[1]).quantiles.count == 75
    evaluation = evaluate(calc, alloy_sets[2][:120])
    atoms = alloy_sets[2][0]
    assert_fits(evaluation.forces.bar, 75, 120, widest=2)
    assert_fits(evaluation.energy.bar, 75, 120)
    assert evaluation.energy.mae < 0.2 * abs(
        rough_emt().get_potential_energy(atoms) - atoms.get_potential_energy()
    )
    np.testing.assert_array_equal(calc.get_forces(atoms), rough_emt().get_forces(atoms))
    np.testing.assert_allclose(calc.get_stress(atoms), rough_emt().get_stress(atoms))
    assert calc.get_potential_energies(atoms).sum() == pytest.approx(
        calc.get_potential_energy(atoms)
    )


def test_reference_structures_need_no_labels(alloy_sets):
    calc = UncertainCalculator(CalculatorPotential(rough_emt()))
    with pytest.warns(AseUqWarning, match="10 of the 40 structures .* offsets"):
        calc.calibrate(alloy_sets[1][:40], training=[atoms.copy() for atoms in alloy_sets[0][:50]])
    assert (len(calc.calibration.training.keys), len(calc.calibration.errors)) == (50, 30)
    assert (
        len(calc.calibrate(alloy_sets[1][:40], training=alloy_sets[0][:50]).calibration.errors)
        == 40
    )


def test_more_data_can_be_added_to_a_calibration(alloy_sets):
    calc = UncertainCalculator(CalculatorPotential(rough_emt()))
    for count in (24, 40):
        assert calc.calibrate(alloy_sets[1][:count]).quantiles.count == count // 2


def test_xtb_against_dft_and_with_charges(data):
    frames = read_dataset(data / "molecules/acac_train_300K.extxyz.gz")
    calc = UncertainCalculator(CalculatorPotential(NamedOracle("xtb")()))
    calc.calibrate(frames[:60], training=frames[60:100])
    evaluation = evaluate(calc, frames[100:160])
    assert evaluation.energy.mae < 0.15
    assert_fits(evaluation.forces.bar, 60, 60, widest=1.5)
    ion = frames[0].copy()
    ion.set_initial_charges([2] + [0] * 14)
    assert calc.get_potential_energy(ion) > calc.get_potential_energy(frames[0]) + 20
    assert calc.get_property("charges", ion).sum() == pytest.approx(2)


def test_info_reaches_the_calculator_past_its_cache(copper):
    class Shifted(EMT):
        def calculate(self, atoms, *arguments):
            super().calculate(atoms, *arguments)
            self.results["free_energy"] += atoms.info["shift"]

    copper.calc = UncertainCalculator(CalculatorPotential(Shifted()))
    energies = []
    for shift in (0, 1):
        copper.info["shift"] = shift
        energies.append(copper.get_potential_energy())
    assert energies[1] - energies[0] == pytest.approx(1)


def test_a_layer_by_object_or_path_even_in_a_sum_and_from_a_cache(water_frames):
    tiny = Tiny()
    atoms = water_frames[0]
    density = torch.tensor(np.exp(-(atoms.get_all_distances() ** 2)).sum(1, keepdims=True))
    expected = tiny.model[:2](density).detach().numpy()
    for potential in (
        CalculatorPotential(tiny, layer=tiny.model[1]),
        CalculatorPotential(tiny, layer="model.2", side="input"),
        CalculatorPotential(SumCalculator([EMT(), tiny]), layer=tiny.model[1]),
    ):
        np.testing.assert_allclose(
            pickle.loads(pickle.dumps(potential)).predict(atoms).latents, expected
        )
        np.testing.assert_allclose([potential.predict(atoms).latents for _ in "12"], [expected] * 2)
    with pytest.raises(InputError, match="never run"):
        CalculatorPotential(tiny, layer=torch.nn.Tanh()).predict(atoms)
    with pytest.raises(InputError, match=r"no torch layer 'net\.1'; its networks are: model"):
        CalculatorPotential(tiny, layer="net.1")


def test_the_file_takes_back_its_calculator_and_no_other(water_frames, tmp_path):
    tiny = Tiny()
    path = tmp_path / "tiny.uq"
    atoms = water_frames[50]
    calc = UncertainCalculator(CalculatorPotential(tiny, layer=tiny.model[1]))
    calc.calibrate(water_frames[:20], training=water_frames[20:40]).save(path)
    loaded = UncertainCalculator.load(path, calculator=Tiny())
    assert loaded.get_property("uncertainty", atoms) == calc.get_property("uncertainty", atoms)
    for other, message in (
        (None, "cannot rebuild.*calculator="),
        (Tiny(1), "other weights"),
        (EMT(), "other"),
    ):
        with pytest.raises(ModelFileError, match=message):
            UncertainCalculator.load(path, calculator=other)
    with torch.no_grad():
        tiny.model[0].bias += 1
    with pytest.raises(NotCalibratedError, match="retrained"):
        calc.get_property("uncertainty", atoms)


def test_other_parameters_are_other_weights(alloy_sets, tmp_path):
    calc = UncertainCalculator(CalculatorPotential(rough_emt()))
    calc.calibrate(alloy_sets[1][:10], training=alloy_sets[0][:10]).save(tmp_path / "sum.uq")
    assert UncertainCalculator.load(tmp_path / "sum.uq", calculator=rough_emt()).calibrated
    with pytest.raises(ModelFileError, match="other weights or parameters"):
        UncertainCalculator.load(tmp_path / "sum.uq", calculator=rough_emt(0.02))


def test_pca_keeps_the_variance_asked_for():
    rng = np.random.default_rng(SEED)
    latents = rng.normal(size=(300, 1, 6)) @ rng.normal(size=(6, 200)) + 1e-4 * rng.normal(
        size=(300, 1, 200)
    )
    spaces = [
        LatentSpace.from_latents(list(latents[:250]), [np.ones(1, int)] * 250, v)
        for v in (None, 0.9999, 0.6)
    ]
    full, nearly, part = (space.arrays["structure_points"] for space in spaces)
    assert (full.shape[1], nearly.shape[1]) == (200, 6)
    assert part[:, :-1].var(0).sum() < 0.6 * 200 <= part.var(0).sum()
    np.testing.assert_allclose(
        *(space.structure_distances(latents[250:, 0], 10) for space in spaces[:2]), 1e-3
    )


@pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)
@pytest.mark.parametrize(("name", "width"), [("chgnet", 64), ("sevennet", 128)])
@pytest.mark.slow
def test_packaged_models_need_no_settings(name, width, tmp_path, monkeypatch, capsys):
    plain = packaged_calculator(name)
    frames = rattled(lambda rng: bulk("Cu", cubic=True), 19, 0, 0.1)
    potential = CalculatorPotential(plain)
    assert check_potential(potential, frames[0].copy(), tolerance=5e-3) == []
    assert potential.predict(molecule("H2O")).latents.shape == (3, width)
    monkeypatch.chdir(tmp_path)
    ase.io.write("copper.extxyz", frames[1:])
    assert main(["calibrate", name, "copper.extxyz", "-o", "model.uq"]) == 0
    capsys.readouterr()
    assert main(["md", "model.uq", "copper.extxyz", "--steps=2", "--max-novelty=99", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 2
    calc = UncertainCalculator.load("model.uq")
    np.testing.assert_allclose(calc.get_forces(frames[0]), plain.get_forces(frames[0]), atol=1e-5)
    assert abs(calc.get_potential_energy(frames[0]) - frames[0].get_potential_energy()) < 0.2


def test_the_commands_take_a_calculator_by_name(alloy_sets, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ase.io.write("data.extxyz", alloy_sets[1][:30])
    assert main(["calibrate", "test_wrapped:rough_emt", "data.extxyz", "-o", "sum.uq"]) == 0
    assert main(["md", "sum.uq", "data.extxyz", "--steps", "3"]) == 1
    assert "--calculator" in capsys.readouterr().err
    assert (
        main(
            [
                "md",
                "sum.uq",
                "data.extxyz",
                "--steps",
                "3",
                "--calculator",
                "test_wrapped:rough_emt",
            ]
        )
        == 0
    )


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_chgnet_example(data, run_example):
    results = run_example("chgnet_silicon.py", str(data / "periodic/mlearn_Si_test.extxyz.gz"))
    assert results["outcome"].stopped
    assert results["outcome"].step > 0


class Spoiled(Potential):
    properties = ("energy", "forces", "stress")

    def __init__(self, potential, spoil):
        self.potential = potential
        self.spoil = spoil

    def predict(self, atoms):
        result = self.potential.predict(atoms)
        return replace(result, **self.spoil(result, atoms))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda r, a: {"latents": r.latents.mean(0)}, "latents has shape (64,)"),
        (lambda r, a: {"forces": r.forces.T}, "forces has shape (3, 8)"),
        (lambda r, a: {"energy": np.nan}, "energy is not finite"),
        (lambda r, a: {"latents": r.forces}, "latents are not invariant under rotation"),
        (
            lambda r, a: {"latents": np.c_[np.arange(len(a))]},
            "latents are not invariant under reordering",
        ),
        (
            lambda r, a: {"energy": r.energy + a.positions.mean()},
            "energy is not invariant under translation",
        ),
        (lambda r, a: {"forces": -r.forces}, "wrong sign"),
        (lambda r, a: {"forces": r.forces * units.mol / units.kcal}, "kcal/mol?"),
        (lambda r, a: {"stress": r.stress / units.GPa}, "GPa?"),
        (lambda r, a: a.translate(1) or {}, "changed the atoms' positions"),
        (lambda r, a: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_check_potential_names_the_fault(calc, spoil, message):
    assert message in " ".join(check_potential(Spoiled(calc.potential, spoil)))


def test_check_potential_passes_sound_ones_and_uses_labels(calc, alloy_sets):
    atoms = alloy_sets[2][0]
    assert (
        check_potential(calc.potential) == check_potential(CalculatorPotential(EMT()), atoms) == []
    )
    in_hartree = with_labels(atoms, energy=0.0, forces=atoms.get_forces() / units.Hartree)
    assert "times the labels" in check_potential(calc.potential, in_hartree)[0]


def test_forces_that_are_no_gradient_are_noticed(alloy_sets):
    class Direct(EMT):
        def __init__(self, factor):
            super().__init__()
            self.network = torch.nn.Linear(1, 1)
            self.factor = factor

        def calculate(self, *arguments):
            super().calculate(*arguments)
            self.results["forces"] = self.factor * self.results["forces"]

    for factor in (1.0, 1.1):
        potential = CalculatorPotential(Direct(factor))
        UncertainCalculator(potential).calibrate(alloy_sets[1][:10], alloy_sets[0][:5])
        assert potential.conservative == (factor == 1)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_layer_is_named(copper):
    calculator = EMT()
    calculator.network = torch.jit.script(torch.nn.Linear(1, 1))
    with pytest.raises(InputError, match='layer="gmp"'):
        CalculatorPotential(calculator, layer="network").predict(copper)
