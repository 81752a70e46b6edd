"""`crystal_properties`: a crystal's table, with the model's bars or brought to the reference."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.reading import Source
from ase_uq.errors import AseUqWarning, InputError, PulayWarning
from ase_uq.learning.run import digest
from ase_uq.learning.searching.flaws import pulay_note
from ase_uq.learning.searching.property import Property
from ase_uq.learning.storage.folder import RunFolder
from ase_uq.learning.storage.questions import default_folder
from ase_uq.learning.work import Callback, Start, Work
from ase_uq.observables import properties
from ase_uq.observables.crystal import Crystal, Terms, total
from ase_uq.observables.properties import Defect, Row
from ase_uq.reference.labelling import Labelling
from ase_uq.reference.oracles import Oracle
from ase_uq.runtime.sizes import check_sizes
from ase_uq.storage.files import PathLike
from ase_uq.uncertainty.estimate import Estimate, rounded

FOLDER = "ase-uq-properties"
MAX_LABELS = 100
DEGREES = 50.0
"""The tolerance of an angle, for each Å of that of a length."""
MESH_CAUTION = 1.5
"""A few cells show only a part of what the k-mesh can do to an energy."""


class Tolerances(NamedTuple):
    """In Å, GPa, eV and J/m²."""

    lattice: float = 0.002
    elastic: float = 3.0
    vacancy: float = 0.02
    surface: float = 0.02


@dataclass(frozen=True)
class CrystalTable(Mapping[str, Estimate]):
    """A mapping from the name of each row to its `Estimate`."""

    rows: dict[str, Estimate]
    formula: str
    space_group: str
    labels: int = 0
    """The reference's calls, with those for rows that the wanted ones rest on."""
    directory: Path | None = None
    """It holds the labels, and is None if the values are the model's."""
    caveats: Sequence[str] = ()

    @property
    def notes(self) -> list[str]:
        """What a reader must know of the crystal and of the reference, in sentences."""
        notes = [f"Note that {caveat}." for caveat in self.caveats]
        if not self.directory:
            levels = {estimate.alpha for estimate in self.rows.values()}
            level = "These bars are rough guides, and their coverage has not been measured."
            alpha = None if None in levels else levels.pop()
            if alpha is not None:
                level = f"Each bar is an estimate, for {100 * (1 - alpha):g}%."
            notes.insert(0, level)
        return notes

    @property
    def converged(self) -> bool:
        """Whether the reference has confirmed every row."""
        return all(estimate.converged for estimate in self.rows.values())

    def __getitem__(self, name: str) -> Estimate:
        return self.rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __str__(self) -> str:
        lines = [f"  {name:<29}{in_words(estimate)}" for name, estimate in self.rows.items()]
        return "\n".join([f"{self.formula}, {self.space_group}", *lines, *self.notes])


def in_words(estimate: Estimate) -> str:
    """Return a row's value and bar, with the reason if it is not to be used."""
    text = f"{rounded(estimate.value, estimate.uncertainty)} {estimate.unit}"
    if estimate.converged is False:
        return f"{text}  (not converged: {estimate.reason})"
    return f"{text}  ({estimate.reason})" if estimate.uncertainty == np.inf else text


