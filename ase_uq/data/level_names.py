"""One name for each level of theory, whichever code or person has spelled it.

The readers in ``codes/`` describe a run by a `Level`, which becomes keys of the frame's ``info``.
``theory.py`` compares those keys, to refuse data that mix levels.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

HUBBARD = "hubbard_u"
"""The key of ``info`` that holds U - J in eV, as in ``"Fe:5.3 Ni:6.2"``, or ``"none"``."""
FORMER = "former_xc_functional"
"""The key of ``info`` for the shorter name under which earlier releases stored this level."""
READ_KEYS = ("xc_functional", "basis", "dispersion_scheme", HUBBARD, FORMER)
"""The keys of ``info`` by which the readers of codes state a level."""

_OTHER_SPELLINGS = {
    "LDA": "CA, PZ, PZ-LDA, PW-LDA, PADE, SLA PZ NOGX NOGC, Local Density Approximation",
    "PBE": "PE, PBEPBE, SLA PW PBX PBC, SLA PW PBE PBE, Perdew Burke Ernzerhof, "
    "GGA_X_PBE GGA_C_PBE",
    "PBEsol": "PS, SLA PW PSX PSC, PBE for solids (2008), GGA_X_PBE_SOL GGA_C_PBE_SOL",
    "RPBE": "RP, Revised Perdew Burke Ernzerhof",
    "revPBE": "RE",
    "PW91": "91, PW91PW91, PW91_GGA, SLA PW GGX GGC, Perdew Wang (1991)",
    "AM05": "AM",
    "BLYP": "BECKE88 LYP, SLA LYP B88 BLYP",
    "BP86": "BP, B-P, BECKE88 P86C",
    "TPSS": "TPSSTPSS, MGGA_X_TPSS MGGA_C_TPSS",
    "SCAN": "MGGA_X_SCAN MGGA_C_SCAN, XC-000I-000I-000I-000I-263L-267L",
    "RSCAN": "MGGA_X_RSCAN MGGA_C_RSCAN, XC-000I-000I-000I-000I-493L-494L",
    "R2SCAN": "MGGA_X_R2SCAN MGGA_C_R2SCAN, XC-000I-000I-000I-000I-497L-498L",
    "PBE0": "PBE1PBE, hybrid PBE0",
    "HSE06": "HSE, HSEH1PBE, hybrid HSE06",
    "B3LYP": "B+HF-LYP, hybrid B3LYP, HYB_GGA_XC_B3LYP",
    "HF": "RHF, UHF, ROHF, Hartree-Fock",
    "optB88-vdW": "vdW-DF-obk8",
    "optB86b-vdW": "vdW-DF-ob86",
    "rev-vdW-DF2": "vdW-DF2-b86r",
}
"""For each usual name, what various codes print for it, separated by commas."""
_MODEL_POTENTIALS = re.compile(
    r"(?<![A-Z])(L?MBJ|BJ(06)?|TB09|RPP09|LB94|GLLB\w*)(?![A-Z])|-208L", re.I
)
"""Exchange-correlation potentials, such as modified Becke-Johnson, that have no energy."""
_SCREENED_HYBRIDS = {
    ("PBE", 0.0): "PBE0",
    ("PBE", 0.2): "HSE06",
    ("PBE", 0.3): "HSE03",
    ("PBEsol", 0.0): "PBEsol0",
    ("PBEsol", 0.2): "HSEsol",
}
"""The hybrids with a quarter of exact exchange, by their functional and their screening in 1/Å."""
_SAME_SCREENING = 0.02
"""1/Å. A screening this near to a whole tenth counts as that tenth, since codes give HSE06 values
from 0.2 to 0.208, and HSE03 from 0.283 to 0.3.
"""


def _without_punctuation(name: str) -> str:
    return re.sub(r"[-_+ ]", "", name).casefold()


_USUAL_NAMES = {
    _without_punctuation(spelling): name
    for name, others in _OTHER_SPELLINGS.items()
    for spelling in (name, *others.split(", "))
}


def usual_name(method: str) -> str:
    """Return the name by which a functional is best known. An unknown one keeps its spelling.

    >>> usual_name("SLA  PW   PBX  PBC"), usual_name("r2scan"), usual_name("M06-2X")
    ('PBE', 'R2SCAN', 'M06-2X')
    """
    return _USUAL_NAMES.get(_without_punctuation(method), " ".join(method.split()))


@lru_cache(maxsize=1024)
def comparable(name: str) -> str:
    """Return a form in which two spellings of one functional or basis set are equal.

    >>> comparable("6-31+G*") == comparable("6-31+g(d)") != comparable("6-31G*")
    True
    """
    method, plus, additions = usual_name(name).partition("+")
    name = (usual_name(method) + plus + additions).casefold()
    return name.replace("g**", "g(d,p)").replace("g*", "g(d)").replace("-", "")


def hybrid_name(functional: str, share: float, screening: float = 0.0) -> str:
    """Name a functional that has this ``share`` of exact exchange, with ``screening`` in 1/Å."""
    functional = usual_name(functional)
    tenth = round(screening, 1)
    screening = tenth if abs(screening - tenth) < _SAME_SCREENING else round(screening, 2)
    if share == 0.25 and (functional, screening) in _SCREENED_HYBRIDS:
        return _SCREENED_HYBRIDS[functional, screening]
    screened = f",screening {screening:g}" if screening else ""
    return f"{functional}+HF({share:g}{screened})"


@dataclass(frozen=True)
class Level:
    """What the output of a code states of its level of theory. Empty text states nothing."""

    method: str
    """The functional or the wave-function method, in any spelling."""
    basis: str = ""
    dispersion: str = ""
    """The scheme of an added correction, such as ``"D3(BJ)"``, or else ``"vdW"``."""
    hubbard: Iterable[tuple[str, float]] | None = ()
    """Elements with their U - J in eV. None means that there is a U, whose values are not known."""
    solvent: str = ""
    """The name or the permittivity of an implicit solvent."""

    @property
    def has_energy(self) -> bool:
        """Whether the method has an energy functional, which a model potential lacks."""
        return not _MODEL_POTENTIALS.search(self.method)

    def info(self) -> dict[str, str]:
        """Return the keys by which a frame states this level.

        >>> Level("pbe", dispersion="D3", hubbard=[("Fe", 5.3), ("O", 0)]).info()
        {'xc_functional': 'PBE+U+vdW', 'dispersion_scheme': 'D3', 'hubbard_u': 'Fe:5.3'}
        """
        if not self.method:
            return {}
        # An OUTCAR prints U to one decimal.
        values = sorted({f"{element}:{u:.1f}" for element, u in self.hubbard or () if u})
        parts = [usual_name(self.method)]
        if values or self.hubbard is None:
            parts.append("U")
        if self.dispersion:
            parts.append("vdW")
        if self.solvent:
            parts.append(f"solvent({self.solvent.lower()})")
        hubbard = " ".join(values) or "none"
        keys = {
            "xc_functional": "+".join(parts),
            "basis": self.basis,
            "dispersion_scheme": "" if self.dispersion == "vdW" else self.dispersion,
            HUBBARD: "" if self.hubbard is None else hubbard,
        }
        return {key: value for key, value in keys.items() if value}
