"""A function under torch.utils.checkpoint that does something else when it is run again."""

import ast
from collections.abc import Iterator
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType
from typing import Any

from torchdebug._introspect.module_paths import forward_code, modules_in
from torchdebug._introspect.source import definition_of, statements_of, targets_of
from torchdebug._torch_private.frames import checkpointed_function
from torchdebug._torch_private.module_calls import is_module
from torchdebug._util.text import listed
from torchdebug.errors.failure import Failure
from torchdebug.errors.trace_result import Location

_UNSAVED_GENERATORS = ("random.", "np.random.", "numpy.random.")
_MOST_MODULES = 200


def diagnose(failure: Failure) -> Iterator[str | Location]:
    """Explain a function under `torch.utils.checkpoint` that did something else when it was run again."""
    if type(failure.error).__name__ != "CheckpointError":
        return
    functions = (checkpointed_function(frame.live) for frame in failure.frames)
    function: Any = next((each for each in functions if each is not None), None)
    while type(function) is partial:
        function = function.func
    module = function.__self__ if type(function) is MethodType else function
    code = function.__code__ if type(function) in (FunctionType, MethodType) else None
    name = f"`{code.co_name}`" if code else "function"
    if layer := failure.variables.layer_of(module):
        yield Location.near(layer)
        name = f"module {layer}"
    yield (
        f"The checkpointed {name} did something else when backward ran it again. "
        "It must take the same branches and make the same shapes both times."
    )
    suspects = list(_unrepeatable(code, f" in {layer}" if layer else ""))
    if is_module(module):
        for _, part in islice(modules_in(module), _MOST_MODULES):
            inner = failure.variables.layer_of(part)
            suspects += _unrepeatable(forward_code(part), f" in {inner}" if inner else "")
    if suspects:
        yield f"What can differ between the two runs: {listed(list(dict.fromkeys(suspects)))}."


def _unrepeatable(code: CodeType | None, where: str) -> Iterator[str]:
    """State that the code both reads and changes, and random numbers that a checkpoint does not replay."""
    definition = definition_of(code) if code else None
    if definition is None:
        return
    nodes = list(ast.walk(definition))
    read = {ast.unparse(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Load)}
    for statement in statements_of(definition):
        for target in targets_of(statement):
            if target.startswith("self.") and (target in read or isinstance(statement, ast.AugAssign)):
                yield f"`{target}`{where} (changed by each call)"
    for node in nodes:
        if isinstance(node, ast.Call) and (called := ast.unparse(node.func)).startswith(_UNSAVED_GENERATORS):
            yield f"`{called}`{where} (only torch's generators are replayed)"
