"""The frames that autograd's engine and torch's checkpoint leave in a traceback."""

from collections.abc import Sequence
from types import FrameType
from typing import Any


def backward_in(frame: FrameType) -> tuple[Sequence[Any], bool] | None:
    """If `frame` started the engine: the roots, and whether the graph was to be kept."""
    if (
        frame.f_code.co_name != "_engine_run_backward"
        or frame.f_globals.get("__name__") != "torch.autograd.graph"
    ):
        return None
    options = frame.f_locals.get("args", ())
    return frame.f_locals.get("t_outputs", ()), len(options) < 2 or bool(options[1])


def checkpointed_function(frame: FrameType) -> object:
    """If `frame` is where torch.utils.checkpoint computes something again: what it calls to do so."""
    if frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        return None
    recompute = getattr(frame.f_locals.get("frame"), "recompute_fn", None)
    if recompute is None:
        return None
    cells = dict(zip(recompute.__code__.co_freevars, recompute.__closure__ or (), strict=True))
    return cells["fn"].cell_contents if "fn" in cells else None
