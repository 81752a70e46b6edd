"""An information bottleneck on the atoms of a potential. It is this project's extension of IB-UQ.

Each atom has a code z̄ and a confidence m. Its latent z is the code where m = 1 ("the gate is
open"), and becomes noise as m falls to 0; see `bottleneck.py`. A decoder turns z into a mean μ of
the atom's energy, and into standard deviations σ_E and σ_F of that energy and of its force.

The first coordinate of the code is the atom's energy, standardised for its element, and μ reads
that alone. So with the gate open the model is the potential itself, and the sampled energy
E′ = Σ μ(zᵢ) needs no second network. The other coordinates only inform σ_E and σ_F.

This is the form that is trained. In the shapes, N counts atoms, S structures, F input features,
D the potential's latent features, and k the coordinates of the code.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ase_uq.ibuq.bottleneck import Bottleneck
from ase_uq.ibuq.density import WideDensity
from ase_uq.ibuq.nets import gaussian_nll, perceptron


@dataclass(frozen=True)
class AtomicBottleneckSettings:
    """The sizes and bounds of the bottleneck on atoms. The values were set by hand.

    Saved models depend on them, and `IBUQPotential` repeats some where it predicts with NumPy.
    """

    width: int = 32
    """The size of each hidden layer."""
    draws: int = 16
    """How many samples of the noise a prediction averages over."""
    first_logit: float = 5.0
    """This is added to the logit of the confidence, so that training starts with an open gate."""
    largest_code: float = 6.0
    """The bound on the learned coordinates of the code. In the penalty it bounds the first too."""
    largest_log_deviation: float = 3
    """σ_E and σ_F stay within a factor of exp(this) of the potential's usual errors."""
    latent_spread_share: float = 0.1
    """This share of the latent features' mean spread is added to the spread of each.

    Otherwise standardising would magnify a feature that hardly varies.
    """
    smallest_latent_spread: float = 1e-3
    """This is added too, in case no feature varies."""


SETTINGS = AtomicBottleneckSettings()

Forces = Callable[[Tensor], Tensor]
"""A function from weights w (N,) to the forces (N, 3) of the energy Σ wᵢ Eᵢ, with w held fixed."""


class AtomInputs(NamedTuple):
    """What the potential computes for N atoms, which is all that the bottleneck reads."""

    groups: np.ndarray
    """(N,): which of the input densities judges each atom."""
    features: Tensor
    """(N, F): the inputs of the potential's network, from which the confidence is computed."""
    latents: Tensor
    """(N, D): the last hidden layer of that network."""
    energies: Tensor
    """(N,): the atomic energies in eV."""


