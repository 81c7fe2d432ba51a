"""Finds out where the memory of a step goes, and from that what would fit.

`profiler` chooses the steps. For each *stretch* of one (a forward with its backward, or an update),
`recording` runs a log of `allocations`, and `stretch` adds it up. `summary` writes the report from those,
and from a survey of the `holders` if memory was short.
"""
