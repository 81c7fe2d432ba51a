"""`torchdebug.diff`: where two models part ways, and why. It makes three calls.

1. `recording` calls the reference, and copies each layer's input and output to the host.
2. It calls the candidate too, for its order of calls and its output. `pairing` then matches the layers.
3. `forcing` calls the candidate again, and gives each paired layer the reference's input and output.

So in the third call no error outlives the layer that made it. An input that differs was spoilt since the last
paired layer, and an output that differs was spoilt by this one. `causes` looks for the reason.
"""
