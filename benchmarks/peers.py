"""The force error against the time for a step, for the built-in potential and its peers.

    python peers.py POTENTIALS [--prepare]

All are trained on the mlearn set of molybdenum. The two SNAPs are those that Zuo et al. fitted to
it (arXiv:1906.08888), the linear ACE is fitted here on the basis of FitSNAP, and SevenNet is tuned
for four minutes. SevenNet is timed in ASE, and the others in LAMMPS.

Run it as in_lammps.py says, with ``fitsnap3`` installed. ``--prepare`` only trains. The rest needs
an idle machine, and draws docs/error-and-time.png.
"""

import contextlib
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from ase.build import bulk
from ase.calculators.lammpslib import LAMMPSlib
from common import CACHE, DOCS, cached, force_errors, load, trained
from in_lammps import crystal, microseconds
from matplotlib.figure import Figure
from timed import seconds

from ase_uq import GMPPotential, UncertainCalculator, train
from ase_uq.lammps import attach

OWN = {
    "standard": {},
    "standard, messages": {"message_layers": 1},
    "large": {"size": "large"},
    "large, messages": {"size": "large", "message_layers": 1},
}
ACE = {"ranks": [1, 2, 3, 4], "nmax": [16, 5, 3, 1], "lmax": [0, 4, 3, 2], "cutoff": 5.2}
"""The basis of the linear ACE. It was not tuned."""
ACE_ENERGY_WEIGHT = 30
"""Å⁻¹. The weight of an energy per atom in its fit, where a force has the weight 1."""
CELLS = 8
"""The timed crystal has so many cubic cells along each axis, which makes 1,024 atoms."""
ROUNDS = 5
LABEL_OFFSETS = {"standard": (-20, -15), "standard, messages": (-20, -15), "large": (-26, 4)}
"""Where the crowded labels of the plot stand, in points from their dots."""


def in_ase(commands: list[str]) -> LAMMPSlib:
    """Return an ASE calculator for these commands of LAMMPS."""
    return LAMMPSlib(lmpcmds=commands, atom_types={"Mo": 1}, keep_alive=True)


def fit_ace(training: list) -> None:
    """Fit the linear ACE by least squares, and write it to ace.yace in the present folder."""
    from fitsnap3lib.lib.sym_ACE.yamlpace_tools.potential import AcePot

    sizes = ACE["ranks"], ACE["nmax"], ACE["lmax"], max(ACE["nmax"])
    radial = [ACE["cutoff"]], [1.35], [0.0], [0.01]
    ace = AcePot(["Mo"], [0.0], *sizes, *radial, [0, 0, 0, 1], "root_SO3_span")

    def write(name: str) -> None:
        for function in ace.funcs[0]:  # FitSNAP cannot write the float32 that NumPy 2 leaves here
            function["ctildes"] = list(map(float, function["ctildes"]))
        ace.write_pot(name)

    write("basis")
    commands = [f"pair_style zero {ACE['cutoff'] + 0.1}", "pair_coeff * *"]
    commands += [
        "compute basis all pace basis.yace 0 0",
        "variable use equal c_basis[1][1]",
        "fix use all ave/time 1 1 1 v_use",
    ]
    rows = []
    labels = []
    for atoms in training:
        # LAMMPS turns the cell, so the labels are turned with it.
        cell, rotation = atoms.cell.standard_form()
        turned = atoms.copy()
        turned.set_cell(cell, scale_atoms=True)
        with in_ase(commands) as calculator:
            calculator.get_potential_energy(turned)
            table = calculator.lmp.numpy.extract_compute("basis", 0, 2)[:, :-1].copy()
            calculator.lmp.opened = (
                0  # it stays open, since LAMMPS crashes as it deletes this compute
            )
        weight = ACE_ENERGY_WEIGHT / len(atoms)
        rows += [weight * np.r_[len(atoms), table[0]][None]]
        rows += [np.pad(table[1 : 1 + 3 * len(atoms)], [(0, 0), (1, 0)])]
        labels += [
            [weight * atoms.get_potential_energy()],
            (atoms.get_forces() @ rotation.T).ravel(),
        ]
    design = np.vstack(rows)
    scales = np.linalg.norm(design, axis=0) + 1e-12
    coefficients = np.linalg.lstsq(design / scales, np.concatenate(labels), rcond=1e-9)[0] / scales
    print(f"ACE has {len(coefficients)} functions")
    ace.set_betas(coefficients.tolist(), has_zeros=True)
    ace.set_funcs()
    write("ace")


