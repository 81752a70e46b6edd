"""``python -m ase_uq`` is the ``ase-uq`` command."""

from ase_uq.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
