"""Findings: faults in training that raise no error. Each kind is a `Check`, listed in `runner.KINDS`.

A false alarm is worse than a miss, so each check says which healthy programs look alike, and how they differ.
"""
