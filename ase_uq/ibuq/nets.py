"""What the information-bottleneck networks share: layers, seeded training and weight arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from ase_uq.errors import AseUqError
from ase_uq.runtime.threads import one_torch_thread
from ase_uq.storage.arrays import checked

MAX_GRADIENT_NORM = 5.0
"""In each training step, a longer gradient is scaled down to this length. Set by hand."""


def perceptron(*widths: int) -> nn.Sequential:
    """Return linear layers of these widths, from input to output, with SiLU between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.SiLU()]
    return nn.Sequential(*layers[:-1])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Make torch reproducible inside the block: seeded, on one thread, and in float32.

    Gradients are enabled too. The caller's random state and settings are put back afterwards.
    """
    dtype = torch.get_default_dtype()
    with torch.random.fork_rng(devices=[]), one_torch_thread(), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(dtype)


def minimise(
    module: nn.Module, loss: Callable[[float], Tensor], progress: Iterable[float], rate: float
) -> None:
    """Train a module with Adam, at a learning rate that falls from ``rate`` to 0 as a cosine.

    There is one step for each item of ``progress``, the share of the training that is done,
    from 0 to 1. ``loss`` is called with that share, and draws a batch itself.
    """
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    optimiser = torch.optim.Adam(parameters, fused=True)
    for done in progress:
        optimiser.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * done)) / 2
        optimiser.zero_grad()
        value = loss(done)
        if not value.isfinite():
            raise AseUqError("training diverged; lower learning_rate")
        value.backward()
        nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM, foreach=True)
        optimiser.step()


def gaussian_nll(errors: Tensor, deviations: Tensor) -> Tensor:
    """Return -log N(errors; 0, deviations²) for each entry, up to an additive constant."""
    return 0.5 * (errors / deviations).square() + deviations.log()


def mixup(x: Tensor, y: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """Augment a batch by Mixup: blend each row of x and y with another row of the batch.

    The weights are drawn from Beta(α, α). With α = 0 the batch is returned as it is.
    """
    if not alpha:
        return x, y
    # The gamma draws behind a Beta distribution with a small α underflow in float32.
    concentration = torch.full((len(x), 1), alpha, dtype=torch.float64)
    weights = torch.distributions.Beta(concentration, concentration).sample().to(x.dtype)
    partners = torch.randperm(len(x))
    return x.lerp(x[partners], weights), y.lerp(y[partners], weights)


def arrays_of(module: nn.Module) -> dict[str, np.ndarray]:
    """Return the weights and buffers by name."""
    return {name: values.numpy() for name, values in module.state_dict().items()}


def restore(module: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    """Load the result of `arrays_of` into a module, refusing arrays of another shape or kind."""
    state = {
        name: torch.tensor(checked(arrays, name, expected.shape, expected.dtype.kind))
        for name, expected in arrays_of(module).items()
    }
    module.load_state_dict(state)
