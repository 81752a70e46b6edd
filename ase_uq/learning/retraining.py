"""The rules for retraining a potential when a round of active learning has brought new labels.

They decide whether training starts from scratch, how many steps it takes, and which structures it
emphasises. `Run.learn` in ``run.py`` collects the data and calls the functions here.

To emphasise a structure is to give it more weight in training. "Recalled" structures are generated
and labelled by a model itself, to stand in for training data that it came without.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.learning.recall.settings import RecallSettings
from ase_uq.learning.storage.choices import StoredChoices
from ase_uq.potentials.base import Potential


@dataclass(frozen=True)
class RetrainingRules(StoredChoices):
    """How the model of a run is retrained and recalibrated. The values were set by hand.

    A "small cell" is a piece that was cut from a structure too large for the reference.
    """

    largest_set_to_restart: int = 256
    """Training starts from scratch when the data double, up to this many structures.

    A potential's input scaling is fitted only at such a start, and a few structures give a poor
    one. Cool structures also give a poor one for hot ones, so the doubling of the small cells
    counts too.
    """
    fewest_emphasised: int = 8
    """Training emphasises the new labels, and at least this many of the latest structures."""
    small_cells_per_step_factor: int = 3
    """After a new small cell, a brief retraining takes its usual steps once for every this many
    small cells of the run. Such a cell is expensive, and holds much that is new."""
    step_factor_range: tuple[int, int] = (4, 10)
    """The smallest and the largest value of that factor on the steps."""
    time_blocks: int = 3
    """Beside frames of independent MD runs, the earlier calibration frames count as this many runs,
    since frames that follow each other in time are correlated."""


@dataclass(frozen=True)
class RetrainingRequest:
    """The data of one retraining, and what has changed since the one before."""

    training: list[Atoms]
    """All labelled structures to train on, with the newest last."""
    new_labels: int
    """How many of them this round has added."""
    small_cells: int
    """How many of the run's training labels are of small cells."""
    new_small_cells: int
    """How many of those this round has added."""
    effort: str
    """One of ``"brief"``, ``"usual"`` and ``"full"``."""
    fit_options: Mapping[str, Any]
    """The user's options for the potential's ``fit``."""

    @property
    def is_brief(self) -> bool:
        """Whether a brief retraining is asked for, and the user has set no other budget."""
        has_budget = self.fit_options.keys() & {"max_steps", "max_seconds"}
        return self.effort == "brief" and not has_budget


def has_doubled(before: int, now: int) -> bool:
    """Tell whether a count has reached the next power of two."""
    return now.bit_length() > before.bit_length()


def retrain_on_all_data(
    potential: Potential,
    request: RetrainingRequest,
    initial_count: int,
    restart: bool,
    rules: RetrainingRules,
) -> None:
    """Retrain a potential whose whole training set is at hand, from scratch if ``restart``.

    ``initial_count`` is how many of the training structures the run began with.
    """
    count = len(request.training)
    if initial_count:
        first_emphasised = initial_count
    elif request.effort == "full":
        first_emphasised = count  # a full training emphasises none
    else:
        # Without an older set to balance, it is the last few labels that need the emphasis.
        first_emphasised = max(0, count - max(request.new_labels, rules.fewest_emphasised))
    budget = {}
    if request.is_brief and request.new_small_cells:
        budget = _brief_budget(potential, _step_factor(request.small_cells, rules))
    elif request.is_brief and not restart:
        budget = _brief_budget(potential, 1)
    options = {**budget, **request.fit_options}
    emphasised = range(first_emphasised, count)
    potential.retrain(request.training, emphasised, restart=restart, **options)


def retrain_with_recalled_data(
    potential: Potential,
    request: RetrainingRequest,
    recalled: list[Atoms],
    rules: RetrainingRules,
    recall: RecallSettings,
) -> None:
    """Retrain a potential that came without its data, for which ``recalled`` structures stand in.

    It never starts from scratch, because only its weights hold what those data taught it.
    """
    training = request.training
    budget = {}
    if request.is_brief and request.new_small_cells:
        budget = _brief_budget(potential, _step_factor(request.small_cells, rules))
    elif request.is_brief:
        budget = _brief_budget(potential, recall.brief_step_factor)
    # A few labels are repeated, or the recalled structures would take nearly all of the steps.
    atom_ratio = sum(map(len, recalled)) // sum(map(len, training))
    repeats = int(np.clip(atom_ratio, 1, recall.max_label_repeats))
    frames = recalled + training * repeats
    emphasised_count = min(len(training), max(request.new_labels, rules.fewest_emphasised))
    emphasised = range(len(frames) - emphasised_count, len(frames))
    options = {**budget, **request.fit_options}
    potential.retrain(frames, emphasised, restart=False, **options)


def _step_factor(small_cells: int, rules: RetrainingRules) -> int:
    """Return the factor on the steps of a brief retraining that has a new small cell to learn."""
    factor = small_cells // rules.small_cells_per_step_factor
    return int(np.clip(factor, *rules.step_factor_range))


def _brief_budget(potential: Potential, factor: int) -> dict[str, Any]:
    """Return the fit options of the potential's brief retraining, multiplied by a factor."""
    return {name: factor * amount for name, amount in potential.brief_retraining.items()}
