"""`crystal_properties`: a crystal's lattice, elastic constants, vacancy and surface energies.

Each property is a row of a `CrystalTable`. Without a reference calculator, a row is the model's
value with an error bar. With one, active learning adds reference calculations until the row is
within a tolerance of the reference's value. The properties themselves are defined in
`ase_uq.observables`.

The "oracle" makes the reference calculator. A job is one of its calculations, and a label is the
result.
"""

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
from ase_uq.errors import AseUqWarning, InputError, PulayWarning, TooManyAtomsError
from ase_uq.learning.run import digest
from ase_uq.learning.searching.flaws import pulay_note
from ase_uq.learning.searching.property import Property
from ase_uq.learning.storage.folder import RunFolder
from ase_uq.learning.storage.questions import default_folder
from ase_uq.learning.work import Callback, Start, Work
from ase_uq.observables import properties
from ase_uq.observables.crystal import Crystal, Terms, total
from ase_uq.observables.crystal_advice import advice
from ase_uq.observables.properties import Defect, Row
from ase_uq.reference.labelling import Labelling
from ase_uq.reference.oracles import Oracle
from ase_uq.runtime.sizes import check_sizes
from ase_uq.storage.files import PathLike
from ase_uq.uncertainty.estimate import Estimate, rounded

DEFAULT_FOLDER = "ase-uq-properties"
"""The run folder that keeps the labels, unless the user names another."""
CELL_AND_ENERGY_VALUES = 10
"""How many values `_ReferenceTable._relax_lattice` appends to the lattice parameters: the nine
components of the cell, and the energy per atom."""


@dataclass(frozen=True)
class CrystalTableSettings:
    """The choices in refining a table with reference calculations. All were set by hand."""

    default_max_labels: int = 100
    """The budget of reference calculations for all rows together."""
    degrees_per_angstrom: float = 50.0
    """A lattice angle's tolerance in degrees is this times a lattice length's tolerance in Å."""
    mesh_safety_factor: float = 1.5
    """The factor on the k-mesh error that is seen in the perfect crystal's energy. A few cells show
    only a part of what the k-mesh can do to an energy."""
    max_relaxations: int = 3
    """The most times that the lattice is refined. It is refined again, in the new conventional
    cell, whenever relaxing has changed the symmetry."""


SETTINGS = CrystalTableSettings()


class Tolerances(NamedTuple):
    """How close to the reference's value each kind of property must come."""

    lattice: float = 0.002
    """For lattice lengths, in Å."""
    elastic: float = 3.0
    """For elastic constants, in GPa."""
    vacancy: float = 0.02
    """For a vacancy's formation energy, in eV."""
    surface: float = 0.02
    """For surface energies, in J/m²."""


@dataclass(frozen=True)
class CrystalTable(Mapping[str, Estimate]):
    """A crystal's properties, as a mapping from the name of each row to its `Estimate`."""

    rows: dict[str, Estimate]
    formula: str
    space_group: str
    """That of the relaxed crystal, with its magnetic order. The rows are in this group's axes."""
    labels: int = 0
    """How many reference calculations were used, with those for rows that the wanted ones need."""
    directory: Path | None = None
    """The folder that holds the labels. It is None if the values are the model's."""
    caveats: Sequence[str] = ()
    """What is wrong with the crystal or the reference, as clauses that `notes` completes."""
    advice: str = ""
    """Without an oracle: which rows are too uncertain, and how many labels would settle them."""

    @property
    def notes(self) -> list[str]:
        """What a reader must know of the crystal and of the reference, in sentences."""
        notes = [f"Note that {caveat}." for caveat in self.caveats]
        if not self.directory:
            notes = [*_meaning_of_bars(self.rows), *notes, self.advice]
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
        lines = [f"  {name:<29}{format_estimate(estimate)}" for name, estimate in self.rows.items()]
        return "\n".join([f"{self.formula}, {self.space_group}", *lines, *self.notes])


def _meaning_of_bars(rows: Mapping[str, Estimate]) -> list[str]:
    """Say what share of the errors the model's bars cover, and for which rows nobody knows."""
    finite = {name: row for name, row in rows.items() if row.uncertainty < np.inf}
    unmeasured = [name for name, row in finite.items() if row.alpha is None]
    alphas = [row.alpha for row in finite.values() if row.alpha is not None]
    sentences = []
    if unmeasured:
        sentences.append(
            f"The bars of {'; '.join(unmeasured)} are rough guides: their coverage could not be "
            "measured on any data."
        )
    if alphas:
        each = "Each other bar" if unmeasured else "Each bar"
        sentences.append(f"{each} is an estimate, for {100 * (1 - alphas[0]):g}%.")
    return sentences


