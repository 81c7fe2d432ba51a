"""Loading and unloading. Each feature adds its own undoing to one `ExitStack`, which unloading closes."""

import atexit
from contextlib import ExitStack
from functools import partial
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from torchdebug.notebook import debug_magic, memory_magic, pause_magic, release, tracebacks, train_magic
from torchdebug.notebook.settings import TorchDebug

_loaded: dict[InteractiveShell, ExitStack] = {}


def load(shell: InteractiveShell) -> None:
    unload(shell)
    stack = _loaded[shell] = ExitStack()
    try:
        settings = TorchDebug(parent=shell)
        configurables: list[Any] = shell.configurables
        configurables.append(settings)
        stack.callback(configurables.remove, settings)
        tracebacks.install(shell, settings, stack)
        release.install(shell, settings, stack)
        train_magic.install(shell, settings, stack)
        for magic in (memory_magic, debug_magic, pause_magic):
            magic.install(shell, stack)
        # Left to the collector at exit, the features would clean up after their modules have gone.
        leave = atexit.register(partial(unload, shell))
        stack.callback(atexit.unregister, leave)
    except BaseException:
        unload(shell)
        raise


def unload(shell: InteractiveShell) -> None:
    if stack := _loaded.pop(shell, None):
        stack.close()
