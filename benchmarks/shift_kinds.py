"""The bars of models with messages, states or charges, on the shifted sets of the corpus.

    python shift_kinds.py

The rule for errors outside the calibration data was fitted on local models of one state. Here each
new kind of model stands beside such a model of the same systems, which had no part in that fit.

Target: the share of the sets that are covered is within 5 points of the local models'.
"""

import warnings

import numpy as np
from common import cached, force_errors, trained
from corpus import CALIBRATION_FRAMES, EFFORTS, UNSEEN, calculator_of, case_of, training_of
from corpus.judging import figures
from corpus.sampling import labelled
from shift import shifted_sets
from states import in_state
from systems import xtb

from ase_uq import GMPPotential, UncertainCalculator

CHARGES = {"CaO": {"Ca": 1.0, "O": -1.0}}
"""About the formal charges, over the root of the electrons' dielectric constant."""
MOLECULES = ("chloroethane", "formic acid")
"""The systems whose reference, xTB, can also label a cation."""


def with_cations(name: str, frames: list) -> list:
    """Return the frames, and each of them as a cation. ``name`` is for the cache."""
    cations = [in_state(atoms, 1, 1) for atoms in frames]
    return frames + cached(f"cations-{name}", lambda: labelled(cations, xtb))


def new_kind(kind: str, name: str, effort: str) -> UncertainCalculator:
    """Return one calibrated model of the kind "messages" or "states or charges"."""
    training = training_of(name, effort)
    calibration = case_of(name).held_out[:CALIBRATION_FRAMES]
    options = {"message_layers": 1} if kind == "messages" else {"charges": CHARGES.get(name)}
    if kind != "messages" and name in MOLECULES:
        training = with_cations(f"{name}-{effort}", training)
        calibration = with_cations(f"{name}-calibration", calibration)
    _, steps = EFFORTS[effort]
    key = f"corpus-{name}-{effort}-{kind}"
    potential, _ = trained(key, GMPPotential(**options), training, max_steps=steps)
    return UncertainCalculator(potential).calibrate(calibration, training=training)


def report(title: str, calculators: list[tuple[str, UncertainCalculator]]) -> None:
    """Print the figures of `corpus.judging` for some models together."""
    results = [shifted_sets(calculator, name) for name, calculator in calculators]
    energies, forces = ([one for result in results for one in result[part]] for part in (0, 1))
    infinite = np.sum([result[2] for result in results])
    print(f"{title}: energies {figures(energies)} ({infinite} infinite); forces {figures(forces)}")


def gain_of_messages() -> None:
    """Print the force error with messages over that without, for these small training sets."""
    for effort in ("rough", "good"):
        ratios = {}
        for name in UNSEEN:
            test = case_of(name).held_out[CALIBRATION_FRAMES:]
            both = new_kind("messages", name, effort), calculator_of(name, effort)
            errors = [abs(force_errors(calc.potential, test)).mean() for calc in both]
            ratios[f"{name} ({len(training_of(name, effort))})"] = round(
                float(np.divide(*errors)), 2
            )
        print(f"{effort}, by system and its number of structures: {ratios}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for kind, names in (("messages", UNSEEN), ("states or charges", (*MOLECULES, *CHARGES))):
        models = [(name, effort) for name in names for effort in ("rough", "good")]
        report("local", [(name, calculator_of(name, effort)) for name, effort in models])
        report(kind, [(name, new_kind(kind, name, effort)) for name, effort in models])
    gain_of_messages()
