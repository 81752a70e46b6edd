"""Which rows of a model's table are too uncertain to use, and what the reference's would cost."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ase_uq.uncertainty.estimate import Estimate


@dataclass(frozen=True)
class AdviceSettings:
    """When a row is too uncertain, and about how many labels an oracle takes to settle it."""

    lattice_share: float = 0.01
    """A lattice parameter may be off by this share. Two good functionals differ by as much."""
    other_share: float = 0.2
    """Any other row may be off by this share of its value."""
    least_stiffness_share: float = 0.2
    """A small elastic constant is judged as if it had this share of the largest."""
    lattice_labels: int = 3
    """The labels for each lattice parameter, which all other rows need first."""
    labels_per_constant: int = 2
    """The labels for each elastic constant. They are settled together, and the moduli with them."""
    defect_labels: int = 4
    """The labels for a vacancy or a surface."""


ADVICE = AdviceSettings()


def advice(rows: Mapping[str, Estimate], lattice_count: int, elastic_count: int) -> str:
    """Return the advice on a table. Its crystal has so many lattice parameters and constants."""
    stiffest = max((abs(row.value) for row in rows.values() if row.unit == "GPa"), default=0)

    def is_too_uncertain(name: str, row: Estimate) -> bool:
        size = abs(row.value)
        if name.startswith("C"):
            size = max(size, ADVICE.least_stiffness_share * stiffest)
        share = ADVICE.lattice_share if row.unit in ("Å", "°") else ADVICE.other_share
        return not row.uncertainty <= share * size

    uncertain = {name: row for name, row in rows.items() if is_too_uncertain(name, row)}
    limits = f"{ADVICE.lattice_share:.0%} for the lattice, and {ADVICE.other_share:.0%} otherwise"
    if not uncertain:
        return f"Every bar is within {limits}."
    units = [row.unit for row in uncertain.values()]
    labels = ADVICE.lattice_labels * lattice_count
    if "GPa" in units:
        labels += ADVICE.labels_per_constant * elastic_count
    labels += ADVICE.defect_labels * sum(unit in ("eV", "J/m²") for unit in units)
    return (
        f"Too uncertain to use (over {limits}): {'; '.join(uncertain)}. With an oracle (--oracle), "
        f"about {labels} labels would settle {'them' if len(uncertain) > 1 else 'it'}."
    )
