"""Finding the module at fault inside a scripted one, from the traceback in TorchScript's message."""

import linecache
import re
from collections.abc import Iterator
from itertools import pairwise, takewhile

from torch import nn

from torchdebug._torch_private.module_calls import children_of, tensors_of

_FRAME = re.compile(r'File "(.+)", line (\d+), in forward\n(?:(?!  File ").*\n)*?(.*)\n( *)(~+) <--- HERE')
_CONTAINERS = ("ModuleList", "ModuleDict")


def scripted_path(module: nn.Module, message: str) -> str:
    """Return the deepest path below `module` that all the candidates for the failing module share."""
    frames = _FRAME.findall(message.rpartition("Traceback of TorchScript")[2])
    candidates = {"": module}
    # Each frame marks the attribute that it called, and the next frame shows the class that ran.
    for (*_, text, indent, marks), (filename, line, *_) in pairwise(frames):
        called = text[len(indent) : len(indent) + len(marks)].removeprefix("self.")
        kind = _class_at(filename, int(line))
        below = {
            f"{path}.{name}".lstrip("."): child
            for path, parent in candidates.items()
            for name, child in _callable_from(parent)
            if name == called or called not in children_of(parent)
        }
        # An inherited `forward` is in a class of another name.
        candidates = {path: child for path, child in below.items() if script_name(child) == kind} or below
    paths = [path for path, child in candidates.items() if _is_mentioned(child, message)] or list(candidates)
    levels = zip(*(path.split(".") for path in paths), strict=False)
    shared = takewhile(lambda names: len(set(names)) == 1, levels)
    return ".".join(names[0] for names in shared)


def restore_message(error: BaseException, lost: str) -> None:
    """TorchScript drops the message of an error that passes through a dispatch mode. Put it back."""
    match error.args:
        case (str(message),) if "TorchScript" in message and message.endswith("\nRuntimeError: \n"):
            error.args = (f"{message[:-1]}{lost}\n",)


def is_scripted(module: nn.Module) -> bool:
    """Return whether it is a TorchScript module. Goes by name, as torch is removing the class."""
    return type(module).__module__.startswith("torch.jit") and "original_name" in dir(type(module))


def script_name(module: nn.Module) -> str:
    """The name of the class that `module` was scripted from."""
    return str(module.original_name)


def _callable_from(parent: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in children_of(parent).items():
        if script_name(child) in _CONTAINERS:
            yield from ((f"{name}.{inner}", part) for inner, part in _callable_from(child))
        else:
            yield name, child


def _class_at(filename: str, line: int) -> str | None:
    names = re.findall(r"^\s*class (\w+)", "".join(linecache.getlines(filename)[:line]), re.MULTILINE)
    return names[-1] if names else None


def _is_mentioned(module: nn.Module, message: str) -> bool:
    """Whether the error quotes the shape of the module's weight."""
    weight = tensors_of(module).get("weight")
    if weight is None or not weight.shape:
        return False
    error = message.rpartition("<--- HERE")[2]
    transposed = "x".join(map(str, reversed(weight.shape)))
    return str(list(weight.shape)) in error or f"and {transposed})" in error
