"""Every error scale on forces and energies: in distribution, and at twice the temperature."""

import sys

from common import DATA, load
from models import SECONDS, bottleneck, ensemble, network
from splits import Study

from ase_uq import UncertainCalculator, read_dataset

SCALES = ("learned", "latent", "feature", "mahalanobis", "element", "constant")


def compare(name: str, sizes: tuple[int, ...], shifted: list) -> None:
    training, held_out = load(name)
    own = UncertainCalculator(network(name), scale="feature")
    studies = {
        "one network": (Study(own, training, held_out, shifted), SCALES),
        "IB-UQ": (Study(UncertainCalculator(bottleneck(name)), training, held_out, shifted), None),
    }
    committee = UncertainCalculator(ensemble(name))
    studies["ensemble"] = Study(committee, training, held_out, shifted), ("deviation", "constant")
    seconds = [SECONDS[member.fingerprint] for member in committee.potential.members]
    print(f"{name}: training took {seconds[0]:.0f} s, and {sum(seconds):.0f} s for four")
    title = f"{name} at 600 K" if shifted else name
    for size in sizes:
        for label, (study, methods) in studies.items():
            print(f"{title}, {size} calibration structures, {label}")
            study.show(methods or ("deviation",), size)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("aspirin", "acetylacetone", "hot"):
        if part == "hot":
            hot = read_dataset(DATA / "molecules/acac_test_600K.extxyz.gz")
            compare("acetylacetone", (300, 100), hot)
        else:
            compare(part, (300, 100), [])
