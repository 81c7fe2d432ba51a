"""Patches torch while a run lasts, and turns what it sees into events, steps and epochs."""
