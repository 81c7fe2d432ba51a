"""Findings: faults in training that raise no error. Each kind is a `Check` in a file of its own.

A false alarm is worse than a miss, so each file says which healthy programs look alike, and how they differ.
"""
