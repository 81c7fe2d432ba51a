"""Runs an observer's code so that the user's step can neither see it nor be harmed by it."""

from collections.abc import Callable

from torchdebug._torch_private.cuda import is_capturing
from torchdebug._torch_private.dispatch import unobserved
from torchdebug._util.oom import out_of_memory
from torchdebug._util.text import plain_message
from torchdebug.training.state.decisions import DecisionLog


def survives(log: DecisionLog, name: str, action: Callable[..., object], *args: object) -> bool:
    """Call `action` hidden from dispatch modes and autograd. Return whether to go on using it.

    An error is noted under `name` and gives False, unless it is for lack of memory, which may pass.
    """
    try:
        # Nothing may be read while a CUDA graph is being captured.
        if not is_capturing():
            with unobserved():
                action(*args)
    except Exception as error:
        if not out_of_memory(error):
            reason = plain_message(error).partition("\n")[0]
            log.note(f"{name} failed and was dropped ({type(error).__name__}: {reason}).")
            return False
    return True
