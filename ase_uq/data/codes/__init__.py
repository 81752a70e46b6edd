"""The output of simulation codes. ASE parses; each module mends just what ASE misreads."""