def peer_commands(folder: Path, training: list) -> dict[str, list[str]]:
    """Return the commands of LAMMPS that load each peer."""
    if not (CACHE / "ace.yace").exists():
        with contextlib.chdir(CACHE):
            fit_ace(training)
    commands = {"linear ACE": ["pair_style pace", f"pair_coeff * * {CACHE}/ace.yace Mo"]}
    for name, infix in (("SNAP", ""), ("quadratic SNAP", ".quadratic")):
        stem = f"{folder}/Mo_Zuo_JPCA2020{infix}.snap"
        commands[name] = ["pair_style snap", f"pair_coeff * * {stem}coeff {stem}param Mo"]
    return commands


def peer_errors(commands: list[str], test: list) -> np.ndarray:
    """Return the force errors of a potential of LAMMPS, in eV/Å."""
    errors = []
    for atoms in test:
        with in_ase(commands) as calculator:
            errors.append(calculator.get_forces(atoms.copy()) - atoms.get_forces())
    return np.concatenate(errors)


def tuned_sevennet(training: list) -> UncertainCalculator:
    """Return SevenNet, tuned on these structures."""
    path = CACHE / "tuned-molybdenum.uq"
    if not path.exists():
        train(training, base="sevennet", max_seconds=240, output=path)
    return UncertainCalculator.load(path)


def draw(errors: dict[str, float], times: dict[str, float]) -> None:
    """Plot the errors in meV/Å against the times in µs."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    panel = figure.subplots()
    for name, error in errors.items():
        panel.plot(times[name], error, "o", color="C0" if name in OWN else "C7")
        offset = LABEL_OFFSETS.get(name, (6, 4))
        panel.annotate(name, (times[name], error), offset, textcoords="offset points", fontsize=9)
    panel.set(xscale="log", xlabel="µs for one atom and one step", ylabel="force RMSE (meV/Å)")
    panel.set(
        title="Molybdenum, with the built-in potential in blue",
        ylim=(0, 1.15 * max(errors.values())),
    )
    panel.set(xlim=(min(times.values()) / 1.5, 3 * max(times.values())))
    figure.savefig(DOCS / "error-and-time.png", dpi=110)


def main(folder: Path, only_prepare: bool) -> None:
    """Train all models, and then measure and plot them."""
    training, test = load("molybdenum")
    own = {
        name: trained(f"molybdenum-{name}", GMPPotential(**options), training)[0]
        for name, options in OWN.items()
    }
    peers = peer_commands(folder, training)
    sevennet = tuned_sevennet(training).potential
    by_model = {name: force_errors(potential, test) for name, potential in own.items()}
    by_model |= {name: peer_errors(commands, test) for name, commands in peers.items()}
    by_model["tuned SevenNet"] = cached("tuned-molybdenum", partial(force_errors, sevennet, test))
    errors = {name: 1e3 * np.sqrt(np.mean(values**2)) for name, values in by_model.items()}
    print({name: round(error) for name, error in errors.items()})
    if only_prepare:
        return

    runs = {name: crystal(cells=CELLS) for name in (*own, *peers)}
    for name, lmp in runs.items():
        if name in own:
            attach(lmp, UncertainCalculator(own[name]), ["Mo"], every=None)
        else:
            lmp.commands_list(peers[name])
        lmp.command("run 1 post no")
    rounds = [[microseconds(lmp, 3) for lmp in runs.values()] for _ in range(ROUNDS)]
    times = dict(zip(runs, np.min(rounds, axis=0), strict=True))
    small = bulk("Mo", a=3.168, cubic=True).repeat(4)
    small.rattle(0.05)
    times["tuned SevenNet"] = 1e6 * seconds(partial(sevennet.predict, small), 3) / len(small)
    print({name: round(time) for name, time in times.items()})
    draw(errors, times)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(Path(sys.argv[1]).absolute(), "--prepare" in sys.argv)
