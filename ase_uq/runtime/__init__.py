"""Compiling, threads, interrupts, devices and optional packages."""
