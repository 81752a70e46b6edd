"""The encoder that `IBUQRegressor` and `IBUQDeepONet` share, with its loss and its predictions.

It turns an input into a code of k numbers and a confidence. The `Bottleneck` mixes the code with
noise where the confidence is low, and each model's decoder maps the resulting latent z to a mean μ
and a standard deviation σ of the outputs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ase_uq.ibuq.bottleneck import Bottleneck
from ase_uq.ibuq.density import WideDensity
from ase_uq.ibuq.nets import gaussian_nll, perceptron


@dataclass(frozen=True)
class EncoderSettings:
    """The sizes and the initial state of the encoder. The values were set by hand."""

    anchors: int = 256
    """Over how many training inputs the code is standardised. Saved models depend on it."""
    variance_floor: float = 1e-8
    """This is added to the code's variance, so that a constant coordinate can be standardised."""
    marginal_couplings: int = 2
    """The layers of the flow that models the distribution of the latents."""
    first_logit: float = 3.0
    """This is added to the logit of the confidence, so that the confidence starts near 1."""
    confidence_gain_in_1d: float = 10
    """With a single input, the confidence network's first layer starts this many times larger.

    The confidence can then change between neighbouring points.
    """
    code_gain_in_1d: float = 5
    """The same factor for the network that makes the code."""


ENCODER = EncoderSettings()

Decoder = Callable[[Tensor], tuple[Tensor, Tensor]]
"""A function from latents (..., k) to the mean and the standard deviation (..., outputs)."""


class Encoder(nn.Module):
    """Maps standardised inputs (n, size) to latents, for any decoder.

    ``latent_size`` is k, and ``width`` is the size of the hidden layers. ``tau`` and ``couplings``
    go to the `WideDensity` of the inputs: the factor by which it widens their variance, and the
    number of layers of its flow. A prediction averages over ``draws`` noise samples.
    """

    anchors: Tensor
    """Training inputs over which the code is standardised, in training and prediction alike.

    Otherwise the code would grow much wider than the unit noise. Pure noise would then decode to a
    narrow range, and the deviation would stay small far from the data.
    """

    def __init__(
        self, size: int, latent_size: int, width: int, tau: float, couplings: int, draws: int
    ) -> None:
        super().__init__()
        self.code = perceptron(size, width, width, latent_size)
        densities = [WideDensity(size, tau, couplings)]
        self.bottleneck = Bottleneck(
            densities,
            latent_size,
            width,
            couplings=ENCODER.marginal_couplings,
            draws=draws,
            first_logit=ENCODER.first_logit,
        )
        self.register_buffer("anchors", torch.zeros(ENCODER.anchors, size))
        if size == 1:
            _scale_first_layer(self.bottleneck.logits, ENCODER.confidence_gain_in_1d)
            _scale_first_layer(self.code, ENCODER.code_gain_in_1d)

    @property
    def density(self) -> WideDensity:
        """The density of the training inputs."""
        density = self.bottleneck.densities[0]
        assert isinstance(density, WideDensity)
        return density

    def prepare(self, x: Tensor, steps: int) -> None:
        """Fit the density to the training inputs in ``steps`` steps, and choose the anchors."""
        self.density.fit(x, steps)
        shuffled = torch.randperm(len(x))
        # With fewer inputs than anchors, the inputs are repeated.
        self.anchors.copy_(x[shuffled[torch.arange(ENCODER.anchors) % len(x)]])

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the standardised code and the confidence, both (n, k)."""
        all_codes = self.code(torch.cat([self.anchors, x]))
        anchor_codes, code = all_codes.split([ENCODER.anchors, len(x)])
        spread = (anchor_codes.var(dim=0) + ENCODER.variance_floor).sqrt()
        return (code - anchor_codes.mean(dim=0)) / spread, self.bottleneck.confidence(x)

    def loss(self, x: Tensor, y: Tensor, decoder: Decoder, beta: float) -> Tensor:
        """Return the IB-UQ loss of a batch: -E[log q(y|z)] per output, plus β times the penalty.

        The penalty bounds the information that z keeps about an input. It is measured on a second
        batch of the same size, which is drawn from the widened density.
        """
        count = len(x)
        wide_inputs = self.density.sample(count)
        code, confidence = self(torch.cat([x, wide_inputs]))
        mean, deviation = decoder(self.bottleneck.sample(code[:count], confidence[:count]))
        penalty = self.bottleneck.penalty(code[count:], confidence[count:])
        return gaussian_nll(mean - y, deviation).mean() + beta * penalty

    def mean_and_deviation(self, x: Tensor, decoder: Decoder) -> tuple[Tensor, Tensor]:
        """Return E[μ] and sqrt(Var[μ] + E[σ²]) over the draws of z, both (n, outputs)."""
        code, confidence = self(x)
        means, deviations = decoder(self.bottleneck.draws(code, confidence))
        variance = means.var(dim=0, correction=0) + deviations.square().mean(dim=0)
        return means.mean(dim=0), variance.sqrt()


def _scale_first_layer(network: nn.Sequential, factor: float) -> None:
    for parameter in network[0].parameters():
        parameter.data *= factor
