"""A corpus of test systems in six families, with models and with the shifts that users make.

A shift is a kind of structure that a model was not trained on, such as a surface or a melt. The
rule that estimates errors outside the calibration data is fitted on this corpus by `fit_rule.py`,
and judged on it. Labels are those of EMT, GFN2-xTB, SevenNet-0 or public DFT data, and are kept in
benchmarks/cache with the models. A model is named by its system and its training effort.
"""

from __future__ import annotations

from common import cached, trained

from ase_uq import GMPPotential, UncertainCalculator
from corpus import molecules, public, solids
from corpus.sampling import Case

SYSTEMS = {
    "metals": solids.METALS | {"Mo": public.molybdenum},
    "alloys": solids.ALLOYS,
    "covalent": solids.COVALENT | {"Si": public.silicon},
    "ionic": solids.IONIC | {"Li3PS4": public.li3ps4},
    "molecules": molecules.MOLECULES | {"acetylacetone": public.acetylacetone},
    "clusters": molecules.CLUSTERS | {"liquid water": public.water},
}
"""For each family, its systems by name. Each is a function that makes the system's `Case`."""
FAMILY = {name: family for family, systems in SYSTEMS.items() for name in systems}
"""The family of each system."""
UNSEEN = solids.UNSEEN | molecules.UNSEEN
"""One more system from each family. These had no part in the rule's form or in its weights."""
EFFORTS = {"rough": (3, 300), "good": (1, 1800), "best": (1, 6000)}
"""For each effort, the stride through the training frames, and the number of training steps."""
TRAINED_AT_LENGTH = ("Cu", "Pt", "AgPd", "ethanol")
"""The systems that also have a model of the "best" effort."""
CALIBRATION_FRAMES = 40
"""So many of a system's held-out frames calibrate its models, and the others test them."""


def case_of(name: str) -> Case:
    """Return the labelled structures of one system."""
    return cached(f"corpus-{name}", UNSEEN.get(name) or SYSTEMS[FAMILY[name]][name])


def models() -> list[tuple[str, str]]:
    """Return the system and the effort of each model that the rule is fitted on."""
    usual = [(name, effort) for name in FAMILY for effort in ("rough", "good")]
    return usual + [(name, "best") for name in TRAINED_AT_LENGTH]


def training_of(name: str, effort: str) -> list:
    """Return the training frames of one model."""
    stride, _ = EFFORTS[effort]
    return case_of(name).training[::stride]


def potential_of(name: str, effort: str) -> GMPPotential:
    """Return one trained model, without error bars."""
    frames = training_of(name, effort)
    _, steps = EFFORTS[effort]
    potential, _ = trained(f"corpus-{name}-{effort}", GMPPotential(), frames, max_steps=steps)
    return potential


def calculator_of(name: str, effort: str) -> UncertainCalculator:
    """Return one trained and calibrated model."""
    frames = case_of(name).held_out[:CALIBRATION_FRAMES]
    calculator = UncertainCalculator(potential_of(name, effort))
    return calculator.calibrate(frames, training=training_of(name, effort))
