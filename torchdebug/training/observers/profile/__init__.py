"""Finds out where the memory of a step goes, and from that what would fit.

`allocations` logs what the operators of a few steps allocate and free. `stretch` turns a log into bytes by
kind over time, `advice` finds what would lower the peak, and `profiler` chooses the steps and writes the
report.
"""
