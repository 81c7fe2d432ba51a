"""Loading and unloading. Each feature is a context manager, so unloading undoes exactly what loading did."""

from contextlib import ExitStack
from importlib import import_module
from weakref import WeakKeyDictionary

from IPython.core.interactiveshell import InteractiveShell

from torchdebug.notebook.settings import TorchDebug

_loaded: WeakKeyDictionary[InteractiveShell, ExitStack] = WeakKeyDictionary()


def load(shell: InteractiveShell) -> None:
    unload(shell)
    with ExitStack() as stack:
        settings = TorchDebug(parent=shell)
        shell.configurables.append(settings)
        stack.callback(shell.configurables.remove, settings)
        for name in ("tracebacks", "release", "train_magic", "memory_magic", "debug_magic"):
            try:
                feature = import_module(f"torchdebug.notebook.{name}")
            except ModuleNotFoundError as error:
                if error.name != f"torchdebug.notebook.{name}":
                    raise
                continue
            stack.enter_context(feature.installed(shell, settings))
        _loaded[shell] = stack.pop_all()


def unload(shell: InteractiveShell) -> None:
    if stack := _loaded.pop(shell, None):
        stack.close()
