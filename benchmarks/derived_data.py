"""Derived quantities of a pretrained model beside their DFT values, each with its signals.

`fit_derived.py` fits and judges the weights of the signals on these. The model is slow, so each
crystal's result is kept in benchmarks/cache.
"""

import warnings
from functools import cache
from typing import NamedTuple

import ase.io
import numpy as np
from ase.build import molecule
from common import DATA, cached
from corpus.molecules import turned
from universal_data import system

from ase_uq import CalculatorPotential, InputError, UncertainCalculator, read_dataset
from ase_uq.data.labels import with_results
from ase_uq.observables.crystal import Crystal
from ase_uq.observables.crystal_response import CrystalResponse
from ase_uq.observables.differences import SumBars
from ase_uq.observables.lattice_dynamics import Displacements, Harmonic, Response
from ase_uq.observables.pair_members import FIRST_ORDER_SHARE, PairMembers, SharedParts
from ase_uq.reference.inputs.pyscf import pyscf_oracle
from ase_uq.uncertainty.error_mix import PARTNER, ErrorMix
from ase_uq.workflows.numbers.common import MEMBERS
from ase_uq.workflows.phonons import SETTINGS, default_supercell

SYSTEMS = {
    "Si": "periodic/mlearn_Si_train.extxyz.gz",
    "Mo": "periodic/mlearn_Mo_train.extxyz.gz",
    "Cu": "periodic/mlearn_Cu_test.extxyz.gz",
    "Ni": "periodic/mlearn_Ni_test.extxyz.gz",
    "Li3PS4": "periodic/li3ps4_b.extxyz.gz",
    "aspirin": "molecules/rmd17_aspirin/part00.extxyz.gz",
}
TORSIONS = {
    "C2H6": (0, 1),
    "CH3CHO": (1, 3),
    "CH3CH2OH": (1, 2),
    "CH3COOH": (0, 2),
    "CH3CONH2": (1, 2),
    "CH3OCH3": (1, 0),
    "CH3SH": (0, 1),
    "CH3ONO": (1, 5),
    "C3H6_Cs": (0, 1),
    "H2CCHCl": (0, 1),
    "H2O2": (0, 1),
    "H3CNH2": (0, 1),
}
"""Molecules of ASE's `molecule`, each with a bond to turn about. Two of those are double bonds."""
ANGLES = (30, 60)
"""Degrees by which each is turned."""
PAIRS = 60
"""The number of random pairs of frames of each system, if it has twice as many frames."""


class Row(NamedTuple):
    """One quantity of one system."""

    system: str
    error: float
    of_pairs: float
    gap: float
    value: float
    largest_bar: float = np.inf
    """The product gives no wider bar than this."""
    added: float = 0.0
    """The part of the bar that the product adds in squares, from other causes."""
    of_angles: float = 0.0
    """This signal is measured only for differences; the other kinds are covered without."""


@cache
def model():
    """Return SevenNet with its shipped bars."""
    return UncertainCalculator.pretrained("sevennet")


@cache
def partner():
    """Return the model that it is compared with."""
    return CalculatorPotential(PARTNER)


def sample(name, count):
    """Return the first crystals of a data set, in a seeded random order."""
    frames = ase.io.read(DATA / f"universal/{name}.extxyz.gz", ":")
    return [frames[index] for index in np.random.default_rng(0).permutation(len(frames))[:count]]


def crystal_rows(atoms):
    """Return by their kind the rows of one crystal. An unstable one has no bars, and so none."""
    try:
        start = Crystal.of(atoms)
    except InputError:  # it is a layer or a molecule in a vacuum
        return {}
    crystal = start.at(start.relaxed(model()))
    response = CrystalResponse(model(), crystal)
    if not crystal.is_stable(response.elastic):
        return {"unstable": []}
    signals = response.signals(partner())
    name = system(atoms)
    rows = {}
    moduli = zip(("bulk", "shear"), crystal.moduli(response.elastic), signals[-2:], strict=True)
    for kind, value, pair in moduli:
        error = abs(value - atoms.info[f"{kind}_modulus"])
        rows[f"{kind} modulus"] = [Row(name, error, *pair, value)]
    if crystal.has_symmetry_of(start):
        lattices = crystal.lattice_of(crystal.atoms), start.lattice_of(start.atoms)
        lengths = zip(crystal.lattice_names, *lattices, signals, strict=False)
        rows["lattice length"] = [
            Row(name, abs(value - true), *pair, value)
            for axis, value, true, pair in lengths
            if axis in "abc"
        ]
    return rows


