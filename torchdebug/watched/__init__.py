"""Calling a model in order to look inside it, and leaving everything as it was.

One mechanism serves a paused run's layers, the first NaN, `torchdebug.layers` and `torchdebug.diff`:

    with unchanged(model, inputs=args), without_graph(), watching(model, after=look):
        model(*args)

It runs the user's `forward`, so it happens only when the user asks.
"""
