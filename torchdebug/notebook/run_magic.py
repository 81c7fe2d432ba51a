"""Support for `%run` inside a training cell. `%run` catches its script's errors, so the run must be told."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from torchdebug._util.patching import wrapped
from torchdebug.notebook.cell import SIGNALS
from torchdebug.training.run import Run
from torchdebug.training.state.steps import Stop

_SCRIPT_RUNNERS = InteractiveShell.safe_execfile.__code__, InteractiveShell.safe_run_module.__code__


def watching_scripts(shell: InteractiveShell, run: Run) -> AbstractContextManager[None]:
    """Tell the run how a script ended. Errors are not raised again, as its variables would then be lost."""

    def showtraceback(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        error = sys.exception()
        if error is not None and _is_from_script(error):
            if isinstance(error, Stop):
                return
            if isinstance(error, SIGNALS):
                raise error
            run.error_caught(error)
        original(*args, **kwargs)

    return wrapped(shell, "showtraceback", showtraceback)


def _is_from_script(error: BaseException) -> bool:
    return error.__traceback__ is not None and error.__traceback__.tb_frame.f_code in _SCRIPT_RUNNERS