def heat_capacity_rows(atoms):
    """Return the row of a crystal at 300 K, which the model relaxes first. Values are per atom."""
    relaxed = Crystal(atoms, "", 1).relaxed(model()).copy()
    displacements = Displacements(relaxed, default_supercell(relaxed, None))

    def harmonic(calculator):
        return Harmonic(displacements, Response.by(calculator, displacements.frames))

    def heat_capacity(calculator):
        return harmonic(calculator).heat_capacity(np.array(300.0), all_modes=True) / len(atoms)

    own = harmonic(model())
    if own.imaginary_share > SETTINGS.most_imaginary_share:
        return {"unstable": []}
    value = own.heat_capacity(np.array(300.0)) / len(atoms)
    of_all = own.heat_capacity(np.array(300.0), all_modes=True) / len(atoms)
    of_mesh = own.on_coarser_mesh.heat_capacity(np.array(300.0)) / len(atoms) - value
    shared = SharedParts(model().model, partner())
    signals = []
    for weights, count in (((1, 0, 0), MEMBERS), ((0, 0, 1), 1)):
        mix = ErrorMix(*weights, partner(), None)
        members = PairMembers(shared, mix, count, 0, displacements.frames, FIRST_ORDER_SHARE)
        changes = [heat_capacity(member) - of_all for member in members.calculators]
        signals.append(members.factor * np.sqrt(np.mean(np.square(changes))))
    error = abs(value - atoms.info["heat_capacity"] / len(atoms))
    row = Row(system(atoms), error, *signals, value, added=np.hypot(of_all - value, of_mesh))
    return {"heat capacity": [row]}


def random_pairs(name):
    """Return disjoint random pairs of a system's frames, with the weights of each difference."""
    frames = read_dataset(DATA / SYSTEMS[name])
    order = np.random.default_rng(0).permutation(len(frames))[: 2 * min(PAIRS, len(frames) // 2)]
    pairs = [[frames[index] for index in pair] for pair in order.reshape(-1, 2)]
    return [(pair, np.array([1, -len(pair[0]) / len(pair[1])]) / len(pair[0])) for pair in pairs]


def torsion_pairs():
    """Return each turned molecule with the one that it came from, labelled by PySCF with PBE."""
    make_calculator = pyscf_oracle("pyscf:pbe/def2-svp")
    pairs = []
    for name, bond in TORSIONS.items():
        start = molecule(name)
        frames = [start, *turned(start, bond, ANGLES)]
        frames = [
            with_results(atoms, {"energy": make_calculator().get_potential_energy(atoms)})
            for atoms in frames
        ]
        pairs += [([atoms, frames[0]], np.array([1, -1]) / len(start)) for atoms in frames[1:]]
    return pairs


def difference_rows(name):
    """Return the rows of one system's differences, in eV for each atom."""
    rows = []
    pairs = cached("torsions", torsion_pairs) if name == "torsions" else random_pairs(name)
    for frames, weights in pairs:
        results = model().model.predict([atoms.copy() for atoms in frames])
        value = weights @ [values["energy"] for values in results.values]
        error = abs(value - weights @ [atoms.get_potential_energy() for atoms in frames])
        of_pairs, of_angles, gap = SumBars(model().model, results).signals(weights, partner())
        largest_bar = abs(weights) @ results.bars.uncertainty
        rows.append(Row(name, error, of_pairs, gap, value, largest_bar, of_angles=of_angles))
    return {"energy difference": rows}


def rows_by_kind(crystals, heat_capacities, systems=(*SYSTEMS, "torsions")):
    """Return all rows by their kind, and print how many crystals have none."""
    warnings.simplefilter("ignore")
    groups = {
        "moduli": (crystal_rows, sample("moduli", crystals)),
        "heat capacities": (heat_capacity_rows, sample("heat_capacities", heat_capacities)),
        "differences": (difference_rows, systems),
    }
    by_kind = {}
    for group, (compute, inputs) in groups.items():
        found = [
            cached(f"derived-{group}-{index}", lambda compute=compute, one=one: compute(one))
            for index, one in enumerate(inputs)
        ]
        unstable = sum("unstable" in rows for rows in found)
        print(f"{group}: {len(found)}, of which {unstable} unstable and {found.count({})} refused")
        for rows in found:
            for kind in rows.keys() - {"unstable"}:
                by_kind.setdefault(kind, []).extend(rows[kind])
    return by_kind