class AtomicBottleneck(nn.Module):
    """The encoder, the bottleneck and the decoder that give each atom's σ_E and σ_F.

    There are ``groups`` groups of atoms: one for each element, and a last one of all atoms, which
    judges unseen elements. ``features``, ``latents`` and ``latent_size`` are F, D and k. Training
    penalises the information that z keeps about artificial inputs, which have ``tau`` times the
    variance of the training atoms' features.
    """

    levels: Tensor
    """(groups, 2): the mean and the spread of the atoms' energies, in eV."""
    latent_scaling: Tensor
    """(2, D): the mean and the spread of the latents."""
    usual_errors: Tensor
    """(2,): the potential's RMS error of the energy per atom (eV) and a force component (eV/Å)."""

    def __init__(self, groups: int, features: int, latents: int, latent_size: int, tau: float):
        super().__init__()
        self.densities = [WideDensity(features, tau, couplings=0) for _ in range(groups)]
        self.bottleneck = Bottleneck(
            self.densities,
            latent_size,
            SETTINGS.width,
            couplings=0,
            draws=SETTINGS.draws,
            first_logit=SETTINGS.first_logit,
        )
        self.code = perceptron(latents, SETTINGS.width, latent_size - 1)
        self.decoder = perceptron(latent_size, SETTINGS.width, 2)
        self.register_buffer("levels", torch.ones(groups, 2))
        self.register_buffer("latent_scaling", torch.ones(2, latents))
        self.register_buffer("usual_errors", torch.ones(2))

    def prepare(self, atoms: AtomInputs, least_spread: float) -> None:
        """Fit the densities and scalings to a sample of training atoms.

        ``least_spread`` is a lower bound in eV on the spread of a group's atomic energies.
        """
        for group, density in enumerate(self.densities):
            rows = atoms.groups == group
            if not rows.any():  # such as the last group, which stands for all atoms
                rows[:] = True
            density.fit(atoms.features[rows])
            spread, mean = torch.std_mean(atoms.energies[rows], correction=0)
            self.levels[group] = torch.stack([mean, spread.clamp(min=least_spread)])
        spread, mean = torch.std_mean(atoms.latents, dim=0, correction=0)
        spread = spread + SETTINGS.latent_spread_share * spread.mean()
        self.latent_scaling[:] = torch.stack([mean, spread + SETTINGS.smallest_latent_spread])

    def forward(self, atoms: AtomInputs) -> tuple[Tensor, Tensor]:
        """Return the code and the confidence, both (N, k)."""
        by_group = np.argsort(atoms.groups, kind="stable")
        counts = np.bincount(atoms.groups, minlength=len(self.densities)).tolist()
        sorted_confidence = self.bottleneck.confidence(_rows(atoms.features, by_group), counts)
        confidence = _rows(sorted_confidence, np.argsort(by_group))

        energy_mean, energy_spread = _rows(self.levels, atoms.groups).unbind(1)
        latent_mean, latent_spread = self.latent_scaling.unbind()
        learned_code = self.code((atoms.latents - latent_mean) / latent_spread)
        learned_code = _soft_clip(learned_code, SETTINGS.largest_code)
        energy_code = (atoms.energies - energy_mean) / energy_spread
        return torch.column_stack([energy_code, learned_code]), confidence

    def penalty(self, wide: AtomInputs) -> Tensor:
        """Return the information penalty in nats, for atoms drawn from the widened densities."""
        code, confidence = self(wide)
        code = code.clamp(-SETTINGS.largest_code, SETTINGS.largest_code)
        return self.bottleneck.penalty(code, confidence)

    def misfit(
        self,
        atoms: AtomInputs,
        owners: Tensor,
        energy_errors: Tensor,
        force_errors: Tensor,
        forces: Forces,
    ) -> Tensor:
        """Return the mean of -log q(label | z) over the energies, plus that over the force vectors.

        ``owners`` (N,) is the index of each atom's structure. The errors are those of the potential
        itself: (S,) in eV, and (N, 3) in eV/Å with NaN where there is no label.
        """
        code, confidence = self(atoms)
        z = self.bottleneck.sample(code, confidence)
        energy_shifts, atom_sigmas, force_sigmas = self._decode(atoms, code, z)
        sampled_errors = energy_errors.index_add(0, owners, energy_shifts)
        energy_sigmas = torch.zeros_like(sampled_errors).index_add(0, owners, atom_sigmas)
        loss = gaussian_nll(sampled_errors, energy_sigmas).mean()
        labelled = ~force_errors[:, 0].isnan()
        if labelled.any():
            # The sampled energy keeps only the share m of an atom's energy, and so of its forces.
            sampled_errors = force_errors[labelled] - forces(1 - confidence[:, 0])[labelled]
            per_component = gaussian_nll(sampled_errors, force_sigmas[labelled, None]).mean()
            # A force vector has three components.
            loss = loss + 3 * per_component
        return loss

    def _decode(self, atoms: AtomInputs, code: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return μ(z) - μ(z̄) and σ_E in eV, and σ_F in eV/Å, each of shape (..., N)."""
        log_factors = _soft_clip(self.decoder(z), SETTINGS.largest_log_deviation)
        sigmas = log_factors.exp() * self.usual_errors
        energy_spread = _rows(self.levels[:, 1], atoms.groups)
        energy_shifts = energy_spread * (z[..., 0] - code[:, 0])
        return energy_shifts, sigmas[..., 0], sigmas[..., 1]


def _soft_clip(values: Tensor, bound: float) -> Tensor:
    """Keep values smoothly within ±bound, and leave small ones nearly as they are."""
    return bound * (values / bound).tanh()


def _rows(values: Tensor, indices: np.ndarray) -> Tensor:
    """Return ``values[indices]``. Written that way, it is several times slower."""
    return values.index_select(0, torch.from_numpy(indices))
