"""Diagnoses for failures of the device itself: it has run out of memory, or CUDA has broken down."""

import heapq
import math
import re
from collections.abc import Iterator
from itertools import combinations, zip_longest

import torch

from torchdebug._introspect.module_paths import class_name
from torchdebug._torch_private.cuda import device_fault
from torchdebug._torch_private.dispatch import has_own_dispatch, without_overrides
from torchdebug._util.describe import describe_tensor
from torchdebug._util.oom import OutOfMemory, out_of_memory
from torchdebug._util.sizes import GIB, MIB, format_size, parse_size
from torchdebug._util.text import listed
from torchdebug.errors.diagnoses import backward, optimizer
from torchdebug.errors.failure import Failure, shape_of, squeezed
from torchdebug.errors.losses import is_in_loss_function
from torchdebug.memory.meter import USABLE_SHARE
from torchdebug.memory.shortage import LargeHolder, large_holders

_ALLOWED = re.compile(r"([\d.]+ [KMG]iB) allowed")
_LARGEST_CONTEXT = GIB  # What CUDA itself may take on a device.
_SMALLEST_LISTED = MIB
_MOST_LISTED = 3
# Beside the request or a larger tensor, one below this share is of no account.
_LEAST_SHARE = 0.1
# Holders are not named if the tensors that have been listed make up this share of them.
_EXPLAINED = 0.8
_BLOWN_UP = 16  # A broadcast this many times larger than its operands is blamed.


def broken(failure: Failure) -> Iterator[str]:
    """Explain a CUDA error after which the process can no longer use the device."""
    if not failure.is_device_broken:
        return
    fault = device_fault() or ""
    if fault.rpartition(": ")[2] not in failure.message:
        yield f"This error follows from an earlier one, which the GPU still reports: {fault}."
    yield (
        "The line and the module above are unreliable: CUDA reports a failed kernel at some later call. "
        "This process cannot use the GPU again, so restart it (in a notebook, restart the kernel)."
    )
    is_assert = "assert" in failure.message + fault
    usual = " A device-side assert is usually an index or a label out of range." if is_assert else ""
    yield f"To find the real line, run on the CPU, or set CUDA_LAUNCH_BLOCKING=1 before CUDA starts.{usual}"


def full(failure: Failure) -> Iterator[str]:
    """Say what was asked for, what was in the way, and what state the failure has left."""
    if (oom := out_of_memory(failure.error)) is None:
        return
    # A run's decisions state the request and the phase themselves.
    if not (failure.run and failure.run.decisions):
        what = "Out of memory" if oom.certain else "Possibly out of memory"
        wanted = f", asking for {format_size(oom.wanted)}" if oom.wanted else ""
        yield f"{what}{_phase(failure)}{wanted}."
    if failure.backward and failure.backward.location and failure.backward.location.filename:
        yield from backward.failed_operation(failure)
    if broadcast := next(_broadcasts(failure, oom.wanted), None):
        yield broadcast
    else:
        holders = _holders(failure, oom)
        yield from _largest(failure, oom.wanted, holders)
        yield from _device(failure, oom, holders)
        from_run = failure.run.memory if failure.run else ()
        yield from from_run
        for holder in holders:
            if holder.remedy and not any(holder.remedy in sentence for sentence in from_run):
                yield f"To free about {format_size(holder.nbytes)}, {holder.remedy}."
    yield from optimizer.interrupted_update(failure)
    if failure.run is None:
        yield f"It is not retried, because {failure.host.not_retried()}."


def _phase(failure: Failure) -> str:
    if failure.backward and failure.backward.is_in_loss:
        return " in backward, in the loss"
    if failure.backward:
        location = failure.backward.location
        if location and location.layer and not location.filename:
            return f" in backward, near {location.layer}"
        return " in backward"
    if is_in_loss_function(failure.frames):
        return " in the loss"
    if failure.calls and failure.calls[-1].method == "__init__":
        return f" while building a {class_name(failure.calls[-1].module)}"
    if failure.calls:
        return f" in {failure.calls[-1].method}, in {failure.name_of(failure.calls[-1])}"
    return " in the optimizer's step" if failure.inside("torch.optim") else ""


def _broadcasts(failure: Failure, wanted: int | None) -> Iterator[str]:
    """Blame two operands whose broadcast is far larger than either, and of the size that was refused."""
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
            advice = ""
            if len(a) != len(b) and squeezed(a) == squeezed(b):
                advice = " If they should pair up element by element, give them the same shape."
            yield f"That is {first} {a} and {second} {b} broadcast to {shape}.{advice}"


