"""Choosing among many candidates, with few labels and a known share of false picks."""