def format_estimate(estimate: Estimate) -> str:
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
        Write out the structures to label, through this writer of ASE. If the oracle is a DFT input,
        each job gets a folder that is ready to submit instead.
    results
        The reference results for those structures. ``reading`` goes to `read_dataset`.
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
    labelling = labelling.by_hand() if propose else labelling
    crystal = Crystal.of(atoms)
    labelling.check_covers(crystal.atoms)
    named = _checked_names(crystal, rows)
    formula = crystal.atoms.get_chemical_formula(empirical=True)
    if oracle is None and not propose and results is None:
        if any(value is not None for value in (tolerances, max_labels, directory, format)):
            raise InputError(
                "tolerances, max_labels, directory and format need an oracle, or propose"
            )
        _check_elements_are_known(calc, crystal.atoms)
        relaxed = crystal.at(crystal.relaxed(calc))
        wanted = named or properties.row_names(relaxed)
        found = dict(properties.with_bars(calc, relaxed, wanted, max_atoms, seed or 0))
        caveats = _warn_of_caveats(crystal, relaxed, found)
        selected = _selected_rows(found, named)
        to_do = advice(selected, len(relaxed.lattice_names), len(relaxed.elastic_names))
        return CrystalTable(selected, formula, relaxed.symbol, caveats=caveats, advice=to_do)

    folder = _run_folder(calc, crystal, labelling, directory)
    limits = _merged_with_stored_limits(folder, tolerances=tolerances, max_labels=max_labels)
    budget = limits.get("max_labels", SETTINGS.default_max_labels)
    check_sizes(max_labels=budget)
    tolerances = _checked_tolerances(limits.get("tolerances", Tolerances()))
    if results is not None and not folder.started:
        raise InputError(f"nothing has been proposed in {folder.path}")
    work = Work(folder, Start(calc, seed=seed), callback)
    work.need_model()
    with folder.open():
        folder.remember("properties", limits | {"crystal": digest([crystal.atoms])})
    if results is not None:
        work.add_labels(results, reading)
    # The labels of a later row may cast doubt on one that an earlier row has used, which is then
    # held back from use. So the table is computed again until a whole pass holds back no further
    # label.
    while True:
        held_back_before = set(work.store.held_back)
        table = _ReferenceTable(work, tolerances, budget, crystal)
        learned = table.learn_rows(named, on_row)
        if held_back_before.issuperset(work.store.held_back):
            break
    caveats = _warn_of_caveats(crystal, table.crystal, learned, table.pulay)
    selected = _selected_rows(table.with_mesh_errors(learned), named)
    symbol = table.crystal.symbol
    return CrystalTable(selected, formula, symbol, table.labels_used, folder.path, caveats)


def _check_elements_are_known(calc: UncertainCalculator, atoms: Atoms) -> None:
    """Refuse an element that the model has never seen, since its crystal may well collapse."""
    unknown = sorted(set(atoms.symbols[calc.results_of(atoms).bars.unseen]))
    if unknown:
        raise InputError(
            f"the model does not know {' or '.join(unknown)}, since it was never trained or "
            "calibrated on that. Give an oracle, or propose structures to label, to get the "
            "reference's values"
        )


def _merged_with_stored_limits(folder: RunFolder, **limits: Any) -> dict[str, Any]:
    """Return the limits that the folder remembers, updated by those that are not None."""
    given = {name: value for name, value in limits.items() if value is not None}
    return folder.section("properties") | given


