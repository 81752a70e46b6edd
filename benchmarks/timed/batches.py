"""`predict` on many QM9 molecules, with bars against 20,000 references, beside single calls."""

from collections import deque

from common import load

from ase_uq import UncertainCalculator
from timed import model_file, seconds

PROPERTIES = ("energy", "forces", "uncertainty", "out_of_distribution", "novelty")


def main() -> None:
    calculator = UncertainCalculator.load(model_file("qm9-20000"))
    frames = load("qm9-20000")[1]
    batched = len(frames) / seconds(lambda: deque(calculator.predict(frames), 0), 4)
    single = 1000 / seconds(
        lambda: [calculator.get_property(name, a) for a in frames[:1000] for name in PROPERTIES], 3
    )
    print(f"{batched:.0f} molecules a second (target 5,000), {batched / single:.1f} times a loop")
