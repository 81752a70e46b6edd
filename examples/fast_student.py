"""A quick potential from a slow pretrained one and 30 DFT results. Needs the ``chgnet`` extra.

    python examples/fast_student.py mlearn_Si_train.extxyz.gz

It takes about five minutes, and writes teacher.uq, student.uq and the folder student-run.
"""

import random
import sys

from ase_uq import (
    ActiveLearner,
    CalculatorPotential,
    CorrectedPotential,
    GMPPotential,
    UncertainCalculator,
    read_dataset,
)


def distil(base, real, copies=8, **fit_options):
    """Return a student of the corrected base, with bars on the real labels' error."""
    for_teacher, for_bars = real[: 2 * len(real) // 3], real[2 * len(real) // 3 :]
    teacher = CorrectedPotential(base).fit(for_teacher, **fit_options)
    UncertainCalculator(teacher).calibrate(for_teacher).save("teacher.uq")

    pool = [atoms.copy() for atoms in for_teacher * copies]
    for seed, atoms in enumerate(pool):
        atoms.rattle(0.07, seed=seed)
    learner = ActiveLearner(
        oracle="teacher.uq",
        directory="student-run",
        calibration_share=0,
        fit_options={"max_steps": 1},
    )
    learner.learn_from_pool(pool, rounds=1, batch_size=len(pool))

    training = learner.labelled + for_teacher
    student = GMPPotential().fit(training, **fit_options)
    # Neither model has seen these, so the bars are on the true error.
    return UncertainCalculator(student).calibrate(for_bars, training=training)


if __name__ == "__main__":
    frames = random.Random(0).sample(read_dataset(sys.argv[1]), 30)
    distil(CalculatorPotential("chgnet"), frames).save("student.uq")
