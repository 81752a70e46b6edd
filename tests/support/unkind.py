"""An oracle with the bad habits of real DFT, and results as a person hands them in.

    oracle = UnkindOracle(EMT, seed=SEED, force_noise=0.01, sort=True)   # only these habits
    oracle = UnkindOracle.drawn(SEED, EMT, far_off=0)                    # a random mix, but for one
    found = ActiveLearner(oracle=oracle).relax(atoms)

Hold what was found against ``oracle.plain()``. Workers import this module.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import CalculationFailed, Calculator, all_changes, compare_atoms
from ase.calculators.emt import EMT
from ase.calculators.mixing import Mixer
from ase.calculators.singlepoint import SinglePointCalculator
from ase.stress import full_3x3_to_voigt_6_stress, voigt_6_to_full_3x3_stress
from helpers import labelled
from scipy.spatial.transform import Rotation

FATES = "lasting_failure", "passing_failure", "unconverged", "far_off"
"""What may befall a job. It meets one at most, and the earlier comes first."""
UNCONVERGED_ERROR = 0.2
"""The deviation of an unconverged energy in eV, and of its forces in eV/Å."""
RANGES = {
    "energy_noise": (1e-5, 1e-3),
    "force_noise": (1e-4, 2e-3),
    "mesh_jump": (5e-4, 5e-3),
    "pulay": (0.1, 3.0),
    "lasting_failure": (0.02, 0.15),
    "passing_failure": (0.02, 0.15),
    "unconverged": (0.02, 0.15),
    "far_off": (0.02, 0.1),
    "sort": (0.5, 1.0),
    "wrap": (0.5, 1.0),
    "turn": (0.5, 1.0),
}
"""Each habit, and how strong it may be in a random mix."""
STATE_KEYS = "charge", "spin", "multiplicity"
"""All that a code's output keeps of a structure's ``info``."""


def _rng(*words):
    """Return a generator that depends on these words alone, in any process."""
    return np.random.default_rng(list(hashlib.sha256(" ".join(map(str, words)).encode()).digest()))


def _geometry_name(atoms):
    """Name a geometry to 1e-4 Å, so that a passage through a text file seldom changes the name."""
    lengths = np.vstack([atoms.positions, atoms.cell])
    steps = np.floor(1e4 * lengths + 1 / np.pi)  # no round number lies on the edge of a step
    numbers = np.concatenate([atoms.numbers, atoms.pbc, steps.ravel()]).astype("<i8")
    return hashlib.sha256(numbers.tobytes()).hexdigest()[:16]


@dataclass
class UnkindOracle:
    """Makes an `Unkind` calculator for each job. Every habit is off unless it is set.

    An answer depends on the seed and the geometry. Only a passing failure depends on earlier calls.
    Each habit has its own random numbers. A rate is a share of all structures, and True is 1.
    """

    inner: Callable[[], Calculator] = EMT
    """Makes the calculator that is wrapped."""
    seed: int = 0
    energy_noise: float = 0.0
    """The deviation of a structure's energy, in eV."""
    force_noise: float = 0.0
    """The deviation of each force component, in eV/Å."""
    mesh_jump: float = 0.0
    """The deviation among k-meshes of the energy, in eV an atom."""
    mesh_length: float = 30.0
    """A mesh has as many points along an axis as it takes cells to span this length in Å."""
    pulay: float = 0.0
    """GPa that are added to the diagonal of the stress, with no change of the energy."""
    lasting_failure: float = 0.0
    """The rate of structures that raise `CalculationFailed` at each call."""
    passing_failure: float = 0.0
    """The rate of those that do so at their first call only."""
    unconverged: float = 0.0
    """The rate of rough labels, after which the calculator's ``converged`` is false."""
    far_off: float = 0.0
    """The rate of energies that are off by ``far_off_by`` eV, with no sign of it."""
    far_off_by: float = 50.0
    sort: float = 0.0
    """The rate at which the calculator's ``atoms`` and results come back sorted by element."""
    wrap: float = 0.0
    """Likewise, wrapped into the cell."""
    turn: float = 0.0
    """Likewise, turned with their cell."""
    jobs: Mapping[int, str] = field(default_factory=dict)
    """One of `FATES` for the jobs with these numbers, whatever their structures are."""
    log: Path | None = None
    """Keeps the calls in a file. Without it, a copy in another process counts by itself."""
    _asked: list[str] = field(default_factory=list, init=False, repr=False, compare=False)

    def __post_init__(self):
        if unknown := set(self.jobs.values()) - set(FATES):
            raise ValueError(f"a job's fate must be among {FATES}, not {unknown}")
        if self.log is not None:
            self.log = Path(self.log).absolute()  # jobs run in other folders

    @classmethod
    def drawn(cls, seed, inner=EMT, **fixed):
        """Return an oracle that has each habit with even odds, but for those that are given."""
        rng = _rng(seed, "mix")
        habits = {}
        for habit, limits in RANGES.items():
            habits[habit] = float(np.exp(rng.uniform(*np.log(limits))) * rng.integers(2))
        habits["mesh_length"] = rng.uniform(20, 40)
        habits["far_off_by"] = float(rng.choice([-1, 1]) * rng.uniform(10, 100))
        return cls(inner, seed, **habits | fixed)

    def __call__(self):
        return Unkind(self)

    def plain(self):
        """Return the calculator that a result must agree with: it has only the Pulay stress."""
        return UnkindOracle(self.inner, pulay=self.pulay)()

    @property
    def asked(self):
        """A name for the geometry of each call so far, failed ones too."""
        if self.log is None:
            return list(self._asked)
        return self.log.read_text().split() if self.log.exists() else []

    @property
    def calls(self):
        return len(self.asked)

    def fate(self, atoms):
        """Return which of `FATES` the rates give this structure, or None. This is no call."""
        return next((fate for fate in FATES if self._befalls(fate, atoms)), None)

    def mesh(self, atoms):
        """Return the number of k-points along each axis."""
        points = np.ceil(self.mesh_length * atoms.cell.reciprocal().lengths() - 1e-9)
        return np.where(atoms.pbc, points, 1).astype(int).tolist()

    def _draws(self, habit, atoms):
        return _rng(self.seed, habit, _geometry_name(atoms))

    def _befalls(self, habit, atoms):
        return self._draws(habit, atoms).random() < getattr(self, habit)

    def _note_call(self, atoms):
        """Count a call, and return whether it is the first for this geometry."""
        name = _geometry_name(atoms)
        first = name not in self.asked
        if self.log is None:
            self._asked.append(name)
        else:
            with self.log.open("a") as stream:
                stream.write(f"{name}\n")
        return first


