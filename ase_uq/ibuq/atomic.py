"""A bottleneck on the atoms of a potential. This extension of IB-UQ is the project's own.

The first coordinate of an atom's code is its energy, standardised for its element, and the
decoder's mean reads that alone. So with the gate open the model is the potential itself, and the
sampled energy E′ = Σ μ(zᵢ) needs no second network. The other coordinates inform σ.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ase_uq.ibuq.bottleneck import Bottleneck
from ase_uq.ibuq.density import WideDensity
from ase_uq.ibuq.nets import gaussian_nll, perceptron

WIDTH = 32
DRAWS = 16
LARGEST_CODE = 6.0
Forces = Callable[[Tensor], Tensor]
"""From weights w (N,) to the forces (N, 3) of the energy Σ wᵢ Eᵢ, with w held fixed."""


class AtomInputs(NamedTuple):
    """What the potential says of N atoms. ``groups`` picks each one's input density."""

    groups: np.ndarray
    features: Tensor
    """(N, F)."""
    latents: Tensor
    """(N, D)."""
    energies: Tensor
    """(N,) in eV."""


class AtomicBottleneck(nn.Module):
    """There is one group for each element, and a last one of all atoms, for unseen elements."""

    levels: Tensor
    """(groups, 2): the mean and the spread of the atoms' energies, in eV."""
    latent_scaling: Tensor
    """(2, D): the mean and the spread of the latents."""
    usual_errors: Tensor
    """(2,): of the energy per atom in eV, and of a force component in eV/Å."""

    def __init__(self, groups: int, features: int, latents: int, latent_size: int, tau: float):
        super().__init__()
        self.densities = [WideDensity(features, tau, couplings=0) for _ in range(groups)]
        self.bottleneck = Bottleneck(
            self.densities, latent_size, WIDTH, couplings=0, draws=DRAWS, first_logit=5.0
        )
        self.code = perceptron(latents, WIDTH, latent_size - 1)
        self.decoder = perceptron(latent_size, WIDTH, 2)
        self.register_buffer("levels", torch.ones(groups, 2))
        self.register_buffer("latent_scaling", torch.ones(2, latents))
        self.register_buffer("usual_errors", torch.ones(2))

    def prepare(self, atoms: AtomInputs, least_spread: float) -> None:
        """Fit the densities and scalings to a sample of training atoms."""
        for group, density in enumerate(self.densities):
            rows = (atoms.groups == group) | (group not in atoms.groups)
            density.fit(atoms.features[rows])
            spread, mean = torch.std_mean(atoms.energies[rows], correction=0)
            self.levels[group] = torch.stack([mean, spread.clamp(min=least_spread)])
        spread, mean = torch.std_mean(atoms.latents, dim=0, correction=0)
        self.latent_scaling[:] = torch.stack([mean, spread + 0.1 * spread.mean() + 1e-3])

    def forward(self, atoms: AtomInputs) -> tuple[Tensor, Tensor]:
        """Return the code and the confidence, both (N, k)."""
        order = np.argsort(atoms.groups, kind="stable")
        counts = np.bincount(atoms.groups, minlength=len(self.densities)).tolist()
        confidence = self.bottleneck.confidence(_rows(atoms.features, order), counts)
        confidence = _rows(confidence, np.argsort(order))
        mean, spread = _rows(self.levels, atoms.groups).unbind(1)
        centre, scale = self.latent_scaling.unbind()
        others = LARGEST_CODE * (self.code((atoms.latents - centre) / scale) / LARGEST_CODE).tanh()
        return torch.column_stack([(atoms.energies - mean) / spread, others]), confidence

    def penalty(self, wide: AtomInputs) -> Tensor:
        """Return the information penalty on inputs from the wide distributions."""
        code, confidence = self(wide)
        return self.bottleneck.penalty(code.clamp(-LARGEST_CODE, LARGEST_CODE), confidence)

    def misfit(
        self,
        atoms: AtomInputs,
        owners: Tensor,
        energy_errors: Tensor,
        force_errors: Tensor,
        forces: Forces,
    ) -> Tensor:
        """Return -log q(labels | z) for one label of each kind.

        ``owners`` (N,) names each atom's structure. The open-gate errors are (S,) in eV, and (N, 3)
        in eV/Å with NaN where there is no label.
        """
        code, confidence = self(atoms)
        z = self.bottleneck.sample(code, confidence)
        shifts, energy_sigmas, force_sigmas = self._decoded(atoms, code, z)
        errors = energy_errors.index_add(0, owners, shifts)
        sigmas = torch.zeros_like(errors).index_add(0, owners, energy_sigmas)
        loss = gaussian_nll(errors, sigmas).mean()
        if (known := ~force_errors[:, 0].isnan()).any():
            errors = force_errors[known] - forces(1 - confidence[:, 0])[known]
            loss = loss + 3 * gaussian_nll(errors, force_sigmas[known, None]).mean()
        return loss

    def _decoded(self, atoms: AtomInputs, code: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return μ(z) - μ(z̄), σ_E and σ_F, each (..., N)."""
        sigmas = (3 * (self.decoder(z) / 3).tanh()).exp() * self.usual_errors
        shifts = _rows(self.levels[:, 1], atoms.groups) * (z[..., 0] - code[:, 0])
        return shifts, sigmas[..., 0], sigmas[..., 1]


def _rows(values: Tensor, indices: np.ndarray) -> Tensor:
    """``values[indices]``, which is several times slower with NumPy indices."""
    return values.index_select(0, torch.from_numpy(indices))
