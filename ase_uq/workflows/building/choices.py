"""The user's conditions for a build, and the numeric choices that a build makes by itself."""

from __future__ import annotations

from dataclasses import dataclass

from ase_uq.learning.storage.choices import StoredChoices


@dataclass(frozen=True)
class Conditions:
    """What the potential is to hold for, and what it may cost."""

    temperature: float
    """K."""
    pressure: float | None
    """GPa. With None, the cell is fixed."""
    tolerance: float
    """eV/Å. The largest force error that any atom may have."""
    max_labels: int
    """The budget of reference calculations."""
    use_sevennet: bool
    """Whether SevenNet may make the first structures."""

    def __str__(self) -> str:
        cell = "in a fixed cell" if self.pressure is None else f"at {self.pressure:g} GPa"
        return f"{self.temperature:g} K {cell}"


@dataclass(frozen=True)
class BuildChoices(StoredChoices):
    """How a build explores, and how it spends its labels. The values were set by hand."""

    training_batches: int = 3
    """The first batch is made without the model, and each later one by MD with the latest."""
    training_labels: int = 33
    """The training labels before the first check, if the budget allows."""
    training_atoms: int = 1000
    """Small molecules get more labels, until those hold this many atoms together."""
    held_out_labels: int = 18
    """Half of them are the fewest that give a 90% bar, and the other half test it."""
    fewest_tested: int = 3
    """A small budget may leave only this many held-out labels to test the bars."""
    held_out_retries: int = 2
    """How many further rounds may replace held-out frames whose jobs have failed."""
    spare_share: float = 0.12
    """The share of the budget that is kept for what the check finds."""
    repair_labels: int = 4
    """How many structures are labelled after each failed check."""
    most_repairs: int = 12
    """A model that has failed this many checks will not be mended by more labels of this kind."""
    margin: float = 0.7
    """The first checks hold the guard to this share of the tolerance. One run that only just passes
    says little of the next, whose worst moment may be worse."""
    repairs_with_margin: int = 2
    """After this many repairs, the check is made at the tolerance itself."""
    shapes: int = 5
    """How many compact supercells of a crystal are used. One long cell is added to them."""
    least_width: float = 0.6
    """The long cell's nearest image is at least this share of the most compact cell's away."""
    heats: tuple[float, ...] = (1.6, 1.3, 1.6, 0.03, 1.6, 1.3, 1.6, 1.6, 1.3, 1.6, 1.6)
    """The factors on the temperature of the training runs, in turn. A large, long run meets rare
    surroundings that a small one finds only when it is hotter."""
    held_out_heats: tuple[float, ...] = (1.0, 1.0, 0.01, 1.0, 1.0, 0.3, 1.0, 1.0, 1.0)
    """The same for the held-out frames. Users start their runs from a structure at rest, and the
    bars grow quickly outside the frames that they were calibrated on."""
    rattles: tuple[float, ...] = (0.1, 1.0, 0.4, 1.3, 0.7, 1.0)
    """The factors on the rattling of the first structures, in turn."""
    least_rattled_share: float = 0.25
    """This share of the first structures is rattled even where SevenNet could make them."""
    rattle_temperature: float = 300.0
    """K. The rattling is that of `shaken` here, and grows with the root of the temperature."""
    largest_rattle: float = 2.5
    """The most by which the temperature multiplies it, since random moves make atoms collide."""
    stretch: float = 0.012
    """The standard deviation of the isotropic strain of a training cell."""
    shear: float = 0.01
    """The standard deviation of its other strains."""
    steps_between_branches: int = 300
    """The steps at the user's conditions before each training run branches off."""
    branch_steps: int = 700
    """The length of a training run."""
    held_out_steps: int = 800
    """The steps between two held-out frames of one run, which makes them nearly independent."""
    sevennet_steps: int = 20
    """The steps between two frames of SevenNet's slow MD. It warms up for three times as many."""
    look_interval: int = 10
    """The steps between two looks at a run."""
    discarded_looks: int = 5
    """A run that breaks down has been wrong for a while, so this many of its last frames go."""
    runaway_heat: float = 3.0
    """A run has broken down when it is this many times as hot as its thermostat."""
    runaway_energy: float = 1.0
    """eV of kinetic energy that are allowed beyond that, for the fluctuations of a few atoms."""
    largest_force: float = 25.0
    """eV/Å. It has also broken down at a larger force."""
    volume_reach: float = 1.15
    """A cell may be this many times larger or smaller than any that was trained on. A model's
    pressure means nothing further out, and its cell could explode."""
    large_atoms: int = 500
    """The guarded run of the check has at least this many atoms, unless it is of a molecule."""
    large_steps: int = 10_000
    """Its length. A small molecule runs longer, up to as many steps of single atoms."""
    longest_run: int = 20_000
    """The most steps of that run."""
    denser_mesh: float = 1.5
    """One label is repeated with this many times the k-points along each axis."""
