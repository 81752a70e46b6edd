"""The trained models that the comparisons of error bars share.

    python models.py [DATA_SET ...]

Each function takes the name of a data set of `common.load`, and caches its model. Running this
file trains the slow ones ahead of time.
"""

import sys

from common import cached, load, trained

from ase_uq import DropoutPotential, EnsemblePotential, GMPPotential, IBUQPotential
from ase_uq.potentials.base import Supplied
from ase_uq.potentials.combined.ensemble import ARCHITECTURES
from ase_uq.potentials.registry import packed, unpacked

FIT_OPTIONS = {
    "qm9-50000": {"max_steps": 30_000},
    "qm9-120000": {"max_steps": 60_000, "batch_size": 64},
    "md17-5000": {"force_weight": 0},
}
"""Arguments of ``fit`` by data set. As in Hu et al., the MD17 model learns energies alone."""
WIDTHS = (8, 16, 32, 64)
"""The sizes of the last hidden layer, the latent space, that `narrowed` compares."""
WITH_FIXED_FEATURES = ("qm9-", "md17-")
"""Data sets whose names begin so get fixed GMP features, as in Hu et al."""
SECONDS: dict[str, float] = {}
"""The training time of each model that `network` has returned, by the model's fingerprint."""


def network(name: str, hidden: tuple[int, ...] = (64, 64, 64), seed: int = 0) -> GMPPotential:
    """Return one GMP network with these hidden layers."""
    shape = "" if hidden == ARCHITECTURES[0] else "-" + "x".join(map(str, hidden))
    potential = GMPPotential(
        hidden=hidden, seed=seed, fixed_features=name.startswith(WITH_FIXED_FEATURES)
    )
    training, _ = load(name)
    potential, seconds = trained(name + shape, potential, training, **FIT_OPTIONS.get(name, {}))
    SECONDS[potential.fingerprint] = seconds
    return potential


def ensemble(name: str) -> EnsemblePotential:
    """Return an ensemble of networks that differ in their layers and their seeds."""
    return EnsemblePotential(
        network(name, hidden, seed) for seed, hidden in enumerate(ARCHITECTURES)
    )


def dropout(name: str) -> GMPPotential:
    """Return a network whose uncertainty comes from dropout."""
    potential = DropoutPotential(fixed_features=name.startswith(WITH_FIXED_FEATURES))
    training, _ = load(name)
    potential, _ = trained(f"{name}-dropout", potential, training, **FIT_OPTIONS.get(name, {}))
    return potential


def bottleneck(name: str, seed: int = 0) -> IBUQPotential:
    """Return the IB-UQ model that adds an information bottleneck to the `network`."""

    def add_bottleneck() -> object:
        return packed(IBUQPotential.from_gmp(network(name, seed=seed), load(name)[0]))

    return unpacked(*cached(f"model-{name}-ibuq-{seed}", add_bottleneck), Supplied())


def narrowed(name: str) -> list[GMPPotential]:
    """Return one network for each of the latent `WIDTHS`."""
    return [network(name, (64, 64, width)) for width in WIDTHS]


if __name__ == "__main__":
    for data in sys.argv[1:] or ("qm9-20000", "md17-5000", "qm9-50000", "qm9-120000"):
        network(data)
        if data in ("qm9-20000", "md17-5000"):
            ensemble(data)
            dropout(data)
            narrowed(data)
