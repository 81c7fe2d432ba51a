"""Finds a conversion whose result was thrown away, such as `images.to(device)` on a line of its own."""

import ast

import torch

from torchdebug._introspect.peek import is_a, peek, scope_of
from torchdebug._introspect.source import quoted, statements_of
from torchdebug._util.describe import is_tensor
from torchdebug.errors.failure import Failure
from torchdebug.errors.operands import shares_memory
from torchdebug.errors.variables import tensors_among

_CASTS = ("float", "double", "half", "bfloat16", "long", "type", "type_as")


def discarded_conversion(failure: Failure, tensor: torch.Tensor, aspect: str) -> str | None:
    """Return advice if a line above the failure changes the `aspect` ("device" or "dtype") of only a copy."""
    # The tensor at fault may have been computed from the model's input.
    inputs = tensors_among(failure.calls[0].arguments).values() if failure.calls else ()
    suspects = [tensor, *(each for each in inputs if getattr(each, aspect) == getattr(tensor, aspect))]
    for frame, place in failure.users_places():
        scope = scope_of(frame)
        if place.scope:
            for statement in statements_of(place.scope):
                if not isinstance(statement, ast.Expr) or statement.lineno >= frame.line:
                    continue
                for call in getattr(statement.value, "elts", [statement.value]):
                    match call:
                        case ast.Call(ast.Attribute(owner, method), arguments) if is_tensor(
                            value := peek(owner, scope)
                        ):
                            is_cast = method in _CASTS or any(
                                is_a(peek(each, scope), torch.dtype) for each in arguments
                            )
                            fits = (
                                is_cast
                                if aspect == "dtype"
                                else not is_cast and method in ("to", "cuda", "cpu")
                            )
                            if fits and any(shares_memory(value, each) for each in suspects):
                                return _advice(call, ast.unparse(owner))
    return None


def _advice(call: ast.expr, name: str) -> str:
    return (
        f"{quoted(call)} (line {call.lineno}) returns a new tensor, which is thrown away. "
        f"Assign it: `{name} = {ast.unparse(call)}`."
    )
