"""How the code runs: compiling, threads, Ctrl-C, devices, optional packages and size limits."""
