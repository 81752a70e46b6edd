"""The hop of a vacancy in copper, drawn with its error band. EMT stands in for DFT.

It takes under a minute, and writes barrier.png.
"""

import numpy as np
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.mep import NEB
from ase.optimize import BFGS
from matplotlib.figure import Figure

from ase_uq import GMPPotential, UncertainCalculator, energy_difference, read_dataset, split

crystal = bulk("Cu", a=3.59, cubic=True).repeat(2)
rng = np.random.default_rng(0)


def hop(share):
    atoms = crystal[1:]
    atoms.positions[0] *= 1 - share
    return atoms


frames = [hop(share) for share in rng.uniform(0, 0.5, 80)]
for atoms in frames:
    atoms.rattle(rng.uniform(0.02, 0.08), rng=rng)
    atoms.calc = EMT()
training, calibration = split(read_dataset(frames), (0.7, 0.3))
potential = GMPPotential().fit(training, max_steps=1000)
calc = UncertainCalculator(potential).calibrate(calibration, training=training)

images = [hop(share) for share in np.linspace(0, 1, 9)]
for atoms in images:
    atoms.calc = calc
for end in (images[0], images[-1]):
    BFGS(end, logfile=None).run(fmax=0.02)
band = NEB(images, climb=True, method="improvedtangent", allow_shared_calculator=True)
BFGS(band, logfile=None).run(fmax=0.03, steps=100)

path = [energy_difference(calc, atoms, images[0]) for atoms in images]
barrier = max(path, key=lambda own: own.value)
print("The barrier is", barrier)

energies, bars = np.array([(own.value, own.uncertainty) for own in path]).T
truth = np.array([EMT().get_potential_energy(atoms) for atoms in images])
truth -= truth[0]
figure = Figure(figsize=(6, 5), layout="constrained")
top, bottom = figure.subplots(2, sharex=True, height_ratios=(2, 1))
for panel, zero in ((top, 0), (bottom, energies)):
    own = energies - zero
    panel.fill_between(range(len(own)), own - bars, own + bars, alpha=0.3, label="90% band")
    panel.plot(own, label="model")
    panel.plot(truth - zero, "k.", label="reference")
top.set(ylabel="energy (eV)", title=f"barrier {barrier}")
bottom.set(xlabel="image", ylabel="less the model (eV)")
top.legend(frameon=False, loc="upper left")
figure.savefig("barrier.png", dpi=110)