def crystal_properties(
    calc: UncertainCalculator,
    atoms: Atoms,
    *,
    oracle: Oracle | str | None = None,
    rows: Iterable[str] | None = None,
    tolerances: Sequence[float] | None = None,
    max_labels: int | None = None,
    max_atoms: int | None = None,
    directory: PathLike | None = None,
    executor: Executor | None = None,
    time_limit: float | None = None,
    seed: int | None = None,
    propose: bool = False,
    results: Source | None = None,
    format: str | None = None,
    write_options: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    on_row: Callable[[str, Estimate], None] | None = None,
    **reading: Any,
) -> CrystalTable:
    """Compute a crystal's lattice, elastic constants and moduli, vacancy and surface energies.

    Without an oracle, the values are the model's, with bars. With one, each is brought to the
    reference's value within a tolerance, and the same call resumes. A resume that leaves out
    ``tolerances``, ``max_labels``, ``max_atoms`` or ``format`` keeps the earlier ones.

    Parameters
    ----------
    atoms
        Any cell of the crystal. It is not changed.
    rows
        The names of the rows that are wanted, such as ``["a", "bulk modulus"]``. By default all.
    oracle, executor, time_limit, callback
        As for `ActiveLearner`.
    tolerances
        Those of the lattice, the elastic constants, the vacancy and the surfaces, in Å, GPa, eV and
        J/m² (0.002, 3, 0.02, 0.02).
    max_labels
        The budget of jobs for all rows together (100).
    max_atoms
        The most atoms of a job, and of the cell that holds the vacancy.
    directory
        Keeps the labels. The default is ``ase-uq-properties``, with a number for each other
        crystal, model or oracle.
    propose, format, write_options
        Without an oracle, write out the structures to label, through this writer of ASE.
    results
        Your own single points of those structures. ``reading`` goes to `read_dataset`.
    on_row
        Called with each row's name and estimate, as soon as the reference has given it.
    """
    if not isinstance(calc, UncertainCalculator):
        raise InputError(f"calc must be an UncertainCalculator, not {type(calc).__name__}")
    if not isinstance(atoms, Atoms):
        raise InputError(f"the crystal must be Atoms, not {type(atoms).__name__}")
    if results is None and reading:
        raise InputError(f"crystal_properties takes no {min(reading)}, unless it reads results")
    labelling = Labelling(oracle, executor, time_limit, max_atoms, format, write_options)
    crystal = Crystal.of(atoms)
    wanted = _wanted(crystal, rows)
    names = crystal.atoms.get_chemical_formula(empirical=True), crystal.symbol
    if oracle is None and not propose and results is None:
        if any(value is not None for value in (tolerances, max_labels, directory, format)):
            raise InputError(
                "tolerances, max_labels, directory and format need an oracle, or propose"
            )
        found = dict(properties.with_bars(calc, crystal, wanted, max_atoms, seed or 0))
        return CrystalTable(_only(found, rows, wanted), *names, caveats=_caveats(crystal, found))

    folder = _folder(calc, crystal, labelling, directory)
    given: dict[str, Any] = {"tolerances": tolerances, "max_labels": max_labels}
    limits = folder.section("properties") | {k: v for k, v in given.items() if v is not None}
    budget = limits.get("max_labels", MAX_LABELS)
    check_sizes(max_labels=budget)
    tolerances = _checked(limits.get("tolerances", Tolerances()))
    if results is not None and not folder.started:
        raise InputError(f"nothing has been proposed in {folder.path}")
    work = Work(folder, Start(calc, seed=seed), callback)
    work.need_model()
    with folder.open():
        folder.remember("properties", limits | {"crystal": digest([crystal.atoms])})
    if results is not None:
        work.add_labels(results, reading)
    while True:
        doubted = set(work.store.held_back)
        table = _LearnedTable(work, tolerances, budget)
        learned = {}
        for name, estimate in table.rows(crystal, wanted):
            learned[name] = estimate
            if on_row:
                on_row(name, estimate)
        # The labels of a later row may cast doubt on one that an earlier row has used.
        if doubted.issuperset(work.store.held_back):
            caveats = _caveats(crystal, learned, table.pulay)
            found = _only(table.held_against_the_mesh(learned), rows, wanted)
            return CrystalTable(found, *names, table.spent, folder.path, caveats)


@dataclass
class _LearnedTable:
    """Brings rows to the reference's values, on one budget."""

    work: Work
    tolerances: Tolerances
    max_labels: int
    spent: int = 0
    pulay: float = 0.0
    """The reference's Pulay stress in eV/Å³, as the first row that shows one has it."""
    _relaxed: list[Atoms] = field(default_factory=list)
    """The crystal, as each run of the lattice's function has left it."""
    _bulk_energies: list[float] = field(default_factory=list)
    """eV for an atom of the perfect crystal, in each cell that a row has used."""
    _surface_weights: dict[str, float] = field(default_factory=dict)
    """By how many J/m² each surface's row changes for one eV in that energy."""

    def rows(self, crystal: Crystal, wanted: Collection[str]) -> Iterator[Row]:
        """Yield the lattice, which all else rests on, and then the wanted rows."""
        is_angle = np.array([name not in "abc" for name in crystal.lattice_names])
        count = len(is_angle)
        limits = np.append(np.where(is_angle, DEGREES, 1), np.full(10, np.inf))
        lattice = self._learn(partial(self._lattice, crystal), limits * self.tolerances.lattice)
        values = np.ravel(lattice.value)
        if len(values) > count:
            lattice = replace(
                lattice, value=values[:count], uncertainty=lattice.uncertainty[:count]
            )
        yield from properties.lattice_rows(crystal, lattice)
        if not lattice.converged:
            return
        # The function also runs on variants of the model. The value tells the true run.
        misses = [abs(atoms.cell.array.ravel() - values[count:-1]).max() for atoms in self._relaxed]
        relaxed = crystal.at(self._relaxed[int(np.argmin(misses))])
        self._bulk_energies.append(values[-1])
        if properties.wants_elastic(crystal, wanted):
            elastic = self._learn(relaxed.elastic, self.tolerances.elastic)
            yield from properties.elastic_rows(relaxed, elastic)
        for defect in properties.defects(relaxed, self.work.run.max_atoms):
            if defect.name in wanted:
                yield defect.name, self._learn_defect(defect)

    def held_against_the_mesh(self, rows: Mapping[str, Estimate]) -> dict[str, Estimate]:
        """Return the rows, without "converged" on any surface that the k-mesh leaves open.

        A slab cannot have the mesh of its bulk. What that costs shows in the perfect crystal,
        whose energy for each atom should be the same in every cell.
        """
        checked = dict(rows)
        scatter = np.ptp(self._bulk_energies) if self._bulk_energies else 0.0
        for name, weight in self._surface_weights.items():
            bar = MESH_CAUTION * weight * scatter
            if bar > self.tolerances.surface:
                reason = (
                    f"the perfect crystal's energy differs by {1e3 * scatter:.2g} meV an atom "
                    "between its cells, so the reference needs a denser k-mesh"
                )
                checked[name] = replace(rows[name], uncertainty=bar, reason=reason, converged=False)
        return checked

    def _learn_defect(self, defect: Defect) -> Estimate:
        tolerances = [getattr(self.tolerances, defect.kind), np.inf, np.inf]
        found = self._learn(partial(_summed, defect.terms), tolerances, defect.unit)
        if not np.ndim(found.value):
            return found
        value, bulk_energy, weight = found.value
        if found.converged:
            self._bulk_energies.append(bulk_energy)
            if defect.kind == "surface":
                self._surface_weights[defect.name] = weight
        return replace(found, value=value, uncertainty=found.uncertainty[0])

    def _lattice(self, crystal: Crystal, calculator: Any) -> np.ndarray:
        """Return the free lengths and angles, the cell's nine numbers, and an atom's energy."""
        atoms = crystal.relaxed(calculator)
        self._relaxed.append(atoms.copy())
        energy = atoms.get_potential_energy() / len(atoms)
        return np.array([*crystal.lattice_of(atoms), *atoms.cell.array.ravel(), energy])

    def _learn(self, function: Callable[[Any], Any], tolerance: Any, unit: str = "") -> Estimate:
        room = self.max_labels - self.spent
        if room < 1:
            return _unknown("the label budget is spent")
        search = Property(self.work.run, function, tolerance, unit)
        # The table says it once, and not each row.
        with warnings.catch_warnings(action="ignore", category=PulayWarning):
            found = self.work.search(room, lambda _: search)
        self.spent += found.labels
        self.pulay = self.pulay or search.pulay
        return found


