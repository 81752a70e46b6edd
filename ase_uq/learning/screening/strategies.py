"""Which candidates of a screening to label, and which to select.

There are two questions. For the lowest few, the candidates that are likeliest to be among them are
labelled, until no other is likely to be.

For all under a threshold, the first labels improve the regression. The rest of the budget then goes
to a test: a random draw from a shortlist, whose labels tell how far down the shortlist one may
select. This is conformal selection (Jin and Candès, arXiv:2210.01408, cited from memory), and it
bounds the expected share of false picks by α. A hit is a candidate that is truly under the
threshold.

A label is the reference's value for one candidate. A result is a "promise" if its bound is proved,
and otherwise an estimate.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ase_uq.learning.screening.regression import Forecast, Regression
from ase_uq.learning.storage.choices import StoredChoices


@dataclass(frozen=True)
class ScreeningStrategySettings(StoredChoices):
    """How a screening spends its budget. The values were set by hand."""

    rounds: int = 12
    """A round of learning gets the budget divided by this."""
    fewest_per_round: int = 4
    """It gets at least this many labels, as far as the budget allows."""
    first_round_factor: int = 2
    """The first round is this many times as large as a later one. In a search for the lowest n
    candidates, it has this many times n labels, and no fewer than a later round."""
    test_share: float = 0.5
    """The share of the budget that learning must leave for the test."""
    enough_hits_share: float = 0.95
    """Learning ends early once the test is expected to find this share of all hits."""
    informative_chance: float = 0.6
    """Learning labels the candidates whose chance of being a hit is nearest to this."""
    shortlist_lengths_to_try: int = 40
    """This many lengths of the shortlist are compared, evenly spaced in their logarithm."""
    smallest_gain: float = 0.5
    """A longer shortlist is taken only if it is expected to find this many more hits."""


class LabelSource(Protocol):
    """Where a strategy gets its labels. Candidates are known by their index.

    To resume, a strategy runs again from its start, and replays the stored rounds.
    """

    true_values: dict[int, float]
    """The reference's value for each candidate that has a label."""

    @property
    def tried(self) -> list[int]:
        """The candidates that were asked for, even if the job failed or the label is held back."""

    @property
    def budget_left(self) -> int:
        """The number of jobs that may still be run."""

    @property
    def has_stored_test(self) -> bool:
        """Whether the only stored round left is a random draw that has spent the budget."""

    def replay_round(self) -> bool:
        """Take in the next stored round of learning, and tell whether there was one."""

    def label(self, indices: Sequence[int]) -> None:
        """Label these candidates."""

    def draw(self, shortlist: Sequence[int]) -> tuple[list[int], list[int]]:
        """Spend the rest of the budget on a random draw from the shortlist.

        Return the drawn candidates and the shortlist. A stored test takes the place of both.
        """


class Selection(NamedTuple):
    """The outcome of a strategy."""

    selected: list[int]
    """The indices of the selected candidates, the lowest first."""
    forecast: Forecast
    basis: str
    """For the user: whether this is a promise or an estimate, and of what."""


