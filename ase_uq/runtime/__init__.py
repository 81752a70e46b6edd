"""Compiling, threads, devices and optional packages."""
