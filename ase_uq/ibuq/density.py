"""A model p(x) of the density of the training inputs, and a widened copy p̃ ∝ p^(1/τ).

Information-bottleneck uncertainty (IB-UQ) gives each input a confidence. It trains that to fall on
inputs that are drawn from p̃, and sets it to zero beyond the tail of p̃; `bottleneck.py` calls that
the gate. The model is a volume-preserving normalising flow, also known as a general
incompressible-flow network (GIN).
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
import zuko
from scipy.special import chdtri
from torch import Tensor, nn
from torch.distributions import AffineTransform

from ase_uq.ibuq.nets import minimise


@dataclass(frozen=True)
class InputDensitySettings:
    """How the density of the inputs is fitted. Values without a source were set by hand."""

    edge_tail_probabilities: tuple[float, float] = (0.05, 0.01)
    """The gate closes between the 5th and the 1st percentile of log p̃, as in the IB-UQ paper."""
    smallest_axis_share: float = 0.01
    """A principal axis of the data counts as at least this share of the longest one.

    Otherwise whitening would magnify the directions in which the data hardly vary.
    """
    smallest_axis: float = 1e-3
    """The same bound in the units of the inputs, for data that vary in no direction."""
    flow_hidden_widths: tuple[int, ...] = (32, 32)
    """The hidden layers of the network in each coupling layer."""
    flow_steps: int = 500
    """The default number of Adam steps that train the flow."""
    flow_batch_size: int = 256
    """The inputs in one such step."""
    flow_learning_rate: float = 3e-3
    """The learning rate of the first step."""
    jitter: float = 0.05
    """Noise of this size plus 1/√n is added to the n whitened inputs while the flow is trained.

    It stops the flow from squeezing a few points, or whole numbers, into a sheet.
    """
    smallest_spread: float = 0.05
    """The lower bound on s, the spread of an output of the flow, by which that is divided."""


INPUT_DENSITY = InputDensitySettings()


class WideDensity(nn.Module):
    """The density p of inputs with ``size`` components, and its widened copy p̃ ∝ p^(1/τ).

    It maps an input x to v = f(x) / s, which is standard normal on the data. The flow f whitens x,
    and then applies ``couplings`` coupling layers with unit Jacobian determinant. Since that is
    constant, log p̃(x) = -|v|² / 2τ + const, and f⁻¹(√τ s ε) with a standard normal ε is an exact
    draw from p̃. With no couplings, and always in one dimension, p̃ is a Gaussian.
    """

    mean: Tensor
    """(size,): the mean of the training inputs."""
    whitening: Tensor
    """(size, size): the inverse square root of their covariance."""
    colouring: Tensor
    """(size, size): the inverse of ``whitening``."""
    spread: Tensor
    """(size,): s, the root mean square of f(x) over the training inputs."""
    edges: Tensor
    """(2,): the |v|² at which the gate begins to close, and that at which it is shut."""

    def __init__(self, size: int, tau: float, couplings: int) -> None:
        super().__init__()
        self.tau = tau
        self.flow = None
        if couplings and size > 1:
            self.flow = zuko.flows.NICE(
                size,
                transforms=couplings,
                univariate=_volume_preserving_affine,
                shapes=[(), ()],
                hidden_features=INPUT_DENSITY.flow_hidden_widths,
                activation=nn.Tanh,  # bounded, so that far inputs stay far
            ).transform
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("whitening", torch.eye(size))
        self.register_buffer("colouring", torch.eye(size))
        self.register_buffer("spread", torch.ones(size))
        # Under p̃, |v|² / τ has a χ² distribution.
        edges = tau * chdtri(size, INPUT_DENSITY.edge_tail_probabilities)
        self.register_buffer("edges", torch.tensor(edges).float())

    def fit(self, x: Tensor, steps: int = INPUT_DENSITY.flow_steps) -> None:
        """Fit p to the inputs (n, size) by maximum likelihood, with ``steps`` for the flow."""
        self._fit_whitening(x)
        if self.flow is not None:
            self._fit_flow(self.flow, self.whitened(x), steps)
        # However heavy their tails, the gate must be open on all training inputs.
        _, squared_norms = self(x)
        self.edges *= max(1.0, float(squared_norms.max() / self.edges[0]))

    def _fit_whitening(self, x: Tensor) -> None:
        self.mean.copy_(x.double().mean(dim=0))
        centred = (x - self.mean).double()
        variances, axes = torch.linalg.eigh(centred.T @ centred / len(x))
        lengths = variances.clamp(min=0).sqrt()
        relative_bound = INPUT_DENSITY.smallest_axis_share * float(lengths.max())
        lengths = lengths.clamp(min=max(relative_bound, INPUT_DENSITY.smallest_axis))
        self.whitening.copy_(axes / lengths @ axes.T)
        self.colouring.copy_(axes * lengths @ axes.T)

    def _fit_flow(self, flow: nn.Module, white: Tensor, steps: int) -> None:
        """Train the coupling layers on the whitened inputs, freeze them, and measure s."""
        jitter = INPUT_DENSITY.jitter + len(white) ** -0.5

        def loss(done: float) -> Tensor:
            batch = white[torch.randint(len(white), (INPUT_DENSITY.flow_batch_size,))]
            batch = batch + jitter * torch.randn_like(batch)
            # With s at its best value, the negative log-likelihood is Σ log s.
            return flow()(batch).square().mean(dim=0).log().sum() / 2

        minimise(flow, loss, np.arange(steps) / steps, INPUT_DENSITY.flow_learning_rate)
        flow.requires_grad_(False)
        spread = flow()(white).square().mean(dim=0).sqrt()
        self.spread.copy_(spread.clamp(min=INPUT_DENSITY.smallest_spread))

    def whitened(self, x: Tensor) -> Tensor:
        """Map inputs (n, size) linearly so that the training data have mean 0 and covariance I."""
        return (x - self.mean) @ self.whitening

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the whitened inputs (n, size), and |v|² (n,)."""
        white = self.whitened(x)
        normal = white if self.flow is None else self.flow()(white) / self.spread
        return white, normal.square().sum(dim=1)

    def sample(self, count: int) -> Tensor:
        """Draw inputs (count, size) from p̃."""
        noise = torch.randn(count, len(self.mean)).to(self.mean)
        flow_output = math.sqrt(self.tau) * self.spread * noise
        white = flow_output if self.flow is None else self.flow().inv(flow_output)
        return white @ self.colouring + self.mean


def _volume_preserving_affine(shift: Tensor, log_scale: Tensor) -> AffineTransform:
    """Return a coupling layer's affine map, whose log-scales sum to 0 so that it keeps volumes."""
    bounded = log_scale.tanh()
    return AffineTransform(shift, (bounded - bounded.mean(dim=-1, keepdim=True)).exp())
