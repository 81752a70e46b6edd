"""Distillation from 30 labels: a fast student, beside its teacher and a potential fitted directly.

    python student.py [Cu] [Si] [Mo] [Li3PS4] [--seconds 900] [--teachers FOLDER]

The teacher is a base model that has been adapted to the labels, which are of cool crystals. Cu has
EMT labels and a distorted EMT as its base, and is quick. The others start from SevenNet. With
--teachers, the tuned models and their labels are those that ``correction.py accuracy --keep
FOLDER`` left there, so the labels are from a whole data set.

Target: the student's force error is under that of the built-in potential trained on the same
labels, both near the labels and far from them.
"""

import argparse
import time
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.build import bulk, fcc100, fcc111
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.calculators.mixing import LinearCombinationCalculator
from common import CACHE
from corpus import case_of
from systems import sampled

from ase_uq import GMPPotential, UncertainCalculator, read_dataset
from ase_uq.cli import main
from ase_uq.structures.identity import structure_keys

LABELS = 30
"""How many reference calculations each model may learn from."""
NEAR_FRAMES = 40
"""The most test frames that are drawn like the labels."""
FRAMES_PER_FAR_GROUP = 6
"""The most test frames of each kind that is unlike the labels, such as a melt or a surface."""


def wrong_emt() -> LinearCombinationCalculator:
    """Return EMT, weakened and with a Lennard-Jones term, to stand for an inexact base model."""
    extra = LennardJones(sigma=2.3, epsilon=0.02, rc=4.5, smooth=True)
    return LinearCombinationCalculator([EMT(), extra], [0.75, 1.0])


def copper() -> tuple[list[Atoms], list[Atoms], dict[str, list[Atoms]]]:
    """Return copper's labels, test frames near them, and groups of test frames far from them."""

    def crystal(a: float = 3.6) -> Atoms:
        return bulk("Cu", a=a, cubic=True) * 2

    dense = sampled(crystal(3.57), EMT, kelvin=400, count=25, seed=0)
    expanded = sampled(crystal(3.63), EMT, kelvin=400, count=25, seed=1)
    slabs = [cut("Cu", (2, 2, 5), a=3.6, vacuum=6, periodic=True) for cut in (fcc100, fcc111)]
    far = {
        "melt": sampled(crystal(3.8), EMT, kelvin=3000, count=12, seed=2)[-FRAMES_PER_FAR_GROUP:],
        "vacancy": sampled(crystal()[1:], EMT, kelvin=800, count=FRAMES_PER_FAR_GROUP, seed=3),
        "surface": [
            atoms for slab in slabs for atoms in sampled(slab, EMT, kelvin=600, count=3, seed=4)
        ],
    }
    half = LABELS // 2
    return dense[:half] + expanded[:half], dense[half:] + expanded[half:], far


def errors_of(predictions: list, frames: list[Atoms]) -> tuple[np.ndarray, np.ndarray]:
    """Return the energy error of each frame in eV, and the force errors (atoms, 3) in eV/Å."""
    energy_errors = []
    force_errors = []
    for prediction, atoms in zip(predictions, frames, strict=True):
        energy_errors.append(prediction.energy - atoms.get_potential_energy())
        force_errors.append(prediction.forces - atoms.get_forces())
    return np.array(energy_errors), np.concatenate(force_errors)


def describe_accuracy(name: str, predictions: list, frames: list[Atoms]) -> str:
    """Return a model's RMSE of the energy in meV/atom and of the forces in meV/Å, as text."""
    energy_errors, force_errors = errors_of(predictions, frames)
    sizes = np.array([len(atoms) for atoms in frames])
    energy_rmse = 1e3 * np.sqrt(np.mean((energy_errors / sizes) ** 2))
    force_rmse = 1e3 * np.sqrt(np.mean(force_errors**2))
    return f"{name} {energy_rmse:.1f}, {force_rmse:.0f}"


