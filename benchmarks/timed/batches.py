"""The speed of `predict` on a batch of QM9 molecules, beside that of a loop over single calls.

The bars measure each molecule against 20,000 training molecules.
"""

from collections import deque

from common import load

from ase_uq import UncertainCalculator
from timed import model_file, seconds

PROPERTIES = ("energy", "forces", "uncertainty", "out_of_distribution", "novelty")
"""What the loop asks of each molecule."""
LOOP_MOLECULES = 1000
"""The loop is slow, so it is timed on only so many."""


def main() -> None:
    """Print the molecules that a batch predicts in a second, and its gain over the loop."""
    calculator = UncertainCalculator.load(model_file("qm9-20000"))
    _, frames = load("qm9-20000")

    def predict_batch() -> None:
        deque(calculator.predict(frames), maxlen=0)  # uses up the results, and keeps none

    def predict_in_a_loop() -> None:
        for atoms in frames[:LOOP_MOLECULES]:
            for name in PROPERTIES:
                calculator.get_property(name, atoms)

    batched = len(frames) / seconds(predict_batch, repeats=4)
    single = LOOP_MOLECULES / seconds(predict_in_a_loop, repeats=3)
    print(f"{batched:.0f} molecules a second (target 5,000), {batched / single:.1f} times a loop")
