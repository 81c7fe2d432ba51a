"""A module that calls itself without end."""

import ast
from collections import Counter
from collections.abc import Iterator

from torchdebug._introspect.source import place_of, quoted
from torchdebug.errors.failure import Failure

_FEWEST_TURNS = 20


def diagnose(failure: Failure) -> Iterator[str]:
    if not isinstance(failure.error, RecursionError) or not failure.calls:
        return
    [(key, turns)] = Counter(id(call.module) for call in failure.calls).most_common(1)
    if turns < _FEWEST_TURNS:
        return
    first, again, *_ = (call for call in failure.calls if id(call.module) == key)
    node = place_of(again.caller).node if again.caller else None
    through = f", through {quoted(node)}" if node else ""
    is_self_call = isinstance(node, ast.Call) and ast.unparse(node.func) == "self"
    yield (
        f"{failure.name_of(first)} is called again from inside its own call{through}, and never returns."
        + " Calling a module runs its `forward` and its hooks." * is_self_call
    )
