"""Loading and unloading. Each feature is a context manager, so unloading undoes exactly what loading did."""

import atexit
from contextlib import ExitStack
from functools import partial
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from torchdebug.notebook import debug_magic, memory_magic, release, tracebacks, train_magic
from torchdebug.notebook.settings import TorchDebug

_loaded: dict[InteractiveShell, ExitStack] = {}


def load(shell: InteractiveShell) -> None:
    unload(shell)
    with ExitStack() as stack:
        settings = TorchDebug(parent=shell)
        configurables: list[Any] = shell.configurables
        configurables.append(settings)
        stack.callback(configurables.remove, settings)
        for feature in (tracebacks, release, train_magic, memory_magic, debug_magic):
            stack.enter_context(feature.installed(shell, settings))
        # Left to the collector at exit, the features would clean up after their modules have gone.
        leave = atexit.register(partial(unload, shell))
        stack.callback(atexit.unregister, leave)
        _loaded[shell] = stack.pop_all()


def unload(shell: InteractiveShell) -> None:
    if stack := _loaded.pop(shell, None):
        stack.close()
