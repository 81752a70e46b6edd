"""The SOAP optimiser (Vyas et al., arXiv:2409.11321), which torch does not ship.

It is Adam in the eigenbasis of each weight matrix's gradient covariance. GMP features are strongly
correlated, and on them it reaches in seconds an error that Adam needs minutes for.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

MOMENTUM, MEMORY = 0.95, 0.99
REFRESH_INTERVAL = 25


class SoapOptimizer:
    """Updates weight matrices in place, with decoupled weight decay of a given rate for each."""

    def __init__(self, matrices: Sequence[torch.Tensor], decays: Sequence[torch.Tensor]) -> None:
        self._states = [_State(*pair) for pair in zip(matrices, decays, strict=True)]
        self._steps = 0

    @torch.no_grad()
    def step(self, gradients: Sequence[torch.Tensor], rate: float) -> None:
        self._steps += 1
        correction = (1 - MEMORY**self._steps) ** 0.5 / (1 - MOMENTUM**self._steps)
        refresh = self._steps < 10 or self._steps % REFRESH_INTERVAL == 0
        for state, gradient in zip(self._states, gradients, strict=True):
            state.left.addmm_(gradient, gradient.T, beta=MEMORY, alpha=1 - MEMORY)
            state.right.addmm_(gradient.T, gradient, beta=MEMORY, alpha=1 - MEMORY)
            if refresh:
                state.refresh()
            rotated = state.rows.T @ gradient @ state.columns
            state.mean.lerp_(rotated, 1 - MOMENTUM)
            state.square.lerp_(rotated.square_(), 1 - MEMORY)
            update = state.rows @ (state.mean / state.square.sqrt().add_(1e-8))
            state.matrix.addcmul_(state.matrix, state.decay, value=-rate)
            state.matrix.addmm_(update, state.columns.T, alpha=-rate * correction)


class _State:
    def __init__(self, matrix: torch.Tensor, decay: torch.Tensor) -> None:
        self.matrix, self.decay = matrix, decay
        self.mean, self.square = torch.zeros_like(matrix), torch.zeros_like(matrix)
        self.rows, self.columns = (torch.eye(size).to(matrix) for size in matrix.shape)
        self.left, self.right = torch.zeros_like(self.rows), torch.zeros_like(self.columns)

    def refresh(self) -> None:
        """Move to the present eigenbases, and carry Adam's averages along."""
        rows, columns = (
            torch.linalg.eigh(covariance.double())[1].to(covariance)
            for covariance in (self.left, self.right)
        )
        before, after = rows.T @ self.rows, self.columns.T @ columns
        self.mean = before @ self.mean @ after
        self.square = before.square() @ self.square @ after.square()
        self.rows, self.columns = rows, columns
