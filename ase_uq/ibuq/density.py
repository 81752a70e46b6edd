"""The wide input distribution p̃ ∝ p^(1/τ), from a volume-preserving flow (a GIN)."""

from __future__ import annotations

import math

import numpy as np
import torch
import zuko
from scipy.special import chdtri
from torch import Tensor, nn
from torch.distributions import AffineTransform

from ase_uq.ibuq.nets import minimise

SMALLEST_AXIS = 0.01
"""Of the longest. Directions in which the data hardly vary are whitened as if they did so much."""
FLOW_STEPS = 500
FLOW_BATCH = 256
FLOW_RATE = 3e-3


class WideDensity(nn.Module):
    """Maps inputs x to v = f(x) / s, which is standard normal on the data.

    f whitens, and then applies ``couplings`` with unit Jacobian determinant. Since its determinant
    is constant, log p̃(x) = -|v|² / 2τ + const, and f⁻¹(√τ s ε) is an exact draw from p̃. With no
    couplings, and always in one dimension, p̃ is a Gaussian.
    """

    mean: Tensor
    whitening: Tensor
    colouring: Tensor
    spread: Tensor
    edges: Tensor
    """(2,): |v|² at the 5th and 1st percentile of log p̃, between which the gate closes."""

    def __init__(self, size: int, tau: float, couplings: int) -> None:
        super().__init__()
        self.tau = tau
        self.flow = None
        if couplings and size > 1:
            self.flow = zuko.flows.NICE(
                size,
                transforms=couplings,
                univariate=_unit_volume,
                shapes=[(), ()],
                hidden_features=(32, 32),
                activation=nn.Tanh,  # bounded, so that far inputs stay far
            ).transform
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("whitening", torch.eye(size))
        self.register_buffer("colouring", torch.eye(size))
        self.register_buffer("spread", torch.ones(size))
        self.register_buffer("edges", torch.tensor(tau * chdtri(size, [0.05, 0.01])).float())

    def fit(self, x: Tensor, steps: int = FLOW_STEPS) -> None:
        """Fit p to the inputs (n, size) by maximum likelihood."""
        self.mean.copy_(x.double().mean(dim=0))
        centred = (x - self.mean).double()
        variances, axes = torch.linalg.eigh(centred.T @ centred / len(x))
        lengths = variances.clamp(min=0).sqrt()
        lengths = lengths.clamp(min=max(SMALLEST_AXIS * float(lengths.max()), 1e-3))
        self.whitening.copy_(axes / lengths @ axes.T)
        self.colouring.copy_(axes * lengths @ axes.T)
        if (flow := self.flow) is not None:
            white = self.whitened(x)

            def loss(done: float) -> Tensor:
                # With s at its best value, the negative log-likelihood is Σ log s. The jitter
                # stops the flow from squeezing a few points, or whole numbers, into a sheet.
                batch = white[torch.randint(len(x), (FLOW_BATCH,))]
                batch = batch + (0.05 + len(x) ** -0.5) * torch.randn_like(batch)
                return flow()(batch).square().mean(dim=0).log().sum() / 2

            minimise(flow, loss, np.arange(steps) / steps, FLOW_RATE)
            flow.requires_grad_(False)
            self.spread.copy_(flow()(white).square().mean(dim=0).sqrt().clamp(min=0.05))
        # However heavy their tails, the gate is open on all training inputs.
        self.edges *= max(1.0, float(self(x)[1].max() / self.edges[0]))

    def whitened(self, x: Tensor) -> Tensor:
        return (x - self.mean) @ self.whitening

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the whitened inputs (n, size), and |v|² (n,)."""
        white = self.whitened(x)
        normal = white if self.flow is None else self.flow()(white) / self.spread
        return white, normal.square().sum(dim=1)

    def sample(self, count: int) -> Tensor:
        """Draw inputs (count, size) from p̃."""
        base = math.sqrt(self.tau) * self.spread * torch.randn(count, len(self.mean)).to(self.mean)
        return (base if self.flow is None else self.flow().inv(base)) @ self.colouring + self.mean


def _unit_volume(shift: Tensor, log_scale: Tensor) -> AffineTransform:
    bounded = log_scale.tanh()
    return AffineTransform(shift, (bounded - bounded.mean(dim=-1, keepdim=True)).exp())
