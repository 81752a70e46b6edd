"""A student from 30 labels, beside its teacher and the own potential on the same labels.

    python student.py [Cu] [Si] [Mo] [Li3PS4] [--seconds 900] [--teachers FOLDER]

The labels are of cool crystals. Cu has EMT labels and a wrong EMT as its base, and is quick. The
others start from SevenNet. With --teachers, the tuned models and their labels are those that
``correction.py accuracy --keep FOLDER`` left there, so the labels are from a whole data set.

Target: a force error under the own potential's, near the labels and far from them.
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
NEAR = 40
IN_A_GROUP = 6


def wrong_emt() -> LinearCombinationCalculator:
    extra = LennardJones(sigma=2.3, epsilon=0.02, rc=4.5, smooth=True)
    return LinearCombinationCalculator([EMT(), extra], [0.75, 1.0])


def copper() -> tuple[list[Atoms], list[Atoms], dict[str, list[Atoms]]]:
    def crystal(a: float = 3.6) -> Atoms:
        return bulk("Cu", a=a, cubic=True) * 2

    cool = [own for i, a in enumerate((3.57, 3.63)) for own in sampled(crystal(a), EMT, 400, 25, i)]
    slabs = [cut("Cu", (2, 2, 5), a=3.6, vacuum=6, periodic=True) for cut in (fcc100, fcc111)]
    far = {
        "melt": sampled(crystal(3.8), EMT, 3000, 12, 2)[-IN_A_GROUP:],
        "vacancy": sampled(crystal()[1:], EMT, 800, IN_A_GROUP, 3),
        "surface": [own for slab in slabs for own in sampled(slab, EMT, 600, 3, 4)],
    }
    return cool[:15] + cool[25:40], cool[15:25] + cool[40:], far


def figures(results: list, frames: list[Atoms]) -> tuple[np.ndarray, np.ndarray]:
    """Return the energy errors (S,) in eV, and the force errors (A, 3) in eV/Å."""
    pairs = list(zip(results, frames, strict=True))
    energies = np.array([own.energy - atoms.get_potential_energy() for own, atoms in pairs])
    return energies, np.concatenate([own.forces - atoms.get_forces() for own, atoms in pairs])


def compare(title: str, frames: list[Atoms], student: UncertainCalculator, others: dict) -> None:
    sizes = np.array(list(map(len, frames)))
    results = list(student.predict(frames))
    found = {"student": results} | {name: own.predict_all(frames) for name, own in others.items()}
    parts = []
    for name, own in found.items():
        energies, forces = figures(own, frames)
        rms = [1e3 * np.sqrt(np.mean(values**2)) for values in (energies / sizes, forces)]
        parts.append(f"{name} {rms[0]:.1f}, {rms[1]:.0f}")
    energies, forces = figures(results, frames)
    errors = abs(energies), np.linalg.norm(forces, axis=1)
    bars = [
        np.hstack([getattr(own, f"{of}uncertainty") for own in results]) for of in ("", "force_")
    ]
    covered = ", ".join(f"{np.mean(e <= b):.0%}" for e, b in zip(errors, bars, strict=True))
    widths = ", ".join(
        f"{np.median(b) / np.median(e):.1f}" for e, b in zip(errors, bars, strict=True)
    )
    print(f"  {title}: {'; '.join(parts)}; covered {covered}; bar over error {widths}", flush=True)


def run(name: str, arguments: argparse.Namespace) -> None:
    if name == "Cu":
        labels, near, far = copper()
    else:
        case = case_of(name)
        labels = case.training[:LABELS]
        near = case.held_out
        far = case.shifted
    given = arguments.teachers and arguments.teachers / f"{name}.uq"
    if given:
        parts = (given.with_name(f"{name}-{part}.traj") for part in ("labels", "test"))
        labels, near = map(read_dataset, parts)
    known = structure_keys(labels)
    CACHE.mkdir(exist_ok=True)
    data = CACHE / f"student-{name}.traj"
    output = CACHE / f"student-{name}.uq"
    ase.io.write(data, labels)
    base = given or ("student:wrong_emt" if name == "Cu" else "sevennet")
    line = ["train", data, "--base", base, "--student", "-o", output, "--force"]
    line += ["--max-seconds", arguments.seconds] if arguments.seconds else []
    wall = time.monotonic()
    cpu = time.process_time()
    assert main(list(map(str, line))) == 0
    print(f"{name}: {time.monotonic() - wall:.0f} s, {time.process_time() - cpu:.0f} s of CPU")
    teacher = UncertainCalculator.load(
        given or CACHE / f"student-{name}-teacher.uq",
        calculator=wrong_emt() if name == "Cu" else None,
    )
    others = {"own": GMPPotential().fit(labels), "teacher": teacher.potential}
    student = UncertainCalculator.load(output)
    print("RMSE in meV/atom and meV/Å; then energies and forces under the student's 90% bars")
    groups = {}
    for title, frames in ({"near": near} | far).items():
        new = [a for a, key in zip(frames, structure_keys(frames), strict=True) if key not in known]
        groups[title] = new[: NEAR if title == "near" else IN_A_GROUP]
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