def _summed(terms_for: Callable[[Any], Terms], calculator: Any) -> list[float]:
    """Return a row's value, the energy of an atom of its perfect crystal, and that one's weight."""
    terms = terms_for(calculator)
    weight, perfect = terms[0]
    energy = calculator.get_potential_energy(perfect) / len(perfect)
    return [total(terms, calculator), energy, abs(weight) * len(perfect)]


def _caveats(crystal: Crystal, rows: Mapping[str, Estimate], pulay: float = 0.0) -> list[str]:
    """Return what is wrong with the crystal or the reference, and warn of it."""
    caveats = [pulay_note(pulay)] if pulay_note(pulay) else []
    elastic = [rows[name] for name in crystal.elastic_names if name in rows]
    is_known = len(elastic) == len(crystal.elastic_names) and elastic[0].converged is not False
    if is_known and not crystal.is_stable(np.array([row.value for row in elastic])):
        caveats.append(
            f"{properties.UNSTABLE}: some strain lowers its energy, so it would not stay in this "
            "structure, and its defect energies mean little"
        )
    for caveat in caveats:
        warnings.warn(caveat, AseUqWarning, stacklevel=3)
    return caveats


def _unknown(reason: str) -> Estimate:
    return Estimate(np.nan, np.inf, reason, labels=0, converged=False)


def _wanted(crystal: Crystal, rows: Iterable[str] | None) -> list[str]:
    names = properties.row_names(crystal)
    if rows is None:
        return names
    wanted = [rows] if isinstance(rows, str) else list(rows)
    unknown = [name for name in wanted if name not in names]
    if unknown or not wanted:
        raise InputError(f"rows must be among {', '.join(map(repr, names))}, and not {unknown}")
    return wanted


def _only(found: dict[str, Estimate], rows: object, wanted: list[str]) -> dict[str, Estimate]:
    """Return the rows that the user has named, or else all that were found."""
    if rows is None:
        return found
    cause = next((row.reason for row in found.values() if row.converged is False), None)
    lacking = f"the lattice comes first, and {cause}" if cause else "relaxing changed the symmetry"
    return {name: found.get(name, _unknown(lacking)) for name in wanted}


def _checked(tolerances: Sequence[float]) -> Tolerances:
    if np.shape(tolerances) != (len(Tolerances._fields),) or not np.all(np.greater(tolerances, 0)):
        raise InputError(f"tolerances must be four numbers above zero, not {tolerances!r}")
    return Tolerances(*tolerances)


def _folder(
    calc: UncertainCalculator, crystal: Crystal, labelling: Labelling, directory: PathLike | None
) -> RunFolder:
    def is_related(folder: RunFolder) -> bool:
        same_model = folder.section("learner").get("model") == "#" + calc.potential.fingerprint
        return same_model and folder.section("properties").get("crystal") == digest([crystal.atoms])

    if directory is None:
        return default_folder(FOLDER, labelling, is_related)
    return RunFolder(directory, labelling)
