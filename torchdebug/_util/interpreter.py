"""Looking at a running program without changing what it keeps alive. Needs no torch."""

import gc
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from inspect import CO_OPTIMIZED
from types import CodeType, FrameType
from typing import Any

LOCALS_ARE_A_COPY = sys.version_info < (3, 13)

_REFERENCES_TO_AN_UNUSED_COPY = 3  # The frame's, our variable's, and the argument of getrefcount.
PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

_ROOTS = (PACKAGE, sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_INSTALLED = frozenset({"site-packages", "dist-packages"})


def is_function(code: CodeType) -> bool:
    """Return whether `code` belongs to a function, and not to a module, a cell or a class body."""
    return bool(code.co_flags & CO_OPTIMIZED)


def short_name(code: CodeType) -> str:
    """`Net.forward`, without the functions that it was defined in."""
    return code.co_qualname.rpartition("<locals>.")[2]


def own_variables(frame: FrameType) -> set[str]:
    """The names that are local to a function's frame, whether or not they are bound yet."""
    code = frame.f_code
    return {*code.co_varnames, *code.co_cellvars, *code.co_freevars} if is_function(code) else set()


def read_locals(frame: FrameType) -> dict[str, Any]:
    """A copy of the frame's variables, which the frame does not keep."""
    variables = dict(frame.f_locals)
    drop_copied_locals(frame)
    return variables


def locals_of(frame: FrameType) -> Mapping[str, Any]:
    """Return a frame's variables: a copy for a function, and the live mapping for a module or a cell."""
    return read_locals(frame) if is_function(frame.f_code) else frame.f_locals


def drop_copied_locals(frame: FrameType) -> None:
    """Empty the copy that reading `f_locals` leaves on a frame before Python 3.13, as it pins tensors."""
    # Under a debugger Python writes the copy back, which would unbind the variables.
    if LOCALS_ARE_A_COPY and frame.f_trace is None:
        copy = frame.f_locals
        if sys.getrefcount(copy) <= _REFERENCES_TO_AN_UNUSED_COPY:  # Else the function has it as `locals()`.
            for name in own_variables(frame):
                copy.pop(name, None)


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@lru_cache(maxsize=4096)
def is_library_file(path: str) -> bool:
    return path.startswith(_ROOTS) or not _INSTALLED.isdisjoint(path.split(os.sep))
