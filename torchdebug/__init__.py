"""A debugger for PyTorch training. In IPython, start with `%load_ext torchdebug`.

The names in `__all__` are the public interface; everything else may change. They are imported on first
use, so that loading the extension imports neither torch nor matplotlib.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from torchdebug import debug, snapshots
    from torchdebug.comparing.compare import diff
    from torchdebug.errors.explain import explain
    from torchdebug.errors.uncaught import install, uninstall
    from torchdebug.layer_table import layers
    from torchdebug.memory.allocator import configure_allocator
    from torchdebug.memory.report import memory_report
    from torchdebug.memory.reset import reset_caches
    from torchdebug.recompute.scope import gradient_checkpoint_scope
    from torchdebug.script import TrainingRun
    from torchdebug.shell.debug_shell import debug_shell
    from torchdebug.shell.namespace import Namespace
    from torchdebug.shell.post_mortem import post_mortem
    from torchdebug.training.pausing.paused import paused

__all__ = [
    "Namespace",
    "TrainingRun",
    "configure_allocator",
    "debug",
    "debug_shell",
    "diff",
    "explain",
    "gradient_checkpoint_scope",
    "install",
    "layers",
    "memory_report",
    "paused",
    "post_mortem",
    "reset_caches",
    "snapshots",
    "uninstall",
]

_HOMES = {
    "Namespace": "shell.namespace",
    "TrainingRun": "script",
    "configure_allocator": "memory.allocator",
    "debug_shell": "shell.debug_shell",
    "diff": "comparing.compare",
    "explain": "errors.explain",
    "gradient_checkpoint_scope": "recompute.scope",
    "install": "errors.uncaught",
    "layers": "layer_table",
    "memory_report": "memory.report",
    "paused": "training.pausing.paused",
    "post_mortem": "shell.post_mortem",
    "reset_caches": "memory.reset",
    "uninstall": "errors.uncaught",
}


if not TYPE_CHECKING:  # A type checker would take any misspelt name for one of these.

    def __getattr__(name: str) -> Any:
        if name in ("debug", "snapshots"):
            return import_module(f"torchdebug.{name}")
        if name in _HOMES:
            return getattr(import_module(f"torchdebug.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'torchdebug' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: "InteractiveShell") -> None:
    from torchdebug.notebook import extension

    extension.load(shell)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    from torchdebug.notebook import extension

    extension.unload(shell)