@dataclass
class _ReferenceTable:
    """Refines the rows to the reference's values, on one shared budget of labels."""

    work: Work
    tolerances: Tolerances
    max_labels: int
    crystal: Crystal
    """The crystal whose symmetry the rows follow. It is replaced if relaxing changes that."""
    labels_used: int = 0
    pulay: float = 0.0
    """The reference's Pulay stress in eV/Å³, from the first row that shows one."""
    _relaxed: list[Atoms] = field(default_factory=list)
    """The relaxed crystal from each call of `_relax_lattice`."""
    _bulk_energies: list[float] = field(default_factory=list)
    """The perfect crystal's energy in eV per atom, in each cell that a row has used."""
    _surface_weights: dict[str, float] = field(default_factory=dict)
    """By how many J/m² each surface energy changes if that energy changes by 1 eV per atom."""

    def learn_rows(
        self,
        named: Collection[str] | None,
        on_row: Callable[[str, Estimate], None] | None,
    ) -> dict[str, Estimate]:
        """Return the lattice and the named rows, or all. Each goes to ``on_row`` once known."""
        learned = {}
        for name, estimate in self._rows(named):
            learned[name] = estimate
            if on_row:
                on_row(name, estimate)
        return learned

    def _rows(self, named: Collection[str] | None) -> Iterator[Row]:
        """Yield the lattice, which all else depends on, and then the wanted rows."""
        lattice, relaxed = self._settle_lattice()
        parameters = len(self.crystal.lattice_names)
        values = np.ravel(lattice.value)
        if len(values) > parameters:
            lattice = replace(
                lattice, value=values[:parameters], uncertainty=lattice.uncertainty[:parameters]
            )
        yield from properties.lattice_rows(self.crystal, lattice)
        if relaxed is None:
            return
        wanted = named or properties.row_names(relaxed)
        # The last of the values is the energy per atom.
        self._bulk_energies.append(values[-1])
        if properties.wants_elastic(relaxed, wanted):
            elastic = self._learn(relaxed.elastic, self.tolerances.elastic)
            yield from properties.elastic_rows(relaxed, elastic)
        for defect in properties.defects(relaxed, self.work.run.max_atoms):
            if defect.name in wanted:
                yield defect.name, self._learn_defect(defect)

    def _settle_lattice(self) -> tuple[Estimate, Crystal | None]:
        """Refine the lattice until relaxing keeps the symmetry of `crystal`.

        The result is the lattice, with the relaxed crystal if it has converged.
        """
        for _ in range(SETTINGS.max_relaxations):
            lattice = self._learn_lattice(self.crystal)
            if not lattice.converged:
                return lattice, None
            cell = np.ravel(lattice.value)[-CELL_AND_ENERGY_VALUES:-1]
            relaxed = self.crystal.at(self._relaxed_with_cell(cell))
            if relaxed.has_symmetry_of(self.crystal):
                return lattice, relaxed
            self.crystal = relaxed
            self._relaxed.clear()
        return _unknown_estimate("each relaxation changes the symmetry again"), None

    def _learn_lattice(self, crystal: Crystal) -> Estimate:
        """Refine the values of `_relax_lattice`. Only the lengths and angles have a tolerance."""
        is_angle = np.array([name not in "abc" for name in crystal.lattice_names])
        factors = np.where(is_angle, SETTINGS.degrees_per_angstrom, 1)
        factors = np.append(factors, np.full(CELL_AND_ENERGY_VALUES, np.inf))
        return self._learn(partial(self._relax_lattice, crystal), factors * self.tolerances.lattice)

    def _relaxed_with_cell(self, cell: np.ndarray) -> Atoms:
        """Return the relaxed crystal whose cell is nearest to these nine components, in Å.

        The search also relaxes the crystal with variants of the model. The cell that it reports
        identifies the relaxation that gave the result.
        """
        mismatches = [abs(atoms.cell.array.ravel() - cell).max() for atoms in self._relaxed]
        return self._relaxed[int(np.argmin(mismatches))]

    def with_mesh_errors(self, rows: Mapping[str, Estimate]) -> dict[str, Estimate]:
        """Return the rows, with a surface marked as not converged if its k-mesh error is too large.

        A slab cannot have the same k-mesh as its bulk. The size of that error shows in the perfect
        crystal, whose energy per atom should be the same in every cell.
        """
        checked = dict(rows)
        scatter = np.ptp(self._bulk_energies) if self._bulk_energies else 0.0
        for name, weight in self._surface_weights.items():
            bar = SETTINGS.mesh_safety_factor * weight * scatter
            if bar > self.tolerances.surface:
                reason = (
                    f"the perfect crystal's energy differs by {1e3 * scatter:.2g} meV an atom "
                    "between its cells, so the reference needs a denser k-mesh"
                )
                checked[name] = replace(rows[name], uncertainty=bar, reason=reason, converged=False)
        return checked

    def _learn_defect(self, defect: Defect) -> Estimate:
        """Refine a vacancy or surface energy, and keep what `with_mesh_errors` needs of it."""
        # The two further values of `_defect_values` need no tolerance.
        tolerances = [getattr(self.tolerances, defect.kind), np.inf, np.inf]
        try:
            found = self._learn(partial(_defect_values, defect.terms), tolerances, defect.unit)
        except TooManyAtomsError as error:
            return _unknown_estimate(str(error))
        if np.ndim(found.value) == 0:  # no values were found, as when the budget is spent
            return found
        value, bulk_energy, weight = found.value
        if found.converged:
            self._bulk_energies.append(bulk_energy)
            if defect.kind == "surface":
                self._surface_weights[defect.name] = weight
        return replace(found, value=value, uncertainty=found.uncertainty[0])

    def _relax_lattice(self, crystal: Crystal, calculator: Any) -> np.ndarray:
        """Return the free lengths and angles, the cell's components, and the energy per atom."""
        atoms = crystal.relaxed(calculator)
        self._relaxed.append(atoms.copy())
        energy = atoms.get_potential_energy() / len(atoms)
        return np.array([*crystal.lattice_of(atoms), *atoms.cell.array.ravel(), energy])

    def _learn(self, function: Callable[[Any], Any], tolerance: Any, unit: str = "") -> Estimate:
        """Label structures until ``function(calculator)`` is known within the tolerance."""
        labels_left = self.max_labels - self.labels_used
        if labels_left < 1:
            return _unknown_estimate("the label budget is spent")
        search = Property(self.work.run, function, tolerance, unit)
        # The table warns of Pulay stress once, so the rows need not.
        with warnings.catch_warnings(action="ignore", category=PulayWarning):
            found = self.work.search(labels_left, lambda _: search)
        self.labels_used += found.labels
        self.pulay = self.pulay or search.shown_pulay
        return found


