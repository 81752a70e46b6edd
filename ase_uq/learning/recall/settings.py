"""The numeric choices of recalling a training set."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class RecallSettings:
    """They were chosen on metals, an alloy and a molecule; see ``benchmarks/forgetting.py``."""

    structures: int = 64
    """The most that are recalled. A brief retraining passes over so many a few times."""
    atoms: int = 64
    """The most in a first guess. A local potential learns no more from a larger cell."""
    trials: int = 800
    """Variations that are tried. The built-in potential takes seconds for them."""
    tuned_trials: int = 150
    """The same for a tuned network, which may take a second for each, and forgets less."""
    formulas: int = 6
    """Of the calibration structures, to make first guesses for."""
    match: float = 2.0
    """The weight of a target's latent beside novelty. With less, the easiest structures win."""
    parents: int = 3
    """A variation starts from any of so many best matches, so that the results differ."""
    rattles: tuple[float, float] = (0.004, 0.06)
    """The range of displacements, in bond lengths: from a cold crystal to one that melts."""
    strain: float = 0.015
    """The spread of a strain. Several in a row reach the edge of most training sets."""
    temperatures: tuple[float, float] = (50.0, 3000.0)
    """K: the range of the short runs, which few training sets go beyond."""
    steps: int = 12
    """Between two frames of a run. That is about a quarter of a vibration."""
    renewal: float = 0.3
    """The share of the kinetic energy that is drawn anew at each frame. More slows a torsion."""
    run_atoms: int = 300
    """A run ends when its frames hold so many atoms, so a molecule has time to change shape."""
    run_share: float = 0.06
    """Of the variations with the built-in potential are runs, which take most of the time."""
    costly_run_share: float = 0.01
    """The same with any other potential, whose steps are far dearer."""
    apart: float = 0.4
    """Two recalled structures differ by this share of the usual gap between training structures."""
    gap: float = 8.0
    """Å of vacuum in a cleft, which is beyond the reach of a local potential."""
    thickness: float = 3.5
    """Of a slab, in bond lengths. Its middle is then much like the crystal."""
    volumes: tuple[float, float] = (0.85, 1.0)
    """Shares of the volume by covalent radii, which is often too large, if a file states none."""
    roomy: float = 1.3
    """Data with so many times a crystal's volume for each atom may have held surfaces."""
    directions: int = 300
    """That are tried for a new bond of a random molecule. The best is within some degrees."""
    trust: float = 3.0
    """A structure is kept if the error to expect is within so many of the model's usual ones."""
    energy_room: float = 2.0
    """Its energy bar may be so many times wider again, since those of similar data vary more."""
    far: float = 1.5
    """A training atom was not recalled if no recalled atom is within this novelty of it."""
    missed: float = 0.1
    """The user is told if more than this share of an element's training atoms were not."""
    agreement: float = 3.0
    """A label agrees with the first model within so many of its bars."""
    least_energy: float = 1e-3
    """eV for each atom by which two calculations of one reference may always differ."""
    least_force: float = 0.05
    """The same in eV/Å."""
    well_known: float = 10.0
    """A label shows the energy zero if its bar is within so many of a recalled structure's."""
    suspect_energy: float = 0.3
    """eV for each atom. Without such a label, a larger gap may well be another zero."""
    repeats: int = 8
    """The most times that a label counts, to weigh as much as the recalled structures."""
    effort: int = 2
    """Multiplies the steps of a brief retraining, since recalled structures take half of them."""


RECALL = RecallSettings()
