"""Signals for how far structures and atoms lie from the training set, as the network sees them.

A signal is a quantity that hints at the error and needs no label. A latent is the vector with which
the potential describes an atom, such as its last hidden layer. In shapes, S counts the structures,
A all their atoms, and D the dimensions of a latent.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ase_uq.potentials.base import Prediction
from ase_uq.uncertainty.signals.base import Signals, signal, stacked
from ase_uq.uncertainty.signals.neighborhood import around


@signal
def latents(signals: Signals) -> np.ndarray:
    """The latent vector (A, D) of each atom."""
    potential = signals.potential
    by_structure = [
        potential.latents(atoms) if prediction.latents is None else prediction.latents
        for atoms, prediction in zip(signals.frames, signals.predictions, strict=True)
    ]
    return stacked(by_structure)


@signal
def means(signals: Signals) -> np.ndarray:
    """Each structure's mean latent (S, D)."""
    return signals.averages(signals.latents)


@signal
def nearest(signals: Signals) -> np.ndarray:
    """The mean distance (S,) to the nearest training structures.

    This is the latent distance d of Hu et al., arXiv:2208.08337.
    """
    space = signals.training.space
    return space.structure_distances(signals.means, signals.neighbors, signals.device)


@signal
def mahalanobis(signals: Signals) -> np.ndarray:
    """The Mahalanobis distance (S,) of each mean latent from those of the training set."""
    return signals.training.space.structure_mahalanobis(signals.means)


@signal
def atom_points(signals: Signals) -> np.ndarray:
    """The `latents`, standardised to the units that distances are measured in."""
    return signals.training.space.standardised(signals.latents, "atom")


@signal
def atom_nearest(signals: Signals) -> np.ndarray:
    """The mean distance (A,) to the nearest training atoms of the same element."""
    space = signals.training.space
    numbers = signals.numbers
    return space.atom_distances(signals.atom_points, numbers, signals.neighbors, signals.device)


@signal
def atom_mahalanobis(signals: Signals) -> np.ndarray:
    """The Mahalanobis distance (A,) from the training atoms of the same element."""
    return signals.training.space.atom_mahalanobis(signals.atom_points, signals.numbers)


@signal
def nearby_nearest(signals: Signals) -> np.ndarray:
    """The root mean square (A,) of `atom_nearest` over each atom and its neighbours."""
    return around(signals, signals.atom_nearest)


@signal
def nearby_mahalanobis(signals: Signals) -> np.ndarray:
    """The root mean square (A,) of `atom_mahalanobis` over each atom and its neighbours."""
    return around(signals, signals.atom_mahalanobis)


@signal
def strangeness(signals: Signals) -> np.ndarray:
    """Like `nearby_mahalanobis` (A,), but from the training atoms of all elements together."""
    points = signals.atom_points
    no_element = np.zeros(len(points), dtype=int)  # an unknown element is compared with all atoms
    distances = signals.training.space.atom_mahalanobis(points, no_element)
    return around(signals, distances)


@signal
def in_features(signals: Signals) -> Signals:
    """The signals of the same structures, with the network's inputs in the place of latents."""
    assert signals.training.features is not None
    training = replace(signals.training, space=signals.training.features)
    features = signals.potential.all_features(signals.frames)
    # The energy is a placeholder, and the features take the field of the latents.
    predictions = [Prediction(0.0, rows) for rows in features]
    return Signals(
        signals.potential, training, signals.neighbors, signals.frames, predictions, signals.device
    )
