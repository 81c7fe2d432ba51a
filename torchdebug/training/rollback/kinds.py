"""How far the journal may go with an object of a given class."""

import argparse
import io
import sys
import types
from collections import UserDict, UserList
from dataclasses import is_dataclass
from enum import Enum, auto
from functools import lru_cache

from torchdebug.memory.scopes import is_library_file

_DATA_HOLDERS = (types.SimpleNamespace, argparse.Namespace, UserDict, UserList)
# Their attributes are plain training state: schedulers, GradScaler, accelerate's counters.
_TRAINING_STATE = ("torch.optim.", "torch.amp.", "accelerate.optimizer.", "accelerate.scheduler.")
_OUTPUT = frozenset({"torchdebug", "IPython", "ipykernel", "ipywidgets", "matplotlib", "rich", "wandb"})


class Kind(Enum):
    OWNED = auto()
    """The user's, or known to be plain data: all attributes are restored."""
    LIBRARY = auto()
    """It may stand for a file or a thread: only its counters are restored, and what it holds of the user's."""
    IGNORED = auto()


@lru_cache(maxsize=2048)
def kind_of(kind: type) -> Kind:
    home = f"{kind.__module__}."
    package = home.partition(".")[0]
    if package in _OUTPUT or issubclass(kind, io.IOBase | Enum):
        return Kind.IGNORED
    if is_users(kind.__module__) or issubclass(kind, _DATA_HOLDERS) or home.startswith(_TRAINING_STATE):
        return Kind.OWNED
    if package in sys.stdlib_module_names:
        return Kind.IGNORED
    return Kind.OWNED if is_dataclass(kind) else Kind.LIBRARY


@lru_cache(maxsize=2048)
def users_classes(kind: type) -> tuple[type, ...]:
    return tuple(base for base in kind.__mro__ if is_users(base.__module__))


@lru_cache(maxsize=2048)
def is_trainer(kind: type) -> bool:
    """Whether a library gives it a `fit` or `train` loop."""
    foreign = [base for base in kind.__mro__ if not is_users(base.__module__)]
    return any(callable(vars(base).get(name)) for base in foreign for name in ("fit", "train"))


@lru_cache(maxsize=2048)
def is_users(module_name: object) -> bool:
    if not isinstance(module_name, str):
        return False
    package = module_name.partition(".")[0]
    if package in ("torch", "torchdebug") or package in sys.builtin_module_names:
        return False
    filename = getattr(sys.modules.get(module_name) or sys.modules.get(package), "__file__", None)
    return module_name == "__main__" or not isinstance(filename, str) or not is_library_file(filename)
