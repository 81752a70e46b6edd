"""What must hold for any pretrained network, whichever package it is from."""

import numpy as np
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from helpers import SEED, force_mae

from ase_uq import CorrectedPotential, UncertainCalculator
from ase_uq.potentials.adapted.tuned import TunedPotential


def mixed_structures():
    """A molecule, a lone atom, a slab, crystals, atoms out of reach, and a wire."""
    frames = [
        Atoms("Cu2Ag", molecule("H2O").positions * 2.5),
        Atoms("Cu"),
        fcc111("Cu", (1, 1, 3), vacuum=4),
        bulk("CuAg", "rocksalt", a=5),
        Atoms("Ag2", [[0, 0, 0], [0, 0, 9]]),
        bulk("Cu", cubic=True),
        Atoms("Ag2", [[0, 0, 0], [1.4, 2, 0]], cell=[2.8, 0, 0], pbc=[1, 0, 0]),
    ]
    for atoms in frames:
        atoms.rattle(0.05)
        atoms.info = {}  # MACE cannot compare the arrays in that of a slab
    return frames


def assert_batches_match(potential, frames):
    assert potential.tunable()
    batch = potential.complete_all(frames)
    latents = potential.all_latents(frames)
    for atoms, found, rows in zip(frames, batch, latents, strict=True):
        single = potential.predict_with_stress(atoms)
        np.testing.assert_allclose(rows, single.latents, atol=2e-4)
        for name in ("energy", "forces", "stress", "energies", "latents"):
            if (expected := getattr(single, name)) is None:
                assert getattr(found, name) is None
            else:
                room = 1e-5 if name == "stress" else 2e-4
                np.testing.assert_allclose(getattr(found, name), expected, atol=room)


def assert_it_tunes(base, frames, test, tmp_path, steps, **loading):
    """Return the calibrated model, after checking all that holds for any network."""
    before = base.fingerprint
    old = base.predict(test[0])
    potential = CorrectedPotential(base, seed=SEED).fit(frames, max_steps=steps)
    assert isinstance(potential, TunedPotential)
    assert isinstance(potential, CorrectedPotential)
    assert force_mae(potential, test) < force_mae(base, test)
    assert potential.error_ratio < 1
    assert base.fingerprint == before != potential.fingerprint
    np.testing.assert_allclose(base.predict(test[0]).forces, old.forces, atol=1e-5)
    calc = UncertainCalculator(potential).calibrate(frames)
    calc.save(path := tmp_path / "tuned.uq")
    again = UncertainCalculator.load(path, **loading)
    assert again.potential.fingerprint == potential.fingerprint
    for name in ("energy", "forces", "uncertainty", "force_uncertainty"):
        values = [own.get_property(name, test[0]) for own in (calc, again)]
        assert np.isfinite(values).all()
        np.testing.assert_allclose(*values, rtol=1e-3, atol=1e-4)
    return calc