def describe_bars(results: list, frames: list[Atoms]) -> str:
    """Return the coverage and the median bar over the median error, for energies and forces."""
    energy_errors, force_errors = errors_of(results, frames)
    energy_bars = np.hstack([result.uncertainty for result in results])
    force_bars = np.hstack([result.force_uncertainty for result in results])
    both = [(abs(energy_errors), energy_bars), (np.linalg.norm(force_errors, axis=1), force_bars)]
    covered = ", ".join(f"{np.mean(errors <= bars):.0%}" for errors, bars in both)
    widths = ", ".join(f"{np.median(bars) / np.median(errors):.1f}" for errors, bars in both)
    return f"covered {covered}; bar over error {widths}"


def compare(title: str, frames: list[Atoms], student: UncertainCalculator, others: dict) -> None:
    """Print the accuracy of the student and the other potentials, and judge the student's bars."""
    results = list(student.predict(frames))
    parts = [describe_accuracy("student", results, frames)]
    for name, potential in others.items():
        parts.append(describe_accuracy(name, potential.predict_all(frames), frames))
    parts.append(describe_bars(results, frames))
    print(f"  {title}: {'; '.join(parts)}", flush=True)


def frames_of(name: str, teacher_file: Path | None) -> tuple[list, list, dict[str, list]]:
    """Return a system's labels, test frames near them, and groups of test frames far from them."""
    if name == "Cu":
        labels, near, far = copper()
    else:
        case = case_of(name)
        labels = case.training[:LABELS]
        near = case.held_out
        far = case.shifted
    if teacher_file:
        labels = read_dataset(teacher_file.with_name(f"{name}-labels.traj"))
        near = read_dataset(teacher_file.with_name(f"{name}-test.traj"))
    return labels, near, far


def train_student(name: str, labels: list[Atoms], base: Path | str, seconds: float | None) -> Path:
    """Run ``ase-uq train --student``, print the time that it took, and return the model's file."""
    CACHE.mkdir(exist_ok=True)
    data = CACHE / f"student-{name}.traj"
    output = CACHE / f"student-{name}.uq"
    ase.io.write(data, labels)
    command = ["train", data, "--base", base, "--student", "-o", output, "--force"]
    if seconds:
        command += ["--max-seconds", seconds]
    wall = time.monotonic()
    cpu = time.process_time()
    assert main(list(map(str, command))) == 0
    print(f"{name}: {time.monotonic() - wall:.0f} s, {time.process_time() - cpu:.0f} s of CPU")
    return output


def run(name: str, arguments: argparse.Namespace) -> None:
    """Train the student of one system, and compare it on each group of test frames."""
    teacher_file = arguments.teachers / f"{name}.uq" if arguments.teachers else None
    labels, near, far = frames_of(name, teacher_file)
    label_keys = structure_keys(labels)
    default_base = "student:wrong_emt" if name == "Cu" else "sevennet"
    student_file = train_student(name, labels, teacher_file or default_base, arguments.seconds)
    teacher = UncertainCalculator.load(
        teacher_file or CACHE / f"student-{name}-teacher.uq",
        calculator=wrong_emt() if name == "Cu" else None,
    )
    others = {"built-in": GMPPotential().fit(labels), "teacher": teacher.potential}
    student = UncertainCalculator.load(student_file)
    print("RMSE in meV/atom and meV/Å; then energies and forces under the student's 90% bars")
    groups = {}
    for title, frames in ({"near": near} | far).items():
        keys = structure_keys(frames)
        unseen = [atoms for atoms, key in zip(frames, keys, strict=True) if key not in label_keys]
        groups[title] = unseen[: NEAR_FRAMES if title == "near" else FRAMES_PER_FAR_GROUP]
        compare(title, groups[title], student, others)
    del others["teacher"]  # it is slow
    compare("all far", [atoms for title in far for atoms in groups[title]], student, others)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["Cu", "Si", "Mo", "Li3PS4"])
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--teachers", type=Path)
    parsed = parser.parse_args()
    for system in parsed.names:
        run(system, parsed)
