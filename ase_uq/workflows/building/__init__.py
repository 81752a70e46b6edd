"""The parts of `build_potential`: its cells, its MD runs, its rounds of labels, and its report."""
