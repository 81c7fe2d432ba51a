"""Reading and writing the variables of a mapping, dataclass, named tuple or frame."""

import ctypes
import re
from collections.abc import Mapping
from types import FrameType
from typing import Any

from torchdebug._introspect.values import fields_of, type_name
from torchdebug._util.interpreter import LOCALS_ARE_A_COPY, drop_copied_locals, own_variables, read_locals

_IPYTHONS = re.compile(r"_{1,3}|_i{1,3}|_i?\d+|_[iod]h|_exit_code|In|Out|exit|quit|open|get_ipython")


def read(source: object) -> dict[Any, Any]:
    """A copy of the variables of `source`, without those that IPython or torchdebug put there."""
    if isinstance(source, FrameType):
        variables = read_locals(source)
    elif (fields := fields_of(source)) is not None:
        variables = fields
    elif isinstance(source, Mapping):
        variables = dict(source.items())
    else:
        raise TypeError(
            f"expected a mapping, a dataclass instance, a named tuple or a frame, not {type_name(source)}; "
            "for another object's attributes, pass vars() of it"
        )
    in_ipython = "_oh" in variables and "_ih" in variables

    def is_hidden(name: str) -> bool:
        return name.startswith("_torchdebug") or (in_ipython and bool(_IPYTHONS.fullmatch(name)))

    return {name: value for name, value in variables.items() if type(name) is not str or not is_hidden(name)}


def assign(source: Any, name: str, value: object) -> None:
    """Set a variable of `source`. Raises TypeError or AttributeError if it cannot be changed."""
    if isinstance(source, FrameType):
        source.f_locals[name] = value
        if LOCALS_ARE_A_COPY:
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(source), ctypes.c_int(0))
            drop_copied_locals(source)
    elif fields_of(source) is not None:
        setattr(source, name, value)
    else:
        source[name] = value


def delete(source: Any, name: str) -> None:
    if not isinstance(source, FrameType):
        del source[name]
    elif name in own_variables(source):  # Python cannot unbind it from outside; this still frees the value.
        assign(source, name, None)
    else:
        del source.f_locals[name]
