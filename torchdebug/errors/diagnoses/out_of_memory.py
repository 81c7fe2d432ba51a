"""Running out of memory: what was asked for, what was in the way, and what state it left."""

import heapq
import math
import re
from collections.abc import Iterator
from itertools import combinations, zip_longest

import torch

from torchdebug._introspect.module_paths import class_name
from torchdebug._torch_private.dispatch import has_own_dispatch, without_overrides
from torchdebug._util.describe import describe_tensor
from torchdebug._util.oom import out_of_memory
from torchdebug._util.sizes import GIB, MIB, format_size, parse_size
from torchdebug._util.text import listed
from torchdebug.errors.diagnoses import in_backward, interrupted_update
from torchdebug.errors.failure import Failure, shape_of, squeezed
from torchdebug.errors.losses import is_in_loss_function

_SIZE = r"([\d.]+ (?:bytes|[KMG]iB))"
_FIGURES = re.compile(
    rf"total capacity of {_SIZE} of which {_SIZE} is free.*? {_SIZE} is allocated by PyTorch.*?"
    rf" {_SIZE} is reserved by PyTorch but unallocated",
    re.DOTALL,
)
_ALLOWED = re.compile(rf"{_SIZE} allowed")
_LARGEST_CONTEXT = GIB
_SMALLEST_LISTED = MIB
_MOST_LISTED = 3
# Beside the request or a larger tensor, one below this share is of no account.
_LEAST_SHARE = 0.1
_BLOWN_UP = 16


def diagnose(failure: Failure) -> Iterator[str]:
    if (oom := out_of_memory(failure.error)) is None:
        return
    # A run's decisions state the request and the phase themselves.
    if not (failure.run and failure.run.decisions):
        what = "Out of memory" if oom.certain else "Possibly out of memory"
        wanted = f", asking for {format_size(oom.wanted)}" if oom.wanted else ""
        yield f"{what}{_phase(failure)}{wanted}."
    if failure.backward and failure.backward.location and failure.backward.location.filename:
        yield from in_backward.diagnose(failure)
    if broadcast := next(_broadcasts(failure, oom.wanted), None):
        yield broadcast
    else:
        yield from _largest(failure, oom.wanted)
        yield from _device(failure, oom.wanted)
        yield from failure.run.memory if failure.run else ()
    yield from interrupted_update.diagnose(failure)
    if failure.run is None:
        yield f"It is not retried, because {failure.host.not_retried()}."


def _phase(failure: Failure) -> str:
    if failure.backward and failure.backward.is_in_loss:
        return " in backward, in the loss"
    if failure.backward:
        location = failure.backward.location
        near = f", near {location.layer}" if location and location.path and not location.filename else ""
        return f" in backward{near}"
    if is_in_loss_function(failure.frames):
        return " in the loss"
    if failure.calls:
        if failure.calls[-1].method == "__init__":
            return f" while building a {class_name(failure.calls[-1].module)}"
        return f" in {failure.calls[-1].method}, in {failure.name_of(failure.calls[-1])}"
    return " in the optimizer's step" if failure.inside("torch.optim") else ""


def _broadcasts(failure: Failure, wanted: int | None) -> Iterator[str]:
    """Two operands whose broadcast is far larger than either, and just the size that was refused."""
    _, tensors = failure.functional()
    in_loss = [(f"the {name}", tensors[name]) for name in ("input", "target") if name in tensors]
    for (first, x), (second, y) in combinations(in_loss or failure.operands(by_shape=True), 2):
        a = shape_of(x)
        b = shape_of(y)
        pairs = list(zip_longest(reversed(a), reversed(b), fillvalue=1))[::-1]
        shape = [max(pair) for pair in pairs]
        count = math.prod(shape)
        is_legal = all(min(pair) == 1 or pair[0] == pair[1] for pair in pairs)
        is_refused = wanted and any(
            math.isclose(count * size, wanted, rel_tol=0.02, abs_tol=2 * MIB) for size in (1, 2, 4, 8)
        )
        if is_legal and is_refused and count >= _BLOWN_UP * max(math.prod(a), math.prod(b)):
            is_slip = len(a) != len(b) and squeezed(a) == squeezed(b)
            advice = " If they should pair up element by element, give them the same shape." * is_slip
            yield f"That is {first} {a} and {second} {b} broadcast to {shape}.{advice}"


def _largest(failure: Failure, wanted: int | None) -> Iterator[str]:
    variables = failure.variables
    named: dict[int, tuple[str, torch.Tensor]] = {}
    for layer, _, name, tensor in variables.attributes():
        named.setdefault(id(tensor), (f"{layer.name}.{name}", tensor))
    for name, tensor in variables.tensors:
        named.setdefault(id(tensor), (name, tensor))
    is_host = "CPU" in failure.message or isinstance(failure.error, MemoryError)
    sized = ((_bytes_of(tensor), name, tensor) for name, tensor in named.values())
    large = [
        (size, name, describe_tensor(tensor)) for size, name, tensor in sized if size >= _SMALLEST_LISTED
    ]
    here = [each for each in large if (each[2].device == "cpu") == is_host]
    largest = heapq.nlargest(_MOST_LISTED, here, key=lambda each: each[0])
    least = max([wanted or 0, *(size for size, *_ in largest)]) * _LEAST_SHARE
    if entries := [f"{name} ({info}, {format_size(size)})" for size, name, info in largest if size >= least]:
        yield f"Largest tensors in reach: {listed(entries)}."


def _bytes_of(tensor: torch.Tensor) -> int:
    """An expanded view takes no more than its storage."""
    with without_overrides():
        if tensor.layout is not torch.strided or tensor.is_nested or has_own_dispatch(tensor):
            return describe_tensor(tensor).nbytes
        return 0 if tensor.is_meta else min(tensor.nbytes, tensor.untyped_storage().nbytes())


def _device(failure: Failure, wanted: int | None) -> Iterator[str]:
    """From the figures in CUDA's message, which were taken at the moment of failure."""
    if not wanted or not (figures := _FIGURES.search(failure.message)):
        return
    capacity, free, allocated, cached = (
        parse_size(each).of(0) if float(each.split()[0]) else 0 for each in figures.groups()
    )
    others = capacity - free - allocated - cached
    if wanted > capacity:
        yield f"That is more than the whole device has, {format_size(capacity)}."
    elif not failure.run and (
        cached >= wanted or (cached + free >= wanted > free and cached > capacity / 20)
    ):
        yield (
            f"Memory is fragmented: {format_size(cached)} is reserved but unused, in pieces "
            f"too small for this. Try `{failure.host.expandable_segments}`."
        )
    elif others > min(_LARGEST_CONTEXT, capacity / 5):
        yield (
            f"{format_size(others)} of the device's {format_size(capacity)} is held outside PyTorch's "
            "allocator, most likely by another process; nvidia-smi lists them."
        )
    elif not (failure.run and failure.run.memory):
        allowed = _ALLOWED.search(failure.message)
        whole = f"the {allowed[1]} allowed" if allowed else f"the device's {format_size(capacity)}"
        yield f"Tensors hold {format_size(allocated)} of {whole}."