class Strategy:
    """Answers one screening question. ``alpha`` is the share of false picks that is allowed."""

    def __init__(
        self,
        regression: Regression,
        labels: LabelSource,
        alpha: float,
        rng: np.random.Generator,
        settings: ScreeningStrategySettings,
    ) -> None:
        self._regression = regression
        self._labels = labels
        self._alpha = alpha
        self._rng = rng
        self._settings = settings
        self._forecast = regression.forecast({})
        self._candidate_count = len(self._forecast.means)
        self._budget = labels.budget_left
        self._round_size = max(self._budget // settings.rounds, settings.fewest_per_round)

    def lowest(self, count: int) -> Selection:
        """Select the ``count`` lowest. Label until fewer than α others are expected among them."""
        settings = self._settings
        labels = self._labels
        self._begin(max(settings.first_round_factor * count, self._round_size))
        round_size = min(self._round_size, max(count, settings.fewest_per_round))
        while True:
            forecast = self._forecast
            known = sorted(labels.true_values.values())
            if len(known) >= count:
                cutoff = known[count - 1]
                chances = self._chances_of_untried(cutoff)
                expected_others = chances.sum()
                ranks = -chances
            else:  # too few labels for a cutoff, so go by each candidate's lower bound
                cutoff = np.inf
                expected_others = np.inf
                ranks = forecast.means - np.nan_to_num(forecast.deviations, posinf=0)
            all_are_tried = len(labels.tried) == self._candidate_count
            if expected_others < self._alpha or not labels.budget_left or all_are_tried:
                break
            self._learn(ranks, round_size)
        selected = np.argsort(forecast.means, kind="stable")[:count].tolist()
        return Selection(selected, forecast, self._basis_of_lowest(expected_others, cutoff))

    def below(self, threshold: float) -> Selection:
        """Select those under a threshold: learn while that pays, and then test a shortlist."""
        labels = self._labels
        if self._budget >= self._candidate_count:
            self._begin(0)
        else:
            first_round = self._settings.first_round_factor * self._round_size
            for_learning = int(self._budget * (1 - self._settings.test_share))
            self._begin(min(first_round, for_learning))
        shortlist, chances = self._learn_until_the_test(threshold)
        drawn, shortlist = labels.draw(shortlist)

        hits = [index for index, value in labels.true_values.items() if value < threshold]
        # A drawn candidate's label serves its copies too, which the test must not count twice.
        copies = labels.true_values.keys() & (set(shortlist) - set(drawn))
        passed = conformal_selection(shortlist, drawn, set(hits) - copies, self._alpha)
        passed = [index for index in passed if index not in labels.true_values]

        forecast = self._forecast
        failed = self._tried_without_label
        chances[failed] = forecast.chance_under(threshold)[failed]
        expected_missed = np.delete(chances, [*labels.true_values, *passed]).sum()
        basis = self._basis_of_below(threshold, hits, passed, expected_missed)
        forecast.means[list(labels.true_values)] = list(labels.true_values.values())
        selected = sorted([*hits, *passed], key=lambda index: forecast.means[index])
        return Selection(selected, forecast, basis)

    def _learn_until_the_test(self, threshold: float) -> tuple[list[int], np.ndarray]:
        """Run rounds of learning. Return the shortlist to test, and each untried one's chance.

        The shortlist is empty if the budget has allowed for labelling all that are likely hits.
        """
        settings = self._settings
        labels = self._labels
        while True:
            chances = self._chances_of_untried(threshold)
            hit_count = sum(value < threshold for value in labels.true_values.values())
            shortlist, expected_hits = self._best_shortlist(chances, hit_count)
            if labels.has_stored_test:
                return shortlist, chances

            budget_left = labels.budget_left
            untried_count = len(chances) - len(labels.tried)
            if len(shortlist) <= budget_left < untried_count:
                # A shortlist that can be labelled whole is best labelled in order, while learning.
                if not (budget_left and chances.sum() > self._alpha):
                    return [], chances
                self._learn(-chances, self._round_size)
                continue
            finds_enough = expected_hits >= settings.enough_hits_share * (hit_count + chances.sum())
            can_spare_a_round = budget_left - self._round_size >= self._budget * settings.test_share
            if finds_enough or not can_spare_a_round:
                return shortlist, chances
            self._learn(abs(chances - settings.informative_chance), self._round_size)

    def _basis_of_lowest(self, expected_others: float, cutoff: float) -> str:
        """Say how sure the selection is, if so many untried ones are expected under the cutoff."""
        if len(self._labels.true_values) == self._candidate_count:
            return "promise: every candidate has a label"
        if expected_others < np.inf:  # a candidate whose job failed may belong among them too
            expected_others += self._forecast.chance_under(cutoff)[self._tried_without_label].sum()
        if expected_others >= self._alpha:
            basis = "estimate: the labels are too few to settle it"
            if expected_others < np.inf:
                basis += f", and about {expected_others:.2g} others may belong among them"
            return basis
        return f"estimate: about {expected_others:.2g} of the others may belong among them"

    def _basis_of_below(
        self, threshold: float, hits: list[int], passed: list[int], expected_missed: float
    ) -> str:
        """Say what is promised of the labelled ``hits`` and the unlabelled ones that ``passed``."""
        if passed:
            basis = f"promise: on average, at most {100 * self._alpha:g}% of the picks are false"
        elif hits:
            basis = f"promise: each pick has a label under {threshold:g}"
        else:
            basis = f"promise: no label is under {threshold:g}"
        if not passed and expected_missed >= 1:
            basis += ". The labels are too few to select any without its own"
        if expected_missed >= 0.5:  # it rounds to one or more
            basis += f". About {max(expected_missed, 1):.0f} more may be under it"
        return basis

    @property
    def _tried_without_label(self) -> list[int]:
        return [index for index in self._labels.tried if index not in self._labels.true_values]

    def _begin(self, count: int) -> None:
        """Replay the stored rounds, and bring the number of tried candidates up to ``count``.

        Half of the new ones are the model's lowest. The others are random, to show its errors
        elsewhere.
        """
        labels = self._labels
        order = np.argsort(self._forecast.means, kind="stable")
        while labels.replay_round():
            pass
        lacking = count - len(labels.tried)
        order = order[~np.isin(order, labels.tried)]
        if lacking > 0 and labels.budget_left and len(order) and not labels.has_stored_test:
            half = lacking // 2
            lowest = order[:half]
            random = self._rng.permutation(order[half:])[: lacking - half]
            labels.label([*lowest, *random][: labels.budget_left])
        self._forecast = self._regression.forecast(labels.true_values)

    def _learn(self, ranks: np.ndarray, count: int) -> None:
        """Label the ``count`` untried candidates with the lowest ``ranks``, and fit again."""
        labels = self._labels
        tried = set(labels.tried)
        leading = np.argsort(ranks, kind="stable")[: len(tried) + count].tolist()
        untried = [index for index in leading if index not in tried]
        labels.label(untried[: min(count, labels.budget_left)])
        self._forecast = self._regression.forecast(labels.true_values)

    def _chances_of_untried(self, threshold: float) -> np.ndarray:
        """Return each candidate's chance of being under a threshold, with zero for the tried."""
        chances = self._forecast.chance_under(threshold)
        chances[self._labels.tried] = 0
        return chances

    def _best_shortlist(self, chances: np.ndarray, hit_count: int) -> tuple[list[int], float]:
        """Return the shortlist whose test should select the most hits, and how many.

        That number includes the ``hit_count`` that have labels already.
        """
        settings = self._settings
        order = np.lexsort([self._forecast.means, -chances])  # by chance, and ties by the mean
        order = order[~np.isin(order, self._labels.tried)]
        budget = self._labels.budget_left
        if not budget or not len(order):
            return [], hit_count
        cumulative_hits = np.cumsum(chances[order])
        if len(order) <= budget:
            return order.tolist(), hit_count + cumulative_hits[-1]

        best_length = budget
        best_yield = cumulative_hits[budget - 1]
        lengths = np.geomspace(budget + 1, len(order), settings.shortlist_lengths_to_try)
        for length in np.unique(lengths.astype(int)):
            expected = _expected_yield(cumulative_hits[:length], budget, hit_count, self._alpha)
            if expected > best_yield + settings.smallest_gain:
                best_length = length
                best_yield = expected
        return order[:best_length].tolist(), hit_count + best_yield


def _expected_yield(cumulative_hits: np.ndarray, draws: int, hit_count: int, alpha: float) -> float:
    """Return how many new hits a test of a shortlist with so many ``draws`` should select.

    ``cumulative_hits`` is the expected number of hits up to each place in the shortlist. This is
    `conformal_selection`, with every count replaced by its expectation.
    """
    length = len(cumulative_hits)
    drawn_share = draws / length
    picks = np.arange(1, length + 1)
    labelled_hits = hit_count + drawn_share * cumulative_hits[-1]
    false_picks = picks - cumulative_hits
    false_bound = (1 + drawn_share * false_picks) * (length - draws) / (draws + 1)
    passing = np.flatnonzero(false_bound <= alpha * (labelled_hits + (1 - drawn_share) * picks))
    hits_up_to_the_cut = cumulative_hits[passing[-1]] if len(passing) else 0
    return labelled_hits - hit_count + (1 - drawn_share) * hits_up_to_the_cut


def conformal_selection(
    shortlist: list[int], drawn: list[int], hits: set[int], alpha: float
) -> list[int]:
    """Return the undrawn candidates of a shortlist that Benjamini and Hochberg's step selects.

    The ``shortlist`` has the most promising first. A drawn candidate that is not among the ``hits``
    is false, or its job failed. The selection goes down to the last place at which the estimated
    number of false picks is at most α times that of all picks. The hits are selected too, and so
    count among those.
    """
    order = np.array(shortlist, dtype=int)
    is_drawn = np.isin(shortlist, drawn)
    false_draws = np.cumsum(is_drawn & ~np.isin(order, list(hits)))
    false_picks = (1 + false_draws) / (len(drawn) + 1) * np.sum(~is_drawn)
    all_picks = len(hits) + np.cumsum(~is_drawn)
    passing = np.flatnonzero(false_picks <= alpha * all_picks)
    end = passing[-1] + 1 if len(passing) else 0
    return order[:end][~is_drawn[:end]].tolist()
