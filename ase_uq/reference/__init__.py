"""Reference calculations, such as DFT, and the store of their results (labels).

The "oracle" makes the reference's calculator, and a "job" is one single-point calculation with it.
Nothing here knows how the structures are chosen, or what is trained on them.
"""
