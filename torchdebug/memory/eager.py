"""Lets the memory functions be called from inside compiled code."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar, cast

import torch

Result = TypeVar("Result")


def runs_eagerly(function: Callable[[], Result]) -> Callable[[], Result]:
    """Keep dynamo from tracing `function`, since it fails on a search through live objects.

    Decorating with `torch.compiler.disable` would do the same, but would import dynamo, which takes seconds.
    """

    @wraps(function)
    def wrapper() -> Result:
        if torch.compiler.is_dynamo_compiling():
            return cast(Result, torch.compiler.disable(function)())
        return function()

    return wrapper
