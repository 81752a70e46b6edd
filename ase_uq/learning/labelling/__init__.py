"""Running the reference calculations."""
