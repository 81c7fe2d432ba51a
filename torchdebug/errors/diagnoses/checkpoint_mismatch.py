"""A function under torch.utils.checkpoint that does something else when it is run again."""

import ast
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from torchdebug._introspect.module_paths import ROOT, forward_code, modules_in
from torchdebug._introspect.source import definition_of, statements_of, targets_of
from torchdebug._torch_private.frames import checkpointed_function
from torchdebug._torch_private.module_calls import is_module
from torchdebug._util.text import listed
from torchdebug.errors.failure import Failure
from torchdebug.errors.findings import Location
from torchdebug.errors.nodes import Nearby

_UNSAVED_GENERATORS = ("random.", "np.random.", "numpy.random.")
_MOST_MODULES = 200


def diagnose(failure: Failure) -> Iterator[str | Location]:
    if type(failure.error).__name__ != "CheckpointError":
        return
    functions = (checkpointed_function(frame.live) for frame in failure.frames)
    function: Any = next((each for each in functions if each is not None), None)
    while type(function) is partial:
        function = function.func
    module = function.__self__ if type(function) is MethodType else function
    homes = (Nearby(model, path) for model, path, part in failure.variables.modules if part is module)
    if home := next(homes, None):
        yield home.location("")
    path = home.path or ROOT if home else None
    code = function.__code__ if type(function) in (FunctionType, MethodType) else None
    name = path or (f"`{code.co_name}`" if code else "function")
    yield (
        f"The checkpointed {'module ' * bool(path)}{name} did something else when backward ran it again. "
        "It must take the same branches and make the same shapes both times."
    )
    parts = [(path or "", code)] if code else []
    if is_module(module):
        inside = list(modules_in(module))[:_MOST_MODULES]
        parts += [(".".join(filter(None, (path, inner))), forward_code(part)) for inner, part in inside]
    if suspects := list(dict.fromkeys(each for where, code in parts for each in _suspects(where, code))):
        yield f"What can differ between the two runs: {listed(suspects)}."


def _suspects(path: str, code: CodeType | None) -> Iterator[str]:
    """State that the code both reads and changes, and random numbers that a checkpoint does not replay."""
    definition = definition_of(code) if code else None
    if definition is None:
        return
    nodes = list(ast.walk(definition))
    read = {ast.unparse(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Load)}
    where = f" in {path}" if path else ""
    for statement in statements_of(definition):
        for target in targets_of(statement):
            if target.startswith("self.") and (target in read or isinstance(statement, ast.AugAssign)):
                yield f"`{target}`{where} (changed by each call)"
    for node in nodes:
        if isinstance(node, ast.Call) and (called := ast.unparse(node.func)).startswith(_UNSAVED_GENERATORS):
            yield f"`{called}`{where} (only torch's generators are replayed)"
