"""Measuring memory, finding who holds it, and getting it back."""
