"""Whether "converged" is true: random questions, beside the same functions run on the reference.

    python answers.py [SEED] [COUNT] [FIRST]

A question is for `learn_property` or `crystal_properties`. It gets a good model, a poor one or
none; a fresh folder or one that has relaxed its structure; and the plain or the unkind oracle.

Targets: 95% of the converged answers lie within their tolerance, and none is off by over three
times it. With the plain oracle, 90% converge.
"""

from __future__ import annotations

import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.calculators.mixing import LinearCombinationCalculator
from questions import KINDS, Question, alloy
from searches import counting
from student import wrong_emt

from ase_uq import (
    ActiveLearner,
    AseUqError,
    CalculatorPotential,
    GMPPotential,
    UncertainCalculator,
    crystal_properties,
)
from ase_uq.observables.crystal import Crystal, total
from ase_uq.observables.properties import defects
from ase_uq.workflows.properties import Tolerances

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from unkind import UnkindOracle

TABLES = "crystals' tables"
MAX_ATOMS = 40


class Result(NamedTuple):
    kind: str
    is_plain: bool
    misses: list[float]
    """For each answer, its largest error over its tolerance, or NaN if it has not converged."""
    labels: int
    plain_calls: int


def model_for(reference: Callable[[], Any], quality: str) -> UncertainCalculator:
    """A good model is the reference with a few percent of error; a poor one is another method."""
    if quality == "no":
        return UncertainCalculator(GMPPotential())
    if reference is EMT:
        poor = wrong_emt()
    else:
        from tblite.ase import TBLite

        poor = LinearCombinationCalculator(
            [TBLite(method="GFN1-xTB", verbosity=0), LennardJones(sigma=0.9, epsilon=0.05, rc=4)],
            [0.85, 1.0],
        )
    if quality == "good":
        poor = LinearCombinationCalculator([reference(), poor], [0.9, 0.1])
    return UncertainCalculator(CalculatorPotential(poor))


def ask(question: Question, model: Any, oracle: Any, folder: str, is_used: bool) -> tuple[Any, ...]:
    truth = question.function(counting(oracle.plain, calls := set()))
    learner = ActiveLearner(model, oracle=oracle, directory=folder)
    if is_used:
        learner.relax(question.start)
    found = learner.learn_property(question.function, tolerance=question.tolerance)
    miss = np.max(abs(found.value - truth)) / question.tolerance
    return [miss if found.converged else np.nan], found.labels, len(calls), found.reason


def ask_for_a_table(atoms: Any, model: Any, oracle: Any, folder: str, is_used: bool) -> Any:
    """The lattice, the elastic constants, the vacancy and one surface are four answers."""
    reference = counting(oracle.plain, calls := set())
    crystal = Crystal.of(atoms)
    relaxed = crystal.at(crystal.relaxed(reference))
    tolerances = Tolerances()
    answers = [
        (crystal.lattice_names, crystal.lattice_of(relaxed.atoms), tolerances.lattice),
        (relaxed.elastic_names, relaxed.elastic(reference), tolerances.elastic),
    ]
    for defect in list(defects(relaxed, MAX_ATOMS))[:2]:
        value = total(defect.terms(reference), reference)
        answers.append(([defect.name], value, getattr(tolerances, defect.kind)))
    if is_used:
        ActiveLearner(model, oracle=oracle, directory=folder).relax(crystal.atoms, cell=True)
    rows = [name for names, _, _ in answers for name in names]
    options = {"rows": rows, "max_atoms": MAX_ATOMS, "directory": folder}
    table = crystal_properties(model, atoms, oracle=oracle, **options)
    misses = []
    for names, truth, tolerance in answers:
        miss = np.max(abs(np.array([table[name].value for name in names]) - truth)) / tolerance
        misses.append(miss if table[names[0]].converged else np.nan)
    reason = next((row.reason for row in table.values() if not row.converged), "")
    return misses, table.labels, len(calls), reason


def one_question(seed: int, number: int) -> Result:
    rng = np.random.default_rng([seed, number])
    kind = [*KINDS, TABLES][number % (len(KINDS) + 1)]
    quality = rng.choice(["good", "poor", "no"])
    is_used = rng.random() < 0.5
    is_plain = rng.random() < 0.5
    if kind == TABLES:
        subject: Any = alloy(rng)
        title = subject.get_chemical_formula()
        reference = EMT
        asking = ask_for_a_table
    else:
        subject = KINDS[kind][rng.integers(len(KINDS[kind]))](rng)
        title = subject.title
        reference = subject.reference
        asking = ask
    oracle = UnkindOracle(reference)
    if not is_plain:
        oracle = UnkindOracle.drawn(int(rng.integers(2**31)), reference)
    with tempfile.TemporaryDirectory() as folder:
        try:
            found = asking(subject, model_for(reference, quality), oracle, folder, is_used)
        except AseUqError as error:  # such as an oracle whose first job fails
            found = [np.nan], oracle.calls, 0, f"refused: {error}"
    misses, labels, calls, reason = found
    setting = (
        f"{quality} model, {'used' if is_used else 'fresh'}, {'plain' if is_plain else 'unkind'}"
    )
    why = f": {reason[:110]}" if np.isnan(misses).any() else ""
    print(f"{number} {title} ({setting}) {np.round(misses, 2)}, {labels}/{calls}{why}", flush=True)
    return Result(kind, is_plain, misses, labels, calls)


def summary(title: str, results: list[Result]) -> str:
    misses = np.concatenate([result.misses for result in results])
    converged = misses[np.isfinite(misses)]
    done = [result for result in results if np.isfinite(result.misses).all()]
    return (
        f"{title}: {len(converged)} of {len(misses)} answers converge, {np.sum(converged <= 1)} "
        f"within the tolerance, the worst {converged.max(initial=0):.2f} times it. Whole ones take "
        f"{sum(r.labels for r in done)} labels for {sum(r.plain_calls for r in done)} plain calls"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    seed, count, first = [*map(int, sys.argv[1:]), *(0, 120, 0)[len(sys.argv) - 1 :]]
    results = [one_question(seed, number) for number in range(first, first + count)]
    for kind in dict.fromkeys(result.kind for result in results):
        print(summary(kind, [result for result in results if result.kind == kind]))
    for title, is_plain in (("plain oracle", True), ("unkind oracle", False)):
        if chosen := [result for result in results if result.is_plain == is_plain]:
            print(summary(title, chosen))
    print(summary("all", results))