def _defect_values(terms_for: Callable[[Any], Terms], calculator: Any) -> list[float]:
    """Return a defect's energy, and two values for the check of the k-mesh.

    The defect's energy is a weighted sum of total energies, the first of which is that of the
    perfect crystal. The two values are that crystal's energy in eV per atom, and the size of the
    derivative of the defect's energy with respect to it.
    """
    terms = terms_for(calculator)
    weight, perfect = terms[0]
    energy = calculator.get_potential_energy(perfect) / len(perfect)
    return [total(terms, calculator), energy, abs(weight) * len(perfect)]


def _warn_of_caveats(
    start: Crystal, crystal: Crystal, rows: Mapping[str, Estimate], pulay: float = 0.0
) -> list[str]:
    """Return what is wrong with the relaxed crystal or the reference, and warn of it."""
    note = pulay_note(pulay)
    caveats = [note] if note else []
    if not crystal.has_symmetry_of(start):
        caveats.append(
            f"relaxing changed the symmetry from {start.symbol}, with {len(start.atoms)} atoms in "
            f"the conventional cell, to {crystal.symbol}, with {len(crystal.atoms)}. All rows are "
            "those of the relaxed crystal, in its own axes"
        )
    elastic = [rows[name] for name in crystal.elastic_names if name in rows]
    is_known = len(elastic) == len(crystal.elastic_names) and elastic[0].converged is not False
    if is_known and not crystal.is_stable(np.array([row.value for row in elastic])):
        # Only the reference's rows say whether they have converged.
        source = "this model" if elastic[0].converged is None else "the reference"
        caveats.append(
            f"with {source} {properties.UNSTABLE}: some strain lowers its energy, so it would not "
            "stay in this structure, and its defect energies mean little"
        )
    for caveat in caveats:
        warnings.warn(caveat, AseUqWarning, stacklevel=3)
    return caveats


def _unknown_estimate(reason: str) -> Estimate:
    """Return the row of a property that could not be computed."""
    return Estimate(np.nan, np.inf, reason, labels=0, converged=False)


def _checked_names(crystal: Crystal, rows: Iterable[str] | None) -> list[str] | None:
    """Return the names in ``rows`` after checking them, or None if all rows are wanted."""
    if rows is None:
        return None
    names = properties.row_names(crystal)
    wanted = [rows] if isinstance(rows, str) else list(rows)
    unknown = [name for name in wanted if name not in names]
    if unknown or not wanted:
        raise InputError(f"rows must be among {', '.join(map(repr, names))}, and not {unknown}")
    return wanted


def _selected_rows(found: dict[str, Estimate], named: list[str] | None) -> dict[str, Estimate]:
    """Return the rows that the user has named, or else all that were found."""
    if named is None:
        return found
    cause = next((row.reason for row in found.values() if row.converged is False), None)
    lacking = f"the lattice comes first, and {cause}" if cause else "relaxing changed the symmetry"
    return {name: found.get(name, _unknown_estimate(lacking)) for name in named}


def _checked_tolerances(tolerances: Sequence[float]) -> Tolerances:
    if np.shape(tolerances) != (len(Tolerances._fields),) or not np.all(np.greater(tolerances, 0)):
        raise InputError(f"tolerances must be four numbers above zero, not {tolerances!r}")
    return Tolerances(*tolerances)


def _run_folder(
    calc: UncertainCalculator, crystal: Crystal, labelling: Labelling, directory: PathLike | None
) -> RunFolder:
    """Open ``directory``, or else the default folder for this crystal, model and oracle."""

    def is_related(folder: RunFolder) -> bool:
        same_model = folder.section("learner").get("model") == "#" + calc.potential.fingerprint
        return same_model and folder.section("properties").get("crystal") == digest([crystal.atoms])

    if directory is None:
        return default_folder(DEFAULT_FOLDER, labelling, is_related)
    return RunFolder(directory, labelling)
