"""Which candidates to label, and which to select.

Under a threshold this is conformal selection (Jin and Candès, arXiv:2210.01408, cited from memory).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from ase_uq.learning.screening.regression import Belief, Regression

ROUNDS, FEWEST_IN_A_ROUND = 12, 4
"""A round gets this part of the budget, and at least so many labels."""
ENOUGH = 0.95
"""The share of the true ones that a plan must expect to find, for learning to end early."""
LENGTHS = 40
"""Of the shortlist are tried."""


class Labels(Protocol):
    """The labels of a screening. To resume, a strategy runs again and gets its earlier rounds."""

    truths: dict[int, float]
    """The quantity of each candidate that has a label, by its index."""

    @property
    def tried(self) -> list[int]:
        """Also those whose job failed, or whose label is held back."""

    @property
    def room(self) -> int:
        """The jobs that the budget has left."""

    @property
    def has_test(self) -> bool:
        """Whether the stored rounds end with a random draw that has spent the budget."""

    def earlier_round(self) -> bool:
        """Take in the next stored round of learning, and tell whether there was one."""

    def learn(self, indices: Sequence[int]) -> None:
        """Label some."""

    def draw(self, shortlist: Sequence[int]) -> tuple[list[int], list[int]]:
        """Label random ones with all that is left. Return them and the shortlist, as stored."""


class Selection(NamedTuple):
    selected: list[int]
    belief: Belief
    basis: str


@dataclass
class Strategy:
    regression: Regression
    labels: Labels
    alpha: float
    rng: np.random.Generator
    belief: Belief = field(init=False)

    def __post_init__(self) -> None:
        self.belief, self._budget = self.regression.belief({}), self.labels.room
        self._size = max(self._budget // ROUNDS, FEWEST_IN_A_ROUND)

    def lowest(self, count: int) -> Selection:
        """Label by the lower bound, until no other candidate is likely to be among the lowest."""
        labels = self.labels
        chance = np.inf
        self._begin(max(2 * count, self._size))
        while True:
            belief = self.belief
            known = sorted(labels.truths.values())
            limit = known[count - 1] if len(known) >= count else np.inf
            chances = self._untried(belief.chance_under(limit)) if limit < np.inf else None
            chance = np.inf if chances is None else chances.sum()
            if chance < self.alpha or not labels.room or len(labels.tried) == len(belief.means):
                break
            bounds = belief.means - np.nan_to_num(belief.deviations, posinf=0)
            self._learn(bounds if chances is None else -chances, min(self._size, max(count, 4)))
        order = np.argsort(belief.means, kind="stable")[:count].tolist()
        if len(labels.truths) == len(belief.means):
            return Selection(order, belief, "promise: every candidate has a label")
        if chance < np.inf:  # a candidate whose job failed may belong among them too
            chance += belief.chance_under(limit)[self._lacking].sum()
        basis = f"estimate: about {chance:.2g} of the others may belong among them"
        if chance >= self.alpha:
            basis = "estimate: the labels are too few to settle it"
            if chance < np.inf:
                basis += f", and about {chance:.2g} others may belong among them"
        return Selection(order, belief, basis)

    def below(self, threshold: float) -> Selection:
        """Learn while that pays, and then test a shortlist on new, random labels."""
        labels = self.labels
        covers_all = self._budget >= len(self.belief.means)
        self._begin(0 if covers_all else min(2 * self._size, self._budget // 2))
        while True:
            chances = self._untried(self.belief.chance_under(threshold))
            hits = sum(value < threshold for value in labels.truths.values())
            shortlist, expected = self._shortlist(chances, hits)
            # A shortlist that is labelled whole is best labelled in order, learning on the way.
            whole = len(shortlist) <= labels.room and labels.room < len(chances) - len(labels.tried)
            enough = expected >= ENOUGH * (hits + chances.sum())
            if labels.has_test:
                whole = False
                break
            if whole and labels.room and chances.sum() > self.alpha:
                self._learn(-chances, self._size)
            elif not (whole or enough) and labels.room - self._size >= self._budget / 2:
                self._learn(abs(chances - 0.6), self._size)
            else:
                break
        drawn, shortlist = labels.draw([] if whole else shortlist)
        known = [index for index, value in labels.truths.items() if value < threshold]
        # A drawn candidate's label serves its copies too, which the test must not count twice.
        copies = labels.truths.keys() & set(shortlist) - set(drawn)
        tested = _passing(shortlist, drawn, set(known) - copies, self.alpha)
        tested = [index for index in tested if index not in labels.truths]
        basis = f"promise: on average, at most {100 * self.alpha:g}% of the picks are false"
        if not tested:
            basis = f"promise: each pick has a label under {threshold:g}"
            if not known:
                basis = f"promise: no label is under {threshold:g}"
        chances[self._lacking] = self.belief.chance_under(threshold)[self._lacking]
        missed = np.delete(chances, [*labels.truths, *tested]).sum()
        if not tested and missed >= 1:
            basis += ". The labels are too few to select any without its own"
        if missed >= 0.5:
            basis += f". About {max(missed, 1):.0f} more may be under it"
        belief = self.belief
        belief.means[list(labels.truths)] = list(labels.truths.values())
        return Selection(sorted([*known, *tested], key=belief.means.__getitem__), belief, basis)

    @property
    def _lacking(self) -> list[int]:
        """The candidates that were tried and have no label."""
        return [index for index in self.labels.tried if index not in self.labels.truths]

    def _begin(self, count: int) -> None:
        """Take in the earlier rounds, and bring the labels up to ``count``.

        Half of the new ones are the model's lowest. The others are random, to show its errors
        elsewhere.
        """
        labels = self.labels
        order = np.argsort(self.belief.means, kind="stable")
        while labels.earlier_round():
            pass
        count -= len(labels.tried)
        order = order[~np.isin(order, labels.tried)]
        if count > 0 and labels.room and len(order) and not labels.has_test:
            lowest = order[: count // 2]
            random = self.rng.permutation(order[count // 2 :])[: count - count // 2]
            labels.learn([*lowest, *random][: labels.room])
        self.belief = self.regression.belief(labels.truths)

    def _learn(self, ranks: np.ndarray, count: int) -> None:
        tried = set(self.labels.tried)
        order = [
            i
            for i in np.argsort(ranks, kind="stable")[: len(tried) + count].tolist()
            if i not in tried
        ]
        self.labels.learn(order[: min(count, self.labels.room)])
        self.belief = self.regression.belief(self.labels.truths)

    def _untried(self, chances: np.ndarray) -> np.ndarray:
        chances[self.labels.tried] = 0
        return chances

    def _shortlist(self, chances: np.ndarray, hits: int) -> tuple[list[int], float]:
        """Return the list that should give the most true picks, and how many it should give."""
        order = np.lexsort([self.belief.means, -chances])
        order = order[~np.isin(order, self.labels.tried)]
        room = self.labels.room
        true = np.cumsum(chances[order])
        if len(order) <= room or not room:
            return order[:room].tolist(), hits + (true[-1] if room and len(order) else 0)
        best = true[room - 1], room
        for length in np.unique(np.geomspace(room + 1, len(order), LENGTHS).astype(int)):
            drawn = room / length
            picks = np.arange(1, length + 1)
            known = hits + drawn * true[length - 1]
            false = picks - true[:length]
            bound = (1 + drawn * false) * (length - room) / (room + 1)
            passing = np.flatnonzero(bound <= self.alpha * (known + (1 - drawn) * picks))
            found = known - hits + (1 - drawn) * (true[passing[-1]] if len(passing) else 0)
            best = (found, length) if found > best[0] + 0.5 else best
        return order[: best[1]].tolist(), hits + best[0]


def _passing(shortlist: list[int], drawn: list[int], hits: set[int], alpha: float) -> list[int]:
    """Return the unlabelled candidates that Benjamini and Hochberg's step selects.

    The ``shortlist`` is in the order of the score. A drawn one that is not among the ``hits`` is
    false, or its job failed. The hits are selected too, and so count towards the share.
    """
    order = np.array(shortlist, dtype=int)
    is_drawn = np.isin(shortlist, drawn)
    false = np.cumsum(is_drawn & ~np.isin(order, list(hits)))
    expected = (1 + false) / (len(drawn) + 1) * np.sum(~is_drawn)
    passing = np.flatnonzero(expected <= alpha * (len(hits) + np.cumsum(~is_drawn)))
    end = passing[-1] + 1 if len(passing) else 0
    return order[:end][~is_drawn[:end]].tolist()