class Unkind(Calculator):
    """One calculator of an `UnkindOracle`. Its results belong to its own ``atoms``."""

    def __init__(self, oracle):
        super().__init__()
        self.oracle = oracle
        self.given = None
        self.converged = True
        # Held as in ASE's sums, so that a job's folder, charge and spin reach it.
        self.mixer = Mixer([oracle.inner()], [1.0])
        known = {"energy", "forces", "stress"}.intersection(self.mixer.implemented_properties)
        self.implemented_properties = [*sorted(known), "free_energy"]

    def check_state(self, atoms, tol=1e-15):
        """Compare with what was given, since ``self.atoms`` may be rearranged."""
        return compare_atoms(self.given, atoms, tol)

    def calculate(self, atoms=None, properties=None, system_changes=all_changes):
        oracle = self.oracle
        self.given = (self.given if atoms is None else atoms).copy()
        atoms = self.given
        job = Path(self.directory).name
        fate = (job.isdigit() and oracle.jobs.get(int(job))) or oracle.fate(atoms)
        first = oracle._note_call(atoms)
        if fate == "lasting_failure":
            raise CalculationFailed("the overlap matrix is not positive definite")
        if fate == "passing_failure" and first:
            raise CalculationFailed("a node went down")
        self.converged = fate != "unconverged"
        self.atoms, self.results = _rearranged(
            atoms,
            self._spoilt(atoms, self._exact(atoms), fate),
            oracle._draws("axes", atoms),
            **{habit: oracle._befalls(habit, atoms) for habit in ("sort", "wrap", "turn")},
        )

    def _exact(self, atoms):
        (inner,) = self.mixer.calcs
        inner.reset()  # an earlier wave function would leave its trace
        names = ["forces", "energy"]
        if "stress" in self.implemented_properties and atoms.pbc.all():
            names.insert(0, "stress")
        return {name: inner.get_property(name, atoms) for name in names}

    def _spoilt(self, atoms, exact, fate):
        oracle = self.oracle
        shape = (len(atoms), 3)
        energy = exact["energy"] + oracle._draws("energy", atoms).normal(0, oracle.energy_noise)
        forces = exact["forces"] + oracle._draws("forces", atoms).normal(
            0, oracle.force_noise, shape
        )
        if atoms.pbc.any():
            of_mesh = _rng(oracle.seed, "mesh", sorted(oracle.mesh(atoms)))
            energy += len(atoms) * of_mesh.normal(0, oracle.mesh_jump)
        if fate == "far_off":
            energy += oracle.far_off_by
        if fate == "unconverged":
            rough = oracle._draws("roughness", atoms)
            energy += abs(rough.normal(0, UNCONVERGED_ERROR))
            forces += rough.normal(0, UNCONVERGED_ERROR, shape)
        results = {"energy": energy, "free_energy": energy, "forces": forces}
        if "stress" in exact:
            results["stress"] = exact["stress"] + oracle.pulay * units.GPa * np.repeat([1, 0], 3)
        return results


