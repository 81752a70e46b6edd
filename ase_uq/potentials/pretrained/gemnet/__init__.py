"""GemNet-OC (Gasteiger et al., arXiv:2204.02782), as fairchem-core 1.10.0 has it."""
