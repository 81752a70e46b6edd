"""Labels of two levels of theory are never mixed."""

import numpy as np
import pytest
from ase import Atoms
from ase.calculators.emt import EMT
from helpers import labelled, with_labels

from ase_uq import (
    ActiveLearner,
    CalculatorPotential,
    GMPPotential,
    InputError,
    UncertainCalculator,
    read_dataset,
)


def test_two_levels_of_theory_are_refused_wherever_they_meet(water_frames, tmp_path):
    frames = [labelled(atoms, EMT()) for atoms in water_frames]
    for index, atoms in enumerate(frames):
        atoms.info["xc"] = "PBE" if index < 30 else "HSE06"
    pbe = frames[:30]
    hse = frames[30:]
    UncertainCalculator(GMPPotential().fit(pbe, max_steps=2)).save(tmp_path / "pbe.uq")
    calc = UncertainCalculator.load(tmp_path / "pbe.uq")
    shifted = [
        with_labels(own, energy=own.get_potential_energy() - 500 * (index % 2))
        for index, own in enumerate(water_frames)
    ]
    learner = ActiveLearner(
        calc, training=pbe, directory=tmp_path / "pool", fit_options={"max_steps": 2}
    )
    for mix in (
        lambda: GMPPotential().fit(frames, max_steps=2),
        lambda: GMPPotential().fit(shifted, max_steps=2),
        lambda: calc.calibrate(hse, pbe),
        lambda: calc.calibrate(hse),
        lambda: (
            UncertainCalculator(CalculatorPotential(EMT()))
            .calibrate(pbe[:9], pbe[9:])
            .calibrate(hse)
        ),
        lambda: ActiveLearner(training=pbe, calibration=hse, directory=tmp_path / "run"),
        lambda: learner.learn_from_pool(hse, 1, 4),
    ):
        with pytest.raises(InputError, match=r"levels? of theory"):
            mix()
    assert GMPPotential().fit(read_dataset(frames, theory="any"), max_steps=2).trained
    assert calc.calibrate(read_dataset(hse, theory="any"), pbe).calibrated


def test_a_dimer_scan_is_no_second_level_of_theory(alloy_sets):
    dimers = [Atoms("Cu2", [[0, 0, 0], [0, 0, r]]) for r in np.linspace(0.9, 3, 22)]
    frames = alloy_sets[0][:20] + [labelled(atoms, EMT()) for atoms in dimers]
    assert GMPPotential().fit(frames, max_steps=2).trained
