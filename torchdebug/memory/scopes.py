"""Where a search for holders starts: the user's variables, IPython's output cache and the last error."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from types import FrameType, MethodType
from typing import Any

from torchdebug._util.interpreter import is_function, is_library_file, read_locals


class Tier(IntEnum):
    """Shared memory is charged to the lowest tier, as dropping the others would not free it."""

    VARIABLE = 0
    OUTPUT = 1
    TRACEBACK = 2


@dataclass(frozen=True)
class RootSet:
    """A group of variables from which the search for tensors starts."""

    variables: dict[str, Any]
    tier: Tier = Tier.VARIABLE
    function: str = ""
    """The function whose locals these are."""
    barred: tuple[object, ...] = ()
    """Objects that lead to everything, such as the shell. The search does not enter them."""


def scopes_of(namespace: Mapping[str, Any]) -> list[RootSet]:
    """The variables of a namespace and, if it is IPython's, its output cache apart from them."""
    # A debug prompt's helpers lead to all of its variables.
    variables = {name: value for name, value in namespace.items() if not _is_prompt_helper(value)}
    outputs = variables.get("_oh")
    getter = variables.get("get_ipython")
    if type(outputs) is not dict or type(getter) is not MethodType:
        return [RootSet(variables, barred=(namespace,))]
    for name in output_aliases(variables, outputs):
        del variables[name]
    return [
        RootSet(variables, barred=(namespace, outputs, getter.__self__)),
        RootSet({f"Out[{number}]": value for number, value in outputs.items()}, Tier.OUTPUT),
    ]


def _is_prompt_helper(value: object) -> bool:
    return type.__repr__(type(value)).startswith("<class 'torchdebug.shell.")


def output_aliases(namespace: Mapping[str, Any], outputs: Mapping[int, Any]) -> list[str]:
    """Return the names, such as `_` and `_7`, that still refer to an entry of the output cache."""
    cached = set(map(id, outputs.values()))
    names = ["_", "__", "___", *(f"_{number}" for number in outputs)]
    return [name for name in names if name in namespace and id(namespace[name]) in cached]


def last_traceback() -> RootSet:
    kept = [getattr(sys, name, None) for name in ("last_exc", "last_value", "last_traceback")]
    return RootSet({"the last traceback": kept}, Tier.TRACEBACK)


def locals_of(frames: Iterable[FrameType]) -> list[RootSet]:
    """The locals of those frames that run a function of the user's."""
    return [
        RootSet(read_locals(frame), function=frame.f_code.co_name)
        for frame in frames
        if is_function(frame.f_code) and not is_library_file(frame.f_code.co_filename)
    ]
