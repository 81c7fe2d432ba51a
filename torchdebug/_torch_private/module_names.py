"""The private modules of torch that we recognise by name, as in a traceback. Needs no torch."""

OPERATORS = "torch._ops"
COMPILER = "torch._dynamo"
COLLATION = "torch.utils.data._utils.collate"
DECORATORS = "torch.utils._contextlib"
"""Where `@torch.no_grad()` and its like call their function."""
