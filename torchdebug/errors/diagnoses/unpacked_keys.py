"""A dictionary was unpacked like a tuple, as in `x, y = batch`, which gives its keys."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence

from torch.utils.data import DataLoader

from torchdebug._introspect.frames import Frame
from torchdebug._introspect.peek import attribute, entries, is_a, peek, scope_of
from torchdebug._introspect.source import definition_of, place_of, statements_of
from torchdebug._torch_private.module_calls import is_module
from torchdebug._util.text import listed
from torchdebug.errors.failure import Failure
from torchdebug.errors.operands import values_in
from torchdebug.errors.variables import tensors_among

_MOST_FRAMES = 8


def diagnose(failure: Failure) -> Iterator[str]:
    if sentence := cause_of(failure.message, failure.frames):
        yield sentence


def cause_of(message: str, frames: Sequence[Frame]) -> str | None:
    """Return the diagnosis. Such an error often has no frame of torch's, so this also decides on a report."""
    if "values to unpack" in message and frames:
        statement = place_of(frames[-1]).statement
        if statement and _unpacks_a_dict(statement, scope_of(frames[-1])):
            return (
                "The batch is a dictionary, and unpacking one gives its keys. Take its values by key instead."
            )
    elif re.search(r"\bstr\b", message):
        for frame in [frame for frame in frames if frame.library is None][-_MOST_FRAMES:]:
            block = place_of(frame).scope
            scope = scope_of(frame)
            if block:
                for statement in statements_of(block):
                    if statement.lineno <= frame.line and (sentence := _keys_bound_by(statement, scope)):
                        return sentence
    return None


def _keys_bound_by(statement: ast.stmt, scope: Mapping[str, object]) -> str | None:
    names = _unpacked_names(statement)
    keys = [scope.get(name) for name in names]
    if not keys or any(type(key) is not str for key in keys):
        return None
    match statement:
        case ast.Assign(_, ast.Call(function)) if is_module(peek(function, scope)):
            what = "the model's output"
            example = "output"
        case _ if _loader_in(statement, scope) is not None or _unpacks_a_dict(statement, scope):
            what = "the batch"
            example = "batch"
        case _:
            return None
    return (
        f"Line {statement.lineno} unpacks {what}, which is a dictionary, so it gives the keys "
        f"{listed(list(map(repr, keys)))}. Take the values by key: `{names[-1]} = {example}[{keys[-1]!r}]`."
    )


def _unpacked_names(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.For(ast.Tuple([_, ast.Tuple(parts)])):  # With `enumerate`.
            pass
        case ast.For(ast.Tuple(parts)) if "enumerate" not in ast.unparse(statement.iter):
            pass
        case ast.Assign([ast.Tuple(parts)]):
            pass
        case _:
            return []
    return list(map(ast.unparse, parts))


def _loader_in(statement: ast.stmt, scope: Mapping[str, object]) -> object:
    source = statement.iter if isinstance(statement, ast.For) else getattr(statement, "value", None)
    values = values_in([source], scope) if source else {}
    return next((value for value in values.values() if is_a(value, DataLoader)), None)


def _unpacks_a_dict(statement: ast.stmt, scope: Mapping[str, object]) -> bool:
    if not _unpacked_names(statement):
        return False
    if isinstance(statement, ast.Assign) and is_a(batch := peek(statement.value, scope), Mapping):
        return bool(tensors_among({"batch": batch}))
    loader = _loader_in(statement, scope)
    if getattr(attribute(loader, "collate_fn"), "__name__", "") != "default_collate":
        return False
    # The batch itself is gone, and the dataset must not be run again.
    dataset = attribute(loader, "dataset")
    code = getattr(attribute(dataset, "__getitem__"), "__code__", None)
    if definition := code and definition_of(code):
        return isinstance(getattr(definition.body[-1], "value", None), ast.Dict)
    return is_a(next(entries(dataset), (0, None))[1], dict)
