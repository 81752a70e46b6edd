"""Ensembles: their members, their batches and the bars from their spread."""

import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from helpers import SEED, labelled
from wrappers import Hidden, lennard_jones

from ase_uq import (
    CalculatorPotential,
    EnsemblePotential,
    GMPPotential,
    InputError,
    ModelFileError,
    UncertainCalculator,
    evaluate,
)


def test_an_ensemble_takes_back_its_wrapped_members(calc, alloy_sets, tmp_path):
    def inner():
        return [Hidden(1.0), lennard_jones(), Hidden(1.2)]

    members = [calc.potential, *map(CalculatorPotential, inner())]
    ensemble = UncertainCalculator(EnsemblePotential(members))
    atoms = alloy_sets[2][0]
    ensemble.calibrate(alloy_sets[1][:12], alloy_sets[0][:12]).save(path := tmp_path / "all.uq")
    loaded = UncertainCalculator.load(path, calculator=inner())
    assert loaded.get_property("uncertainty", atoms) == ensemble.get_property("uncertainty", atoms)
    with pytest.raises(ModelFileError, match="cannot rebuild"):
        UncertainCalculator.load(path)
    with pytest.raises(InputError, match="wraps no EMT"):
        UncertainCalculator.load(path, calculator=[*inner(), EMT()])


def test_batches_give_stress_and_run_each_member_once(alloy_sets):
    class Counted(LennardJones):
        calls = 0

        def calculate(self, *arguments):
            Counted.calls += 1
            super().calculate(*arguments)

    members = [CalculatorPotential(Counted(sigma=2.3, epsilon=own)) for own in (0.1, 0.2)]
    calc = UncertainCalculator(EnsemblePotential(members))
    frames = alloy_sets[2][:5]
    calc.calibrate(alloy_sets[1][:12], alloy_sets[0][:12])
    Counted.calls = 0
    results = list(calc.predict(frames))
    assert Counted.calls == 2 * 5
    for atoms, result in zip(frames, results, strict=True):
        for name in ("stress", "energies", "force_deviation"):
            np.testing.assert_allclose(getattr(result, name), calc.get_property(name, atoms))


@pytest.mark.parametrize("share", [0.4, 0.9])
def test_noise_on_symmetric_cells_does_not_blow_up_the_bars(share):
    rng = np.random.default_rng(SEED)
    frames = []
    for _ in range(140):
        atoms = bulk("Cu", cubic=True)
        atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, 0.02, (3, 3))), scale_atoms=True)
        atoms.rattle(0.08 * (rng.random() > share), rng=rng)
        noisy = EMT().get_forces(atoms) + rng.normal(0, 0.004, (4, 3))
        frames.append(labelled(atoms, EMT(), forces=noisy))
    members = [GMPPotential(seed=SEED + seed).fit(frames[:60], max_steps=60) for seed in range(2)]
    for scale in ("deviation", "latent", "mahalanobis"):
        calc = UncertainCalculator(EnsemblePotential(members), scale=scale)
        forces = evaluate(calc.calibrate(frames[60:100], frames[:60]), frames[100:]).forces
        assert forces.bar.mean_width < 5 * forces.constant_bar.mean_width, scale
