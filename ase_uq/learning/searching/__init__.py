"""Finding minima and saddles with few reference calls."""
