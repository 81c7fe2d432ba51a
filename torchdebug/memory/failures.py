"""Failures whose frames pin memory that the user wants back, and letting go of those frames."""

import gc
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import FrameType
from typing import Any

from torchdebug._util.interpreter import LOCALS_ARE_A_COPY, is_function
from torchdebug._util.oom import chain, out_of_memory
from torchdebug.memory.scopes import RootSet, Tier, scopes_of
from torchdebug.reports.error import RunContext

_TRAINING_PACKAGES = ("torch.nn.", "torch.autograd.", "torch.optim.", "torch.utils.data.")
_SECONDS = 1.0


def should_release(error: BaseException) -> bool:
    """Whether `error` is, or comes from, running out of memory or an interrupt during training."""
    if "torch" not in sys.modules:
        return False
    return any(map(out_of_memory, _links(error))) or is_interrupted_training(error)


def is_interrupted_training(error: BaseException) -> bool:
    """Whether `error` is, or comes from, an interrupt during training."""
    links = list(_links(error))
    if "torch" not in sys.modules or not any(isinstance(link, KeyboardInterrupt) for link in links):
        return False
    return any(RunContext.of(link) or any(map(_is_training, _frames(link))) for link in links)


def held_only_by(
    errors: Sequence[BaseException], namespace: Mapping[str, Any], replaced: Collection[str]
) -> int | None:
    """Return the bytes that the errors' frames keep alive and no variable does, other than those `replaced`.

    Return None if the search takes too long.
    """
    from torchdebug.memory.census import Deadline
    from torchdebug.memory.holders import Attribution

    variables, *outputs = scopes_of(namespace)
    staying = {name: value for name, value in variables.variables.items() if name not in replaced}
    frames = RootSet({"the frames": list(errors)}, Tier.TRACEBACK)
    deadline = Deadline(_SECONDS)
    holdings = Attribution([replace(variables, variables=staying), *outputs, frames], deadline).holdings
    if deadline.was_hit:
        return None
    return sum(holding.sizes.total() for (who, _), holding in holdings.items() if who.tier is Tier.TRACEBACK)


def clear_frames(error: BaseException) -> None:
    """Drop the locals of every frame behind `error`, and then the frames, which keep closures alive."""
    for link in list(_links(error)):
        for frame in _frames(link):
            with suppress(RuntimeError):  # It is still running.
                frame.clear()
                if LOCALS_ARE_A_COPY and is_function(frame.f_code):
                    frame.f_locals.clear()  # A copy that was made for whoever showed the traceback.
        link.__traceback__ = None


def _links(error: BaseException) -> Iterator[BaseException]:
    """Yield the error, its causes and contexts, and the members of any group among them."""
    seen = set()
    pending = [error]
    while pending:
        for link in chain(pending.pop()):
            if id(link) not in seen:
                seen.add(id(link))
                yield link
                if isinstance(link, BaseExceptionGroup):
                    pending += link.exceptions


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _is_training(frame: FrameType) -> bool:
    """Guess whether `frame` is part of a training loop: it is torch's, calls backward or holds a model."""
    import torch

    if "backward" in frame.f_code.co_names:
        return True
    if f"{frame.f_globals.get('__name__')}.".startswith(_TRAINING_PACKAGES):
        return True
    kinds = (torch.nn.Module, torch.optim.Optimizer)
    return any(
        issubclass(type(value), kinds) or (type(value) is torch.Tensor and value.requires_grad)
        for value in gc.get_referents(frame)
    )
