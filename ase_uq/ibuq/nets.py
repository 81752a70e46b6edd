"""Small networks, their seeded training, and their weights as arrays."""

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

LONGEST_GRADIENT = 5.0


def perceptron(*widths: int) -> nn.Sequential:
    """Return linear layers of these widths, from input to output, with SiLU between them."""
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*layers[:-1])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Make torch repeat exactly inside, in float32, and put the caller's state back afterwards."""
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
    """Take an Adam step, with cosine decay, for each share of the budget in ``progress``.

    ``loss`` is given that share, and draws its own batch.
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
        nn.utils.clip_grad_norm_(parameters, LONGEST_GRADIENT, foreach=True)
        optimiser.step()


def gaussian_nll(errors: Tensor, deviations: Tensor) -> Tensor:
    """Return -log N(errors; 0, deviations²) for each entry, but for a constant."""
    return 0.5 * (errors / deviations).square() + deviations.log()


def mixup(x: Tensor, y: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """Blend each row with another of the batch, by a weight from Beta(α, α); 0 blends nothing."""
    if not alpha:
        return x, y
    # The gamma draws behind a Beta with so small an α underflow in float32.
    concentration = torch.full((len(x), 1), alpha, dtype=torch.float64)
    weights = torch.distributions.Beta(concentration, concentration).sample().to(x.dtype)
    partners = torch.randperm(len(x))
    return x.lerp(x[partners], weights), y.lerp(y[partners], weights)


def arrays_of(module: nn.Module) -> dict[str, np.ndarray]:
    """Return the weights and buffers by name."""
    return {name: values.numpy() for name, values in module.state_dict().items()}


def restore(module: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    """Undo `arrays_of`, refusing arrays of another shape or kind."""
    state = {
        name: torch.tensor(checked(arrays, name, own.shape, own.dtype.kind))
        for name, own in arrays_of(module).items()
    }
    module.load_state_dict(state)
