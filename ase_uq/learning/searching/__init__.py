"""Finding minima, saddle points and derived properties with few reference calls.

Each search moves on a Gaussian process that is fitted to its labels (`surrogate`), and asks the
reference for one more label wherever that leads. `relaxation`, `band` and `property` are the three
searches, and `search` is their common base.
"""
