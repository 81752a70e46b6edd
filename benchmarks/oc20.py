"""NLL against conformal bars on OC20, for GMP+SNN and a small GemNet-OC, trained briefly here."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from ase import Atoms
from common import CACHE, DATA, cached
from splits import Study

from ase_uq import (
    GemNetOCPotential,
    GMPPotential,
    Potential,
    UncertainCalculator,
    read_dataset,
    split,
)

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from small_gemnet import SMALL, make_checkpoint

TRAINING = 300
HELD_OUT = 400


def gemnet(training: list[Atoms]) -> Potential:
    folder = Path(tempfile.mkdtemp(dir=CACHE))  # it stays, since a copy of the potential reads it
    untrained = make_checkpoint(folder, training[:4], SMALL, epochs=0)
    return GemNetOCPotential(untrained, ema=False).fit(
        training, max_steps=200, batch_size=2, learning_rate=5e-3
    )


def gmp(training: list[Atoms]) -> Potential:
    return GMPPotential().fit(training, max_steps=2000)


def main() -> None:
    frames = cached("oc20", lambda: read_dataset(DATA / "periodic/oc20_relaxations"))
    frames = [frames[index] for index in np.random.default_rng(0).permutation(len(frames))]
    for group_by in (None, "system_id"):
        parts = split(frames, (0.6, 0.4), group_by=group_by)
        rng = np.random.default_rng(0)
        training, held_out = (
            [part[i] for i in rng.permutation(len(part))[:size]]
            for part, size in zip(parts, (TRAINING, HELD_OUT), strict=True)
        )
        groups = np.array([atoms.info["system_id"] for atoms in held_out]) if group_by else None
        for train in (gmp, gemnet):
            calculator = UncertainCalculator(
                train(training), unseen_elements="distance" if group_by else "infinite"
            )
            study = Study(calculator, training, held_out)
            print(f"{train.__name__}, by {group_by or 'frame'}: MAE {study.energy_mae:.3f} eV")
            if groups is None:
                methods = ("learned", "latent", "nll-latent", "constant")
                study.show(methods, HELD_OUT // 2, 40, curve=True)
            else:
                study.show(("latent", "constant"), len(set(groups)) // 2, 200, groups)


if __name__ == "__main__":
    main()
