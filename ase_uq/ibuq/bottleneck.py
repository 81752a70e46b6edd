"""The confidence-aware encoder, its density gate, and the information penalty.

    z = m ⊙ z̄ + (1 - m) ⊙ ε,    ε ~ N(0, I)

Near the data the confidence m is 1, and the code z̄ passes. The penalty pays for every bit that z
keeps about inputs from the wide distribution, so m falls wherever no label needs it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import zuko
from torch import Tensor, nn

from ase_uq.ibuq.density import WideDensity
from ase_uq.ibuq.nets import perceptron

HIGHEST_CONFIDENCE = 1 - 1e-4
FEW_INPUTS = 16
"""With more, the confidence network reads them damped, and leans on their density."""


class Bottleneck(nn.Module):
    """Turns inputs (n, size) and their codes (n, k) into latents.

    There is one of the ``densities`` for each group of inputs, such as an element. The marginal of
    the latents is a RealNVP with ``couplings`` couplings, or with none a standard normal.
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
        self.damping = 1.0 if size <= FEW_INPUTS else 0.1
        self.logits = perceptron(size + 1, width, width, latent_size)
        self.marginal = None
        if couplings and latent_size > 1:
            self.marginal = zuko.flows.RealNVP(
                latent_size, transforms=couplings, hidden_features=(width, width)
            )
        count = max(draws // 2, latent_size)
        half = torch.linalg.qr(torch.randn(count, latent_size))[0] * count**0.5
        self.register_buffer("noise", torch.cat([half, -half]))

    def confidence(self, x: Tensor, counts: Sequence[int] | None = None) -> Tensor:
        """Return m (n, k). With several densities, x is sorted by group, with ``counts`` rows."""
        parts = []
        for density, rows in zip(self.densities, x.split(list(counts or [len(x)])), strict=True):
            if len(rows):
                white, squares = density(rows)
                inner, outer = density.edges.tolist()
                parts.append((white, squares, (outer - squares) / (outer - inner)))
        white, squares, inside = map(torch.cat, zip(*parts, strict=True))
        rarity = torch.log1p(squares / white.shape[1])
        logits = self.logits(torch.cat([self.damping * white, rarity[:, None]], dim=1))
        gate = torch.log(inside.clamp(min=0).tanh() + 1e-12) + self.first_logit
        # Past the edge the gate is shut for good: a network's logit can outgrow any constant.
        opening = torch.sigmoid(logits + gate[:, None])
        return torch.where(inside[:, None] > 0, HIGHEST_CONFIDENCE * opening, 0.0)

    def sample(self, code: Tensor, confidence: Tensor) -> Tensor:
        """Draw one latent (n, k) for each row, for training."""
        return torch.randn_like(code).lerp(code, confidence)

    def draws(self, code: Tensor, confidence: Tensor) -> Tensor:
        """Return the latents (draws, n, k) that a prediction averages over. They never vary."""
        return self.noise[:, None].lerp(torch.where(confidence > 0, code, 0.0), confidence)

    def penalty(self, code: Tensor, confidence: Tensor) -> Tensor:
        """Return E[log q(z|x) - log e(z)] in nats, which bounds I(Z; X) over these inputs."""
        z = self.sample(code, confidence)
        entropy = torch.distributions.Normal(code, 1 - confidence, validate_args=False).entropy()
        if self.marginal is None:
            known = torch.distributions.Normal(0.0, 1.0).log_prob(z).sum(dim=1)
        else:
            known = self.marginal().log_prob(z)
        return -(entropy.sum(dim=1) + known).mean()
