"""`torchdebug.diff`: where two models part ways, and why. It makes three calls.

1. `recording` calls the reference, and copies each layer's input and output to the host.
2. It calls the candidate too, for its order of calls and its output. `pairing` then matches the layers.
3. `forcing` calls the candidate again, and gives each paired layer the reference's input and output.

So in the third call no error outlives the layer that made it. If a layer's input differs, the fault lies
since the last paired layer, and `gaps` looks for it. If its output differs, `causes` looks in the layer.
"""
