"""The numeric choices of recalling a training set.

A model that learns on without its training data would forget them. So ``search.py`` looks for
structures whose mean latent vectors match those of the training structures (the targets), which the
model file stores. It starts from the guesses of ``guesses.py``, and varies the best. The "first
model" is the one that the run began with; it labels these recalled structures. ``memory.py`` then
compares it with the oracle, and prepares the structures for retraining.

The oracle is the reference calculator. "Novelty" is an atom's latent distance from the training
data, scaled so that nine in ten calibration atoms are under 1.
"""

from __future__ import annotations

from dataclasses import dataclass

from ase_uq.learning.storage.choices import StoredChoices


@dataclass(frozen=True)
class RecallSettings(StoredChoices):
    """How structures are recalled, and how they are used.

    The values were chosen on metals, an alloy and a molecule; see ``benchmarks/forgetting.py``.
    Those that give no reason were set by hand.
    """

    # The search

    max_structures: int = 64
    """The number of random targets. A target gives up to two structures to train on, and one to
    hold out."""
    rare_targets: int = 16
    """The number of further targets that are spread evenly, as a random draw misses rare kinds."""
    trials: int = 800
    """The number of variations that are tried. The built-in potential takes seconds for them."""
    tuned_trials: int = 150
    """The same for a tuned network, which may take a second for each, and forgets less."""
    target_weight: float = 2.0
    """The weight of the logarithm of the distance from a target in a candidate's cost, beside that
    of its novelty. With less, the structures that are easiest for the model win."""
    parent_choices: int = 3
    """A variation starts from any of this many best matches, so that the results differ."""
    max_error_ratio: float = 3.0
    """A target's first match, which the error bars count as known, has an expected error within
    this many of the model's usual errors."""
    max_uncertain_ratio: float = 10.0
    """The same for its second match, which is only trained on. The most strained of a model's real
    training structures have such ratios, and would otherwise be forgotten."""
    energy_error_allowance: float = 2.0
    """A further factor for its energy bar, since energy bars vary more among similar data."""
    min_separation: float = 0.4
    """Two recalled structures differ by at least this share of the typical latent distance between
    neighbouring training structures."""

    # The first guesses

    max_atoms: int = 64
    """The most atoms in a first guess. A local potential learns no more from a larger cell."""
    formula_count: int = 6
    """First guesses are made for this many chemical formulas of the calibration structures."""
    vacuum: float = 8.0
    """The width in Å of the vacuum between two surfaces, beyond the range of a local potential."""
    slab_thickness: float = 3.5
    """The thickness of a slab in bond lengths. Its middle is then much like the crystal."""
    fallback_volume_factors: tuple[float, float] = (0.85, 1.0)
    """The range of volumes to try if the model file states none, relative to the volume from
    covalent radii, which is often too large."""
    vacuum_volume_factor: float = 1.3
    """Data with this many times a crystal's volume per atom may have held surfaces."""
    bond_directions: int = 300
    """The number of directions that are tried for each bond of a random molecule. The best of them
    is right within some degrees."""

    # The variations

    rattle_range: tuple[float, float] = (0.004, 0.06)
    """The range of displacements, in bond lengths: from a cold crystal to one that melts."""
    strain: float = 0.015
    """The spread of a strain. Several in a row reach the edge of most training sets."""
    change_probabilities: tuple[float, ...] = (0.5, 0.15, 0.2, 0.1, 0.05)
    """How often a variation that is no rattle is a strain, a swap of atoms, a change of element, a
    vacancy, or a cleavage."""
    atoms_per_changed_site: int = 4
    """A swap or a change of element takes two sites, and up to one more for this many atoms."""
    md_share: float = 0.06
    """With the built-in potential, the share of the variations that are short runs of MD. These
    take most of the time."""
    costly_md_share: float = 0.01
    """The same with any other potential, whose steps are far more expensive."""
    md_temperature_range: tuple[float, float] = (50.0, 3000.0)
    """The range of those runs' temperatures in K, which few training sets go beyond."""
    md_timestep_factor: int = 2
    """Their time step, as a multiple of the usual one for the structure."""
    md_steps_per_frame: int = 12
    """The steps between two frames of a run, which make about a quarter of a vibration."""
    md_velocity_renewal: float = 0.3
    """The share of the kinetic energy that is drawn anew at each frame. More slows a torsion."""
    md_atom_budget: int = 300
    """A run ends when its frames hold this many atoms, so a molecule has time to change shape."""

    # Comparing the oracle's labels with the first model

    agreement_bars: float = 3.0
    """A label agrees with the first model if it is within this many of the model's error bars."""
    energy_noise: float = 1e-3
    """The energy in eV per atom by which two calculations of one reference may always differ."""
    force_noise: float = 0.05
    """The same for a force, in eV/Å."""
    well_known_bar_ratio: float = 10.0
    """A label shows the oracle's energy zero if the first model's bar on it is within this many
    times the median bar of the recalled structures."""
    suspect_energy_gap: float = 0.3
    """Without such a label, a gap of more eV per atom than this may well be another zero."""

    # Retraining, and warning of what was lost

    max_label_repeats: int = 8
    """The most times that a real label counts, to weigh as much as the recalled structures."""
    brief_step_factor: int = 2
    """The factor on the steps of a brief retraining, as recalled structures take half of them."""
    missed_atom_novelty: float = 1.5
    """A training atom was missed if no recalled atom lies within this novelty of it. Novelty is a
    latent distance, relative to the calibrated limit for the element."""
    max_missed_share: float = 0.1
    """The user is told if more than this share of an element's training atoms were missed."""
    worst_share: float = 0.1
    """The share of the held-out structures, those that changed most, by which a loss is judged. A
    mean over all would hide the loss of one composition or of the compressed cells."""
    max_change_ratio: float = 2.0
    """The user is told if those changed by over this many of the first model's median errors."""
    min_bar_ratio: float = 0.9
    """The user is told if the force bars on the held-out structures shrank to less than this share.
    A 90% bar for normal errors then covers under 83%."""
