"""How far structures and atoms lie from the training set, as the network sees them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ase_uq.potentials.base import Prediction
from ase_uq.uncertainty.signals.base import Signals, signal, stacked
from ase_uq.uncertainty.signals.neighborhood import around


@signal
def latents(signals: Signals) -> np.ndarray:
    """(A, D)."""
    both = zip(signals.frames, signals.predictions, strict=True)
    potential = signals.potential
    return stacked([potential.latents(a) if p.latents is None else p.latents for a, p in both])


@signal
def means(signals: Signals) -> np.ndarray:
    """(S, D): each structure's mean latent."""
    return signals.averages(signals.latents)


@signal
def nearest(signals: Signals) -> np.ndarray:
    """(S,): the mean distance to the nearest training structures, the paper's d."""
    space = signals.training.space
    return space.structure_distances(signals.means, signals.neighbors, signals.device)


@signal
def mahalanobis(signals: Signals) -> np.ndarray:
    """(S,): of the mean latents, from those of the training set."""
    return signals.training.space.structure_mahalanobis(signals.means)


@signal
def atom_points(signals: Signals) -> np.ndarray:
    """The `latents`, in the units that distances are measured in."""
    return signals.training.space.standardised(signals.latents, "atom")


@signal
def atom_nearest(signals: Signals) -> np.ndarray:
    """(A,): the mean distance to the nearest training atoms of the same element."""
    space = signals.training.space
    numbers = signals.numbers
    return space.atom_distances(signals.atom_points, numbers, signals.neighbors, signals.device)


@signal
def atom_mahalanobis(signals: Signals) -> np.ndarray:
    """(A,): from the training atoms of the same element."""
    return signals.training.space.atom_mahalanobis(signals.atom_points, signals.numbers)


@signal
def nearby_nearest(signals: Signals) -> np.ndarray:
    """(A,): `atom_nearest` over each atom and its neighbours."""
    return around(signals, signals.atom_nearest)


@signal
def nearby_mahalanobis(signals: Signals) -> np.ndarray:
    """(A,): the same of `atom_mahalanobis`."""
    return around(signals, signals.atom_mahalanobis)


@signal
def strangeness(signals: Signals) -> np.ndarray:
    """(A,): `nearby_mahalanobis`, but from the training atoms of all elements together."""
    points = signals.atom_points
    no_element = np.zeros(len(points), dtype=int)
    distances = signals.training.space.atom_mahalanobis(points, no_element)
    return around(signals, distances)


@signal
def in_features(signals: Signals) -> Signals:
    """The same structures, with GMP features in the place of latents."""
    assert signals.training.features is not None
    training = replace(signals.training, space=signals.training.features)
    features = signals.potential.all_features(signals.frames)
    predictions = [Prediction(0.0, rows) for rows in features]
    return Signals(
        signals.potential, training, signals.neighbors, signals.frames, predictions, signals.device
    )
