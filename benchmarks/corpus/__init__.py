"""Systems in six families, each with models of its own and the shifts that users make.

The rule for bars outside the calibration data is fitted and judged on these. Labels are those of
EMT, GFN2-xTB, SevenNet-0 or public DFT data, and are kept in benchmarks/cache with the models.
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
FAMILY = {name: family for family, systems in SYSTEMS.items() for name in systems}
UNSEEN = solids.UNSEEN | molecules.UNSEEN
"""One more from each family. These had no part in the rule's form or in its weights."""
EFFORTS = {"rough": (3, 300), "good": (1, 1800), "best": (1, 6000)}
"""Every how-manieth training frame a model gets, and its steps."""
TRAINED_AT_LENGTH = ("Cu", "Pt", "AgPd", "ethanol")
CALIBRATION_FRAMES = 40


def case_of(name: str) -> Case:
    return cached(f"corpus-{name}", UNSEEN.get(name) or SYSTEMS[FAMILY[name]][name])


def models() -> list[tuple[str, str]]:
    """Return each model's system and effort."""
    usual = [(name, effort) for name in FAMILY for effort in ("rough", "good")]
    return usual + [(name, "best") for name in TRAINED_AT_LENGTH]


def training_of(name: str, effort: str) -> list:
    return case_of(name).training[:: EFFORTS[effort][0]]


def potential_of(name: str, effort: str) -> GMPPotential:
    frames = training_of(name, effort)
    steps = EFFORTS[effort][1]
    return trained(f"corpus-{name}-{effort}", GMPPotential(), frames, max_steps=steps)[0]


def calculator_of(name: str, effort: str) -> UncertainCalculator:
    frames = case_of(name).held_out[:CALIBRATION_FRAMES]
    calculator = UncertainCalculator(potential_of(name, effort))
    return calculator.calibrate(frames, training=training_of(name, effort))
