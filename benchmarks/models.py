"""The models that the comparisons of error bars share. Run this to train them all ahead."""

import sys

from common import cached, load, trained

from ase_uq import DropoutPotential, EnsemblePotential, GMPPotential, IBUQPotential
from ase_uq.potentials.base import Supplied
from ase_uq.potentials.combined.ensemble import ARCHITECTURES
from ase_uq.potentials.registry import packed, unpacked

# As in Hu et al., the MD17 model is trained on energies alone.
OPTIONS = {
    "qm9-50000": {"max_steps": 30_000},
    "qm9-120000": {"max_steps": 60_000, "batch_size": 64},
    "md17-5000": {"force_weight": 0},
}
WIDTHS = (8, 16, 32, 64)
OF_THE_PAPER = ("qm9-", "md17-")
"""These data sets get fixed GMP features, as in Hu et al."""


def network(name: str, hidden: tuple[int, ...] = (64, 64, 64), seed: int = 0) -> GMPPotential:
    shape = "" if hidden == ARCHITECTURES[0] else "-" + "x".join(map(str, hidden))
    potential = GMPPotential(hidden=hidden, seed=seed, fixed_features=name.startswith(OF_THE_PAPER))
    potential, seconds = trained(name + shape, potential, load(name)[0], **OPTIONS.get(name, {}))
    SECONDS[potential.fingerprint] = seconds
    return potential


def ensemble(name: str) -> EnsemblePotential:
    return EnsemblePotential(network(name, h, seed) for seed, h in enumerate(ARCHITECTURES))


def dropout(name: str) -> GMPPotential:
    potential = DropoutPotential(fixed_features=name.startswith(OF_THE_PAPER))
    return trained(f"{name}-dropout", potential, load(name)[0], **OPTIONS.get(name, {}))[0]


def bottleneck(name: str, seed: int = 0) -> IBUQPotential:
    def add() -> object:
        return packed(IBUQPotential.from_gmp(network(name, seed=seed), load(name)[0]))

    return unpacked(*cached(f"model-{name}-ibuq-{seed}", add), Supplied())


def narrowed(name: str) -> list[GMPPotential]:
    """Return one model for each latent width."""
    return [network(name, (64, 64, width)) for width in WIDTHS]


SECONDS: dict[str, float] = {}
"""Training times, by fingerprint."""

if __name__ == "__main__":
    for data in sys.argv[1:] or ("qm9-20000", "md17-5000", "qm9-50000", "qm9-120000"):
        network(data)
        if data in ("qm9-20000", "md17-5000"):
            ensemble(data), dropout(data), narrowed(data)
