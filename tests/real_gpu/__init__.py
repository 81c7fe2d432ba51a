"""`make test-gpu`: checks the CUDA claims on one real card, or as a dry run on the simulated one.

To add a case, write a function `check_*` in a file `cases/NN_*.py`. Files run in the order of their numbers
and functions in the order in which they stand, each in a process of its own. A case fails by raising, and
may return a dict of figures for the result file. Compare computed values with `support.assert_same`.

Cases may import only torch, transformers and torchdebug, and may download nothing.
"""
