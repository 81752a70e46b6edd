"""A new signal is one file, and every user of a bar takes the same way to it."""

from dataclasses import dataclass

import numpy as np
import pytest
from ase.neighborlist import neighbor_list

from ase_uq import Scale, UncertainCalculator, evaluate
from ase_uq.uncertainty.scales import SCALES
from ase_uq.uncertainty.signals import signal
from ase_uq.uncertainty.signals.base import SIGNALS
from ase_uq.uncertainty.signals.neighborhood import around
from ase_uq.uncertainty.training_set import REFERENCES, Reference


@pytest.fixture
def _density_signal(calc):  # the shared model is made first, and must not hold this
    @dataclass(frozen=True)
    class UsualVolume(Reference):
        name = "usual volume"
        volume: np.ndarray

        @classmethod
        def of(cls, potential, frames):
            return cls(np.array([np.mean([atoms.cell.volume for atoms in frames])]))

        @classmethod
        def from_arrays(cls, arrays):
            return cls(arrays["volume"])

    @signal
    def swelling(signals):
        return signals.volumes / signals.training.references["usual volume"].volume

    class BySwelling(Scale):
        name = "swelling"

        def energy(self, signals):
            return signals.swelling

        def forces(self, signals):
            return np.repeat(signals.swelling, signals.sizes)

    yield
    del REFERENCES["usual volume"], SIGNALS["swelling"], SCALES["swelling"]


@pytest.mark.usefixtures("_density_signal")
def test_a_signal_that_remembers_the_training_set_needs_no_edit_elsewhere(
    calc, alloy_sets, copper, tmp_path
):
    calc.calibrate(alloy_sets[1][:20], training=alloy_sets[0][:20], scale="swelling")
    calc.save(tmp_path / "model.uq")
    again = UncertainCalculator.load(tmp_path / "model.uq")
    bar = calc.get_property("uncertainty", copper)
    copper.set_cell(1.1 * copper.cell, scale_atoms=True)
    assert again.get_property("uncertainty", copper) == pytest.approx(1.1**3 * bar)


def test_a_signal_is_measured_once_and_only_when_it_is_read(calc, copper, monkeypatch):
    walks = []
    walk = SIGNALS["neighborhood"]
    monkeypatch.setitem(SIGNALS, "neighborhood", lambda signals: walks.append(1) or walk(signals))
    copper.get_forces()
    assert not walks
    calc.snapshot(copper)
    assert len(walks) == 1


def test_the_mean_over_a_neighborhood_is_that_of_ases_pairs(calc, copper):
    values = np.arange(1.0, len(copper) + 1)
    first, second, lengths = neighbor_list("ijd", copper, 4.0)
    weights = (1 - (lengths / 4) ** 2) ** 2
    sums = values**2 + np.bincount(first, weights * values[second] ** 2)
    expected = np.sqrt(sums / (1 + np.bincount(first, weights)))
    found = around(calc.results_of(copper).bars.signals, values)
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize("alpha", [0.1, 0.3])
def test_an_evaluation_judges_the_bars_that_the_calculator_gives(calc, alloy_sets, alpha):
    calc.set(alpha=alpha)
    frames = alloy_sets[2][:30]
    details = evaluate(calc, frames).details
    results = list(calc.predict(frames))
    np.testing.assert_allclose(details.energy["bars"], [r.uncertainty for r in results])
    forces = np.concatenate([result.force_uncertainty for result in results])
    np.testing.assert_allclose(details.forces["bars"], forces)
