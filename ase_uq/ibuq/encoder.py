"""The encoder of the regressor and the DeepONet, and the objective that trains it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ase_uq.ibuq.bottleneck import Bottleneck
from ase_uq.ibuq.density import WideDensity
from ase_uq.ibuq.nets import gaussian_nll, perceptron

ANCHORS = 256
Decoder = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From latents (..., k) to the mean and the standard deviation of the outputs (..., outputs)."""


class Encoder(nn.Module):
    """From standardised inputs (n, size) to latents, for any decoder."""

    anchors: Tensor
    """Training inputs over which the code is standardised, in training and prediction alike.

    Otherwise the code grows wide, pure noise decodes to a narrow range, and bars stay small.
    """

    def __init__(
        self, size: int, latent_size: int, width: int, tau: float, couplings: int, draws: int
    ) -> None:
        super().__init__()
        self.code = perceptron(size, width, width, latent_size)
        densities = [WideDensity(size, tau, couplings)]
        self.bottleneck = Bottleneck(
            densities, latent_size, width, couplings=2, draws=draws, first_logit=3.0
        )
        self.register_buffer("anchors", torch.zeros(ANCHORS, size))
        if size == 1:  # so that the confidence can change between neighbouring points
            for network, factor in ((self.bottleneck.logits, 10), (self.code, 5)):
                for parameter in network[0].parameters():
                    parameter.data *= factor

    @property
    def density(self) -> WideDensity:
        density = self.bottleneck.densities[0]
        assert isinstance(density, WideDensity)
        return density

    def prepare(self, x: Tensor, steps: int) -> None:
        """Fit the input density in at most so many steps, and choose the anchors."""
        self.density.fit(x, steps)
        self.anchors.copy_(x[torch.randperm(len(x))[torch.arange(ANCHORS) % len(x)]])

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the code and the confidence, both (n, k)."""
        usual, code = self.code(torch.cat([self.anchors, x])).split([ANCHORS, len(x)])
        spread = (usual.var(dim=0) + 1e-8).sqrt()
        return (code - usual.mean(dim=0)) / spread, self.bottleneck.confidence(x)

    def loss(self, x: Tensor, y: Tensor, decoder: Decoder, beta: float) -> Tensor:
        """Return -E[log q(y|z)] for one output, plus β times the penalty on as many wide inputs."""
        code, confidence = self(torch.cat([x, self.density.sample(len(x))]))
        mean, deviation = decoder(self.bottleneck.sample(code[: len(x)], confidence[: len(x)]))
        penalty = self.bottleneck.penalty(code[len(x) :], confidence[len(x) :])
        return gaussian_nll(mean - y, deviation).mean() + beta * penalty

    def moments(self, x: Tensor, decoder: Decoder) -> tuple[Tensor, Tensor]:
        """Return E[μ] and the root of Var[μ] + E[σ²], both (n, outputs)."""
        means, deviations = decoder(self.bottleneck.draws(*self(x)))
        variance = means.var(dim=0, correction=0) + deviations.square().mean(dim=0)
        return means.mean(dim=0), variance.sqrt()
