"""The user's own names for the things that a finding speaks of."""

import inspect
from collections.abc import Iterator
from types import FrameType

from torch import nn
from torch.optim import Optimizer

from torchdebug._introspect.frames import Frame, is_top_level, is_users
from torchdebug._introspect.layer_names import Layer, ModelNames
from torchdebug._introspect.peek import attribute, is_a
from torchdebug._util.interpreter import is_function, locals_of, short_name
from torchdebug.training.state import RunState


class Names:
    """Looks up the user's variables. That is slow, so use it only once there is a finding to word."""

    def __init__(self, state: RunState) -> None:
        self._state = state

    def variables(self) -> list[tuple[str, object]]:
        """Return the variables of the user's running functions, innermost first, and then the globals."""
        scopes = [
            *(locals_of(frame) for frame in users_frames() if is_function(frame.f_code)),
            self._state.namespace,
        ]
        found = [pair for scope in scopes for pair in list(scope.items())]
        return [(name, value) for name, value in found if name != "self" and not name.startswith("_")]

    def module(self, module: nn.Module) -> str:
        """Return the module's name, such as `blocks.2` or `model.0`, in backticks."""
        return f"`{self._locate(module).name}`"

    def expression(self, module: nn.Module) -> str:
        """Return code that gives the module, such as `model.blocks[2]`."""
        return self._locate(module).expression

    def _locate(self, module: nn.Module) -> Layer:
        return ModelNames([*self.variables(), *self._state.models.named()]).locate(module)

    def optimizer(self, optimizer: Optimizer) -> str:
        """Return the variable that holds it, or a wrapper of it such as accelerate's; or else `optimizer`."""
        variables = self.variables()
        names = [name for name, value in variables if value is optimizer]
        names += [
            name
            for name, value in variables
            if is_a(value, Optimizer) and attribute(value, "optimizer") is optimizer
        ]
        return next(iter(names), "optimizer")


def users_frames() -> Iterator[FrameType]:
    """Yield the user's running frames, from the innermost out to the cell or script."""
    frame = inspect.currentframe()
    while frame is not None:
        if is_users(frame):
            yield frame
            if is_top_level(frame.f_code):
                return
        frame = frame.f_back


def users_place() -> Frame | None:
    return next((Frame(frame, frame.f_lineno, frame.f_lasti) for frame in users_frames()), None)


def line_of(place: Frame) -> str:
    """Return `line 7`, or `line 7, in train`."""
    if is_function(place.code):
        return f"line {place.line}, in `{short_name(place.code)}`"
    return f"line {place.line}"
