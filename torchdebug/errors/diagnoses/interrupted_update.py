"""What an optimizer's step that failed part way has left behind."""

from collections.abc import Iterator

import torch

from torchdebug._introspect.peek import attribute, entries, is_a
from torchdebug._torch_private.optimizer_frames import is_creating_state, is_updating, parameter_in
from torchdebug._util.describe import describe_tensor, is_tensor
from torchdebug.errors.failure import Failure


def diagnose(failure: Failure) -> Iterator[str]:
    frames = [frame for frame in failure.frames if frame.runs("torch.optim")]
    optimizer = next(
        (frame.receiver for frame in frames if is_a(frame.receiver, torch.optim.Optimizer)), None
    )
    if optimizer is None or failure.calls or failure.backward:  # The last two are in a closure.
        return
    step = f"{type(optimizer).__name__}.step"
    parameter = parameter_in(frames[-1].live)
    name = failure.variables.parameter_name(parameter)
    at = f"{name} ({describe_tensor(parameter)})" if name and is_tensor(parameter) else "a parameter"
    if any(is_updating(frame.live) for frame in frames):
        yield (
            f"{step} stopped part way{f', at {at}' * bool(name)}, so the update may be half applied, and "
            "running it again would apply that part twice. Reload the weights and the optimizer's state."
        )
    elif any(is_creating_state(frame.live) for frame in frames):
        state = next(
            (value for key, value in entries(attribute(optimizer, "state")) if key is parameter), None
        )
        left = "That state is left half built: make a new optimizer before you go on."
        left = left if state else "Nothing is left half built."
        yield f"{step} was creating its state for {at}. {left}"
