"""How far a rollback may go with an object of a given class."""

import argparse
import io
import queue
import sys
import types
from collections import UserDict, UserList
from collections.abc import Mapping
from dataclasses import is_dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any, cast

from torchdebug._torch_private.training import batches_yielded
from torchdebug._util.libraries import is_library_file

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})

_DATA_HOLDERS = (types.SimpleNamespace, argparse.Namespace, UserDict, UserList)
# Their attributes are plain training state: schedulers, GradScaler, and accelerate's wrappers of them.
_TRAINING_STATE = (
    "torch.optim.",
    "torch.amp.",
    "torch.cuda.amp.",
    "accelerate.optimizer.",
    "accelerate.scheduler.",
    "accelerate.state.",
)
# The special methods through which a step does work. What `__init__` changes, it changed long ago.
_PROTOCOLS = frozenset(
    f"__{name}__" for name in ("call", "getitem", "setitem", "iter", "next", "enter", "exit", "iadd")
)
_OUTPUT = frozenset(
    {"torchdebug", "IPython", "ipykernel", "ipywidgets", "matplotlib", "rich"}
    | {"wandb", "tensorboard", "tensorboardX"}
)


class Kind(Enum):
    OWNED = auto()
    """The user's, or known to be plain data: all attributes are restored."""
    LIBRARY = auto()
    """It may stand for a file or a thread: its numbers are restored, and any other change is refused."""
    IGNORED = auto()


def kind_of(value: object) -> Kind:
    return _classify(cast(Any, type(value)))[0]


def is_trainer(value: object) -> bool:
    """Whether a library gives it a `fit` or `train` loop."""
    return _classify(cast(Any, type(value)))[1]


def users_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if is_users_module(base.__module__)]


@lru_cache(maxsize=2048)
def is_users_module(module_name: object) -> bool:
    if not isinstance(module_name, str):
        return False
    package = module_name.partition(".")[0]
    if package in ("torch", "torchdebug") or package in sys.stdlib_module_names:
        return False
    filename = getattr(sys.modules.get(module_name) or sys.modules.get(package), "__file__", None)
    return module_name == "__main__" or not isinstance(filename, str) or not is_library_file(filename)


def attributes_of(value: object) -> dict[str, Any]:
    """Past any `__getattr__` or property."""
    try:
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        members = (pair for base in users_classes(type(value)) for pair in vars(base).items())
        slots = [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
        return {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return attributes


def without_specials(members: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in members.items() if name in _PROTOCOLS or name[:2] != "__"}


def is_consumable(value: Any, depth: int) -> bool:
    if hasattr(type(value), "step") and hasattr(type(value), "reset"):
        return True  # An environment, whose state may well be in C.
    if depth:  # Of what libraries keep inside, only a loader's persistent workers feed training.
        return batches_yielded(value) is not None
    if isinstance(value, io.IOBase):
        return not value.closed and value.readable() and not value.writable()
    return hasattr(type(value), "__next__") or isinstance(value, queue.Queue | queue.SimpleQueue)


def is_progress_bar(value: object) -> bool:
    return type(value).__module__.startswith("tqdm.")


@lru_cache(maxsize=2048)
def _classify(kind: Any) -> tuple[Kind, bool]:
    foreign = [base for base in kind.__mro__ if not is_users_module(base.__module__)]
    has_loop = any(callable(vars(base).get(name)) for base in foreign for name in ("fit", "train"))
    home = f"{kind.__module__}."
    package = home.partition(".")[0]
    if package in _OUTPUT or (".loggers." in home and kind in foreign) or issubclass(kind, io.IOBase | Enum):
        return Kind.IGNORED, False
    if (
        is_users_module(kind.__module__)
        or issubclass(kind, _DATA_HOLDERS)
        or home.startswith(_TRAINING_STATE)
    ):
        return Kind.OWNED, has_loop
    if package in sys.stdlib_module_names:
        return Kind.IGNORED, False
    return Kind.OWNED if is_dataclass(kind) else Kind.LIBRARY, has_loop
