"""The frames that autograd's engine and torch's checkpoint leave in a traceback."""

from collections.abc import Sequence
from types import FrameType
from typing import Any

from torchdebug._torch_private import goes_without, private_names

_BACKWARD = "Reading the frames of backward"
_RECOMPUTING = "Reading the frames of torch.utils.checkpoint"

private_names("torch.autograd.graph:_engine_run_backward", _BACKWARD, "t_outputs", "args")
private_names("torch.utils.checkpoint:_checkpoint_hook.__init__", _RECOMPUTING, "frame", "recompute_fn")
private_names("torch.utils.checkpoint:_checkpoint_without_reentrant_generator", _RECOMPUTING, "fn")


def backward_in(frame: FrameType) -> tuple[Sequence[Any], bool] | None:
    """If `frame` started the engine: the roots, and whether the graph was to be kept."""
    if (
        goes_without(_BACKWARD, "Without --trace, an error there is not placed in a module.")
        or frame.f_code.co_name != "_engine_run_backward"
        or frame.f_globals.get("__name__") != "torch.autograd.graph"
    ):
        return None
    options = frame.f_locals.get("args", ())
    return frame.f_locals.get("t_outputs", ()), len(options) < 2 or bool(options[1])


def checkpointed_function(frame: FrameType) -> object:
    """If `frame` is where torch.utils.checkpoint computes something again: what it calls to do so."""
    if frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        return None
    if goes_without(_RECOMPUTING, "The checkpointed function is not named."):
        return None
    recompute = getattr(frame.f_locals.get("frame"), "recompute_fn", None)
    if recompute is None:
        return None
    cells = dict(zip(recompute.__code__.co_freevars, recompute.__closure__ or (), strict=True))
    return cells["fn"].cell_contents if "fn" in cells else None
