"""`crystal_properties`: a crystal's table, with the model's bars or brought to the reference."""

from __future__ import annotations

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
from ase_uq.errors import InputError
from ase_uq.learning.run import digest
from ase_uq.learning.searching.property import Property
from ase_uq.learning.storage.folder import RunFolder
from ase_uq.learning.storage.questions import default_folder
from ase_uq.learning.work import Callback, Start, Work
from ase_uq.observables import properties
from ase_uq.observables.crystal import Crystal, Terms, total
from ase_uq.observables.properties import Row
from ase_uq.reference.labelling import Labelling
from ase_uq.reference.oracles import Oracle
from ase_uq.runtime.sizes import check_sizes
from ase_uq.storage.files import PathLike
from ase_uq.uncertainty.estimate import Estimate, rounded

FOLDER = "ase-uq-properties"
MAX_LABELS = 100
DEGREES = 50.0
"""The tolerance of an angle, for each Å of that of a length."""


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
        return "\n".join([f"{self.formula}, {self.space_group}", *lines])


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
        found = properties.with_bars(calc, crystal, wanted, max_atoms, seed or 0)
        return CrystalTable(_only(dict(found), rows, wanted), *names)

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
            return CrystalTable(_only(learned, rows, wanted), *names, table.spent, folder.path)


@dataclass
class _LearnedTable:
    """Brings rows to the reference's values, on one budget."""

    work: Work
    tolerances: Tolerances
    max_labels: int
    spent: int = 0
    _relaxed: list[Atoms] = field(default_factory=list)
    """The crystal, as each run of the lattice's function has left it."""

    def rows(self, crystal: Crystal, wanted: Collection[str]) -> Iterator[Row]:
        """Yield the lattice, which all else rests on, and then the wanted rows."""
        is_angle = np.array([name not in "abc" for name in crystal.lattice_names])
        count = len(is_angle)
        limits = np.append(np.where(is_angle, DEGREES, 1), np.full(9, np.inf))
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
        misses = [abs(atoms.cell.array.ravel() - values[count:]).max() for atoms in self._relaxed]
        relaxed = crystal.at(self._relaxed[int(np.argmin(misses))])
        if properties.wants_elastic(crystal, wanted):
            elastic = self._learn(relaxed.elastic, self.tolerances.elastic)
            yield from properties.elastic_rows(relaxed, elastic)
        for defect in properties.defects(relaxed, self.work.run.max_atoms):
            if defect.name in wanted:
                tolerance = getattr(self.tolerances, defect.kind)
                yield (
                    defect.name,
                    self._learn(partial(_summed, defect.terms), tolerance, defect.unit),
                )

    def _lattice(self, crystal: Crystal, calculator: Any) -> np.ndarray:
        """Return the free lengths and angles, and then the nine numbers of the relaxed cell."""
        atoms = crystal.relaxed(calculator)
        self._relaxed.append(atoms.copy())
        return np.append(crystal.lattice_of(atoms), atoms.cell.array)

    def _learn(self, function: Callable[[Any], Any], tolerance: Any, unit: str = "") -> Estimate:
        room = self.max_labels - self.spent
        if room < 1:
            return _unknown("the label budget is spent")
        found = self.work.search(room, Property, function, tolerance, unit)
        self.spent += found.labels
        return found


def _summed(terms: Callable[[Any], Terms], calculator: Any) -> float:
    return total(terms(calculator), calculator)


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
