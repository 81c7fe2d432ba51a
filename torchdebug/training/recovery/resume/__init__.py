"""Survives running out of memory in any loop, by freeing memory and repeating the one operator that failed.

Nothing unwinds, so the user's code runs once. `mode` catches the error, `room` frees memory, `storages`
chooses what moves to the host, `handlers` looks for code that wants the error, and `resumer` switches it all
on and off.
"""
