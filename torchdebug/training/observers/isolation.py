"""Running a check so that it can neither be seen by the user's step nor harm it."""

from collections.abc import Callable

from torchdebug._torch_private.dispatch import unobserved
from torchdebug._util.oom import out_of_memory
from torchdebug._util.text import plain_message
from torchdebug.training.observers.readback import is_capturing
from torchdebug.training.state.decisions import DecisionLog


def survives(log: DecisionLog, name: str, action: Callable[..., object], *args: object) -> bool:
    """Call `action` hidden from dispatch modes and autograd. Return False, with a note, if it is broken.

    Running out of memory only loses this one look.
    """
    try:
        if not is_capturing():
            with unobserved():
                action(*args)
    except Exception as error:
        if not out_of_memory(error):
            reason = plain_message(error).partition("\n")[0]
            log.note(f"{name} failed and was dropped ({type(error).__name__}: {reason}).")
            return False
    return True