def _rearranged(atoms, results, rng, sort, wrap, turn):
    """Return copies of the atoms and their results that say the same in another way."""
    atoms = atoms.copy()
    results = dict(results)
    if sort or turn:
        atoms.constraints = []  # they would name other atoms and directions
    if sort:
        order = np.argsort(atoms.get_chemical_symbols(), kind="stable")
        atoms = atoms[order]
        for name in results.keys() & {"forces", "energies", "charges", "magmoms"}:
            results[name] = results[name][order]
    if wrap:
        atoms.wrap()
    if turn:
        axes = Rotation.from_quat(rng.normal(size=4)).as_matrix()
        atoms.positions = atoms.positions @ axes
        atoms.cell = atoms.cell.array @ axes
        if atoms.has("momenta"):
            atoms.set_momenta(atoms.get_momenta() @ axes)
        for name in results.keys() & {"forces", "dipole"}:
            results[name] = results[name] @ axes
        if "stress" in results:
            tensor = voigt_6_to_full_3x3_stress(results["stress"])
            results["stress"] = full_3x3_to_voigt_6_stress(axes.T @ tensor @ axes)
    return atoms, results


def hand_in(
    results,
    seed=0,
    *,
    shuffle=True,
    sort=True,
    wrap=True,
    turn=True,
    digits=6,
    anonymous=True,
    late=0.25,
    repeated=0.25,
):
    """Return labelled structures as a person brings them: a list of one or two batches.

    The structures carry stored results, and are left as they are. Every habit is on unless it is
    turned off. ``digits`` are the decimals that are kept (two more of a stress), or None for all.
    An ``anonymous`` result has lost its ``job`` and other keys, but for its charge and spin.
    A share ``late`` comes in the second batch, and a share ``repeated`` comes once more in the
    last. Shares are rounded up, but one result at least is on time.
    """
    rng = _rng(seed, "hand-in")
    printed = []
    for given in results:
        atoms, labels = _rearranged(given, given.calc.results, rng, sort, wrap, turn)
        printed.append((_anonymous(atoms) if anonymous else atoms, labels))
    count = len(printed)
    delayed = rng.permutation(count)[: min(int(np.ceil(late * count)), count - 1)].tolist()
    batches = [[index for index in range(count) if index not in delayed]]
    batches += [sorted(delayed)] if delayed else []
    batches[-1] += rng.permutation(count)[: int(np.ceil(repeated * count))].tolist()
    orders = [rng.permutation(batch) if shuffle else batch for batch in batches]
    return [[_rounded(*printed[index], digits) for index in order] for order in orders]


def _anonymous(atoms):
    bare = Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc)
    bare.info = {key: atoms.info[key] for key in STATE_KEYS if key in atoms.info}
    for name in atoms.arrays.keys() & {"initial_charges", "initial_magmoms"}:
        bare.set_array(name, atoms.arrays[name])
    return bare


def _rounded(atoms, labels, digits):
    atoms = atoms.copy()
    if digits is not None:
        atoms.positions = atoms.positions.round(digits)
        atoms.cell = atoms.cell.array.round(digits)
        labels = {
            name: np.round(value, digits + 2 * (name == "stress")) for name, value in labels.items()
        }
    atoms.calc = SinglePointCalculator(atoms, **labels)
    return atoms


def results_of_waiting(folder, done, calculator=EMT):
    """Compute the structures that were written out and are not in the set ``done``, which grows."""
    results = []
    for path in sorted(set(Path(folder).glob("rounds/*/proposed/*")) - done):
        done.add(path)
        atoms = ase.io.read(path)
        results.append(labelled(atoms, calculator()))
    return results
