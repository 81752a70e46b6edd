"""The information bottleneck of IB-UQ (Guo et al., arXiv:2302.03271), which all its models share.

An encoder turns an input x into a code z̄. The decoder does not read that code, but the latent

    z = m ⊙ z̄ + (1 - m) ⊙ ε,    ε ~ N(0, I)

Near the data the confidence m(x) is 1, and the code passes. Training penalises the information
that z keeps about inputs from a distribution that is wider than the data (see `density.py`). So m
falls wherever no label needs it, z becomes noise, and the predictions spread. In addition a gate
sets m to 0 beyond the tail of that wide distribution. In the shapes, k is the size of the code.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import zuko
from torch import Tensor, nn

from ase_uq.ibuq.density import WideDensity
from ase_uq.ibuq.nets import perceptron


@dataclass(frozen=True)
class ConfidenceSettings:
    """The form of the confidence m. The values were set by hand.

    Saved models depend on them, and `IBUQPotential` repeats them where it predicts with NumPy.
    """

    highest: float = 1 - 1e-4
    """The upper bound on m. Some noise always remains, so that the entropy of z is finite."""
    most_undamped_inputs: int = 16
    """Inputs with more components are damped, so the confidence network leans on their density."""
    input_damping: float = 0.1
    """The factor on the whitened inputs in that case."""
    smallest_gate: float = 1e-12
    """This is added to the gate, so that its logarithm is finite where it is shut."""


CONFIDENCE = ConfidenceSettings()


class Bottleneck(nn.Module):
    """Computes the confidence of inputs (n, size), and turns their codes (n, k) into latents.

    Parameters
    ----------
    densities
        The density of the training inputs, one for each group of inputs, such as an element.
    latent_size, width
        The size k of the code, and that of the hidden layers.
    couplings
        Layers of the RealNVP flow that models e(z), the distribution of the latents over all
        inputs. With none, e is a standard normal.
    draws
        How many samples of ε a prediction averages over. At least 2k are used.
    first_logit
        A constant that is added to the logit of m, so that training starts with m near 1.
    """

    noise: Tensor
    """(draws, k): the ε of every prediction, in ± pairs with unit covariance."""

    def __init__(
        self,
        densities: Sequence[WideDensity],
        latent_size: int,
        width: int,
        *,
        couplings: int,
        draws: int,
        first_logit: float,
    ) -> None:
        super().__init__()
        size = len(densities[0].mean)
        self.densities: Any = nn.ModuleList(densities)
        self.first_logit = first_logit
        self.damping = 1.0 if size <= CONFIDENCE.most_undamped_inputs else CONFIDENCE.input_damping
        # The extra input is the ``rarity`` of `confidence`, a measure of distance from the data.
        self.logits = perceptron(size + 1, width, width, latent_size)
        self.marginal = None
        if couplings and latent_size > 1:
            self.marginal = zuko.flows.RealNVP(
                latent_size, transforms=couplings, hidden_features=(width, width)
            )
        pair_count = max(draws // 2, latent_size)
        orthonormal, _ = torch.linalg.qr(torch.randn(pair_count, latent_size))
        half = orthonormal * pair_count**0.5
        self.register_buffer("noise", torch.cat([half, -half]))

    def confidence(self, x: Tensor, counts: Sequence[int] | None = None) -> Tensor:
        """Return the confidence m (n, k) of the inputs x.

        With several densities, x must be sorted by group, and ``counts`` gives each group's rows.
        """
        white, squared_norms, depth = self._locate(x, counts or [len(x)])
        rarity = torch.log1p(squared_norms / white.shape[1])
        logits = self.logits(torch.cat([self.damping * white, rarity[:, None]], dim=1))
        gate = depth.clamp(min=0).tanh()
        gate_logit = torch.log(gate + CONFIDENCE.smallest_gate) + self.first_logit
        opening = torch.sigmoid(logits + gate_logit[:, None])
        # Past the outer edge m is set to exactly 0, since a network can outgrow any constant logit.
        return torch.where(depth[:, None] > 0, CONFIDENCE.highest * opening, 0.0)

    def _locate(self, x: Tensor, counts: Sequence[int]) -> tuple[Tensor, ...]:
        """Return the inputs whitened, their squared distance |v|² from the data, and their depth.

        v is the input, transformed to be standard normal on the data. The depth is 1 where the gate
        begins to close, 0 at the outer edge where it is shut, and negative beyond.
        """
        parts = []
        for density, rows in zip(self.densities, x.split(list(counts)), strict=True):
            if len(rows):
                white, squared_norms = density(rows)
                inner, outer = density.edges.tolist()
                depth = (outer - squared_norms) / (outer - inner)
                parts.append((white, squared_norms, depth))
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    def sample(self, code: Tensor, confidence: Tensor) -> Tensor:
        """Draw one latent z (n, k) for each input, with fresh noise, as training needs."""
        return torch.randn_like(code).lerp(code, confidence)

    def draws(self, code: Tensor, confidence: Tensor) -> Tensor:
        """Return the latents (draws, n, k) that a prediction averages over. Its noise is fixed."""
        passed_code = torch.where(confidence > 0, code, 0.0)
        return self.noise[:, None].lerp(passed_code, confidence)

    def penalty(self, code: Tensor, confidence: Tensor) -> Tensor:
        """Return the information penalty E[log q(z|x) - log e(z)] in nats.

        It is an upper bound on the mutual information of z and x, over the inputs with these codes.
        """
        z = self.sample(code, confidence)
        entropy = torch.distributions.Normal(code, 1 - confidence, validate_args=False).entropy()
        if self.marginal is None:
            log_marginal = torch.distributions.Normal(0.0, 1.0).log_prob(z).sum(dim=1)
        else:
            log_marginal = self.marginal().log_prob(z)
        return -(entropy.sum(dim=1) + log_marginal).mean()
