"""Keeping an older LAMMPS from writing past the end of one of its tables.

ML-IAP, LAMMPS's interface to machine-learned potentials, copies each atom's neighbours into a row
of ``MLIAPData::lmp_firstneigh``. In the version of 29 Aug 2024, that table is enlarged only when a
rank has more pairs than ever before. A rank that gains atoms but not pairs, as most soon do in MD,
then writes through rows that do not exist. LAMMPS offers no way to ask for more rows, so they are
added here, in its memory.
"""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

import numpy as np

from ase_uq.errors import MissingPackageError

FIXED_IN_VERSION = 20250722
"""The first version of LAMMPS that is known to enlarge the table by itself."""
FIXED_IN_RELEASE = "22 Jul 2025"
"""The same version, as LAMMPS prints it."""
SPARE_ROWS = 1000
"""Rows beyond twice the rank's atoms and ghosts, for atoms that enter a nearly empty rank."""


class _MLIAPDataLayout(ctypes.Structure):
    """The start of LAMMPS's C++ class ``MLIAPData`` in a 64-bit build.

    The members that are used have LAMMPS's names. Those between them are skipped as padding.
    """

    _fields_ = (
        ("_before_ntotal", ctypes.c_char * 0x140),
        ("ntotal", ctypes.c_int),
        ("nlistatoms", ctypes.c_int),
        ("nlocal", ctypes.c_int),
        ("_before_npairs", ctypes.c_char * 0x30),
        ("npairs", ctypes.c_int),
        ("_before_table", ctypes.c_char * 0x20),
        ("lmp_firstneigh", ctypes.POINTER(ctypes.c_size_t)),
    )


def add_spare_rows(data: Any) -> None:
    """Give the table of this ``MLIAPDataPy`` a row for each atom that the next step can bring.

    Those atoms are ghosts now. All rows share one buffer, since this pair style never reads them.
    """
    fields = _fields_of(data)
    if not fields.lmp_firstneigh:  # there has been no pair yet
        return
    first_row = fields.lmp_firstneigh[0]
    count = 2 * fields.ntotal + SPARE_ROWS
    table = _realloc()(fields.lmp_firstneigh, count * ctypes.sizeof(ctypes.c_size_t))
    if not table:
        raise MemoryError
    np.ctypeslib.as_array(table, (count,))[:] = first_row
    fields.lmp_firstneigh = table


def _fields_of(data: Any) -> _MLIAPDataLayout:
    """Return the C++ object that ``data`` points to. Any other layout is refused, not guessed."""
    header = object.__basicsize__
    if type(data).__basicsize__ == header + ctypes.sizeof(ctypes.c_void_p):
        fields = _MLIAPDataLayout.from_address(
            ctypes.c_size_t.from_address(id(data) + header).value
        )
        names = "ntotal", "nlistatoms", "nlocal", "npairs"
        if all(getattr(fields, name) == getattr(data, name) for name in names):
            return fields
    raise MissingPackageError(
        "this build of LAMMPS may corrupt its memory when a rank gains atoms; "
        f"use the version of {FIXED_IN_RELEASE} or a later one"
    )


@cache
def _realloc() -> Any:
    """Return the C library's ``realloc``, with which LAMMPS enlarges the table too."""
    realloc = ctypes.CDLL(None).realloc
    realloc.argtypes = ctypes.c_void_p, ctypes.c_size_t
    realloc.restype = ctypes.POINTER(ctypes.c_size_t)
    return realloc