def _holders(failure: Failure, oom: OutOfMemory) -> list[LargeHolder]:
    users = [frame.live for frame in failure.frames if frame.library is None]
    namespace = users[0].f_globals if users else {}
    device = "cpu" if isinstance(failure.error, MemoryError) else oom.device
    total = max(oom.wanted or 0, oom.usage.allocated if oom.usage else 0)
    return large_holders(namespace, [frame.live for frame in failure.frames], device, total=total)


def _largest(failure: Failure, wanted: int | None, holders: list[LargeHolder]) -> Iterator[str]:
    """Name the largest tensors around the failure, and the variables that hold much more than those."""
    variables = failure.variables
    named: dict[int, tuple[str, torch.Tensor]] = {}
    for layer, _, name, tensor in variables.attributes():
        named.setdefault(id(tensor), (f"{layer.name}.{name}", tensor))
    for name, tensor in variables.tensors:
        named.setdefault(id(tensor), (name, tensor))
    is_host = "CPU" in failure.message or isinstance(failure.error, MemoryError)
    large = []
    for name, tensor in named.values():
        size = _bytes_of(tensor)
        if size >= _SMALLEST_LISTED and (describe_tensor(tensor).device == "cpu") == is_host:
            large.append((size, f"{name} ({describe_tensor(tensor)}, {format_size(size)})"))
    largest = heapq.nlargest(_MOST_LISTED, large, key=lambda pair: pair[0])
    sizes = [size for size, _ in largest]
    held = [each.nbytes for each in holders]
    least = max([wanted or 0, *sizes, *held]) * _LEAST_SHARE
    if entries := [text for size, text in largest if size >= least]:
        yield f"Largest tensors in reach: {listed(entries)}."
    shown = sum(size for size in sizes if size >= least)
    if shown < _EXPLAINED * sum(held) or any(each.remedy for each in holders):
        names = [f"{each.name} ({format_size(each.nbytes)})" for each in holders]
        yield f"Largest holders: {listed(names)}."


def _bytes_of(tensor: torch.Tensor) -> int:
    """Return the tensor's size, or its storage's if that is less, as for an expanded view."""
    with without_overrides():
        if tensor.layout is not torch.strided or tensor.is_nested or has_own_dispatch(tensor):
            return describe_tensor(tensor).nbytes
        return 0 if tensor.is_meta else min(tensor.nbytes, tensor.untyped_storage().nbytes())


def _device(failure: Failure, oom: OutOfMemory, holders: list[LargeHolder]) -> Iterator[str]:
    """Say what fills the device, from the figures in CUDA's message, which date from the failure."""
    wanted = oom.wanted
    usage = oom.usage
    if not wanted or usage is None:
        return
    capacity = usage.capacity
    obtainable = capacity - usage.outside
    whole = f"the device's {format_size(capacity)}"
    if allowed := _ALLOWED.search(failure.message):
        obtainable = min(obtainable, parse_size(allowed[1]).of(0))
        whole = f"the {allowed[1]} allowed"
    # A job that fills the device has gaps too, but closing them would only put its failure off.
    has_room = usage.allocated + wanted <= USABLE_SHARE * obtainable
    is_cache_notable = usage.cached > capacity / 20
    has_larger_cause = any(each.remedy and each.nbytes > 2 * usage.cached for each in holders)
    if wanted > capacity:
        yield f"That is more than the whole device has, {format_size(capacity)}."
    elif has_room and is_cache_notable and not (failure.run or has_larger_cause):
        yield (
            f"Memory is fragmented: {format_size(usage.cached)} is reserved but unused, in pieces "
            f"too small for this. Try `{failure.host.expandable_segments}`."
        )
    elif usage.outside > min(_LARGEST_CONTEXT, capacity / 5):
        yield (
            f"{format_size(usage.outside)} of the device's {format_size(capacity)} is held outside "
            "PyTorch's allocator, most likely by another process; nvidia-smi lists them."
        )
    elif not (failure.run and failure.run.memory):
        gaps = f", and {format_size(usage.cached)} is cached in smaller pieces" if is_cache_notable else ""
        yield f"Tensors hold {format_size(usage.allocated)} of {whole}{gaps}."
