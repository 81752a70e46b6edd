"""Safe file handling: atomic writes, locks, trajectories and archives of named arrays."""
