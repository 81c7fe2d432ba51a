"""What torch's optimizers allocate in an update."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchdebug._torch_private.frames import has_step_hooks
from torchdebug._torch_private.training import prefers_foreach


class _Needs(NamedTuple):
    """In multiples of a parameter's size."""

    state: int
    temporaries: int


_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_NEEDS = {
    "SGD": _Needs(0, 0),
    "Adam": _Needs(2, 1),
    "AdamW": _Needs(2, 1),
    "NAdam": _Needs(2, 1),
    "RAdam": _Needs(2, 1),
    "Adamax": _Needs(2, 1),
    "Adadelta": _Needs(2, 2),
    "Adagrad": _Needs(1, 1),
    "RMSprop": _Needs(1, 1),
}


def is_known(optimizer: Optimizer) -> bool:
    """Whether it is one of torch's own that treat each parameter by itself, with a known use of memory."""
    kind = type(optimizer)
    return kind.__name__ in _NEEDS and kind.__module__.startswith("torch.optim.")


def state_to_come(optimizer: Optimizer, device: torch.device, *, with_gradient: bool) -> list[int]:
    """The sizes of the tensors that the first update adds. `with_gradient` counts only what has one."""
    sizes = []
    if is_known(optimizer):
        for group in optimizer.param_groups:
            extras = len([option for option in ("amsgrad", "momentum", "centered") if group.get(option)])
            for parameter in _on(device, group["params"]):
                is_trained = parameter.grad is not None if with_gradient else parameter.requires_grad
                if is_trained and not optimizer.state.get(parameter):
                    sizes += [parameter.nbytes] * (_NEEDS[type(optimizer).__name__].state + extras)
    return sizes


def temporaries(optimizer: Optimizer, device: torch.device, *, one_at_a_time: bool) -> list[int]:
    """The sizes of the tensors that an update holds at once."""
    name = type(optimizer).__name__
    most: list[int] = []
    for group in optimizer.param_groups:
        parameters = [each for each in _on(device, group["params"]) if each.grad is not None]
        if group.get("fused") or not parameters:
            continue
        copies = _NEEDS[name].temporaries
        if group.get("weight_decay") and name != "AdamW" and not group.get("decoupled_weight_decay"):
            copies += 1  # The gradient with the decay added.
        is_foreach = _uses_foreach(group)
        if not is_foreach and name in ("Adam", "AdamW"):
            # Adam's denominator takes two steps, and the last parameter's is still there meanwhile.
            copies += 1 if one_at_a_time else 2
        sizes = [parameter.nbytes for parameter in parameters]
        if not is_foreach or (one_at_a_time and can_be_cut(optimizer, group)):
            sizes = [max(sizes)]
        most = max(most, sizes * copies, key=sum)
    return most


def in_buckets(optimizer: Optimizer, size: int) -> list[dict[str, Any]]:
    """Return its groups, cut into buckets of at most `size` bytes or else one parameter.

    The kernels stay the same, and so do the bits. A group for which that is not certain stays whole.
    """
    buckets: list[dict[str, Any]] = []
    for group in optimizer.param_groups:
        if not can_be_cut(optimizer, group):
            buckets.append(group)
            continue
        room = -1
        for parameter in group["params"]:
            nbytes = parameter.numel() * parameter.itemsize
            if nbytes > room:
                buckets.append({**group, "params": []})
                room = size
            buckets[-1]["params"].append(parameter)
            room -= nbytes
    return buckets


def can_be_cut(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Return whether a group can be updated in buckets with the same result.

    Torch chooses kernels for a whole group, so one odd parameter changes how the others round.
    A step hook would see the buckets in place of the groups, and what it set there would be lost.
    """
    trained = [each for each in group["params"] if each.grad is not None]
    if has_step_hooks(optimizer) or not all(map(_is_ordinary, trained)):
        return False
    return group.get("foreach") is not None or len({each.device.type for each in trained}) == 1


def _is_ordinary(parameter: Any) -> bool:
    gradient = parameter.grad
    if type(parameter) not in _PLAIN_TYPES or gradient.layout is not torch.strided:
        return False
    return bool(parameter.stride() == gradient.stride())


def _uses_foreach(group: dict[str, Any]) -> bool:
    if group.get("foreach") is not None:
        return bool(group["foreach"])
    return prefers_foreach([each for each in group["params"] if each.grad is not None])


def _on(device: torch.device, parameters: Iterable[Tensor]) -> list[Tensor]:
    return [each for each in parameters if each.device == device and type(each) in _PLAIN_TYPES]
