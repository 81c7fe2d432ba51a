"""Each version of a storage knows the operation that made it, and can be made again.

A value holds its operation and an operation holds its arguments, and nothing points the other way. So
reference counts alone prune a replay to what backward needs, and free each result after its last use.
"""

import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, UntypedStorage

from torchdebug._torch_private.autograd import (
    NOT_IN_BACKWARD,
    NoAutocast,
    after_backward,
    backward_id,
    keeps_graph,
)
from torchdebug._torch_private.cuda import set_state_quietly
from torchdebug._torch_private.operators import Operator
from torchdebug._torch_private.switches import THREADS, Settings
from torchdebug.recompute.kept import Geometry, Input, as_bytes, view

_order = itertools.count()
_SEQUENCES = tuple, list  # Building `tuple | list` takes longer than the test.
_UNCHANGED = nullcontext()
_replaying = threading.RLock()


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Value:
    """One version of a storage that a scope made."""

    operation: "Operation | None"  # Its recipe. None once that is no longer needed.
    nbytes: int
    segment: object
    readers: int = 0
    cost: float = 0.0  # What it takes to make again, for a planner.
    storage: UntypedStorage | None = None  # Set while a planner keeps it, and once it has been made again.
    stored: Input | None = None  # Set, in place of the operation, when a later segment reads it.


@dataclass(slots=True, eq=False, repr=False)
class Read:
    """A tensor argument of an operation."""

    source: Value | Input
    geometry: Geometry
    is_written: bool = False


# Where an operation leaves a value: the index of a result, or the argument that it wrote.
OutputPosition: TypeAlias = int | Read


class Operation:
    """One recorded call of an operator: the recipe for its results.

    Tensor arguments are replaced by `Read` objects. The generator's state and the backend's switches are
    noted where the result depends on them. Results are held weakly, and `order` is the order of replay.
    """

    __slots__ = ("args", "kwargs", "operator", "order", "random", "reads", "results", "settings", "threads")

    def __init__(
        self, operator: Operator, args: list[Any], kwargs: dict[str, Any], reads: list[Read]
    ) -> None:
        self.operator = operator
        self.args = args
        self.kwargs = kwargs
        self.reads = reads
        self.order = next(_order)
        self.results: list[tuple[OutputPosition, weakref.ref[Value]]] = []
        self.random: RandomState | None = None
        self.settings: Settings = ()
        self.threads = 0
        """The CPU's threads, by which its kernels divide their sums. 0 if they do not matter."""

    def makes(self, position: OutputPosition, nbytes: int, segment: object) -> Value:
        value = Value(self, nbytes, segment)
        self.results.append((position, weakref.ref(value)))
        return value


class RandomState:
    """The state of the generator that an operation draws from, taken just before it runs."""

    def __init__(self, generator: torch.Generator | None, device: torch.device) -> None:
        self.generator = generator or _default_generator(device)
        self.device = device
        if self.generator is None:
            self.state: Tensor = torch.get_device_module(device).get_rng_state(device)
        else:
            self.state = self.generator.get_state()

    def restore(self) -> None:
        if self.generator is None:
            torch.get_device_module(self.device).set_rng_state(self.state, self.device)
        else:
            set_state_quietly(self.generator, self.state)


def _default_generator(device: torch.device) -> torch.Generator | None:
    if device.type == "cpu":
        return torch.default_generator
    if device.type != "cuda":
        return None
    current = torch.cuda.current_device()  # This also starts CUDA, which fills in the generators.
    return torch.cuda.default_generators[current if device.index is None else device.index]


def flatten(result: Any) -> list[Any]:
    """Return an operator's results, or arguments, as one flat list."""
    if not isinstance(result, _SEQUENCES):
        return [result]
    leaves = []
    for item in result:
        if isinstance(item, list):
            leaves += item
        else:
            leaves.append(item)
    return leaves


def compute(value: Value, geometry: Geometry) -> Tensor:
    """The tensor with this geometry on `value`, replaying what it takes."""
    with _replaying:
        if value.storage is None and value.stored is None:
            _replay(value)
        return _tensor(Read(value, geometry))


def materialise(value: Value) -> None:
    """Make `value` again if it is missing, and let go of its recipe."""
    with _replaying:
        if value.storage is None and value.stored is None:
            _replay(value)
        value.operation = None


def held_by(value: Value) -> Iterator[UntypedStorage]:
    """The storages that `value` keeps alive."""
    seen = set()
    pending: list[Value | Input] = [value]
    while pending:
        source = pending.pop()
        if id(source) in seen:
            continue
        seen.add(id(source))
        if source.storage is not None:
            yield source.storage
        if isinstance(source, Value) and source.stored:
            pending.append(source.stored)
        if isinstance(source, Value) and source.operation:
            pending += [read.source for read in source.operation.reads]


class _RetainedResults:
    """Under `retain_graph` the recipes stay, and a segment's results go when backward leaves it."""

    def __init__(self) -> None:
        self.segment: object = None
        self.values: list[weakref.ref[Value]] = []

    def move_to(self, segment: object) -> None:
        if segment is not self.segment:
            self.release()
            self.segment = segment
            after_backward(self.release)

    def release(self) -> None:
        with _replaying:
            for reference in self.values:
                value = reference()
                if value is not None and value.operation is not None:
                    value.storage = None
            self.segment = None
            self.values = []


_retained = _RetainedResults()


def _replay(target: Value) -> None:
    # Under `create_graph` the new graph holds the results, and making them again would hold them twice.
    is_retained = backward_id() != NOT_IN_BACKWARD and keeps_graph() and not torch.is_grad_enabled()
    if is_retained:
        _retained.move_to(target.segment)
    pending = sorted(_missing(target), key=lambda operation: -operation.order)
    # The casts of autocast were recorded as operations. Some kernels look at the grad mode, which was on.
    with NoAutocast(), torch.enable_grad():
        while pending:
            _run(pending.pop(), is_retained)


def _missing(target: Value) -> set[Operation]:
    operations: set[Operation] = set()
    values = [target]
    while values:
        value = values.pop()
        if value.storage is None and value.operation is not None and value.operation not in operations:
            operations.add(value.operation)
            values += [read.source for read in value.operation.reads if isinstance(read.source, Value)]
    return operations


def _run(operation: Operation, is_retained: bool) -> None:
    tensors = {read: _tensor(read) for read in operation.reads}
    args = _fill(operation.args, tensors)
    kwargs = operation.kwargs
    if kwargs:
        kwargs = dict(zip(kwargs, _fill(kwargs.values(), tensors), strict=True))
    changes = [(switch, value) for switch, value in operation.settings if switch.get() != value]
    if operation.threads and operation.threads != THREADS.get():
        changes.append((THREADS, operation.threads))
    context = _as_recorded(operation.random, changes) if operation.random or changes else _UNCHANGED
    with context:
        results = flatten(operation.operator.function(*args, **kwargs))
    for position, reference in operation.results:
        value = reference()
        if value is not None and value.operation is not None:
            if value.storage is None:
                result = results[position] if isinstance(position, int) else tensors[position]
                value.storage = result.untyped_storage()
            if is_retained:
                _retained.values.append(reference)
            else:
                value.operation = None


@contextmanager
def _as_recorded(random: RandomState | None, changes: Settings) -> Iterator[None]:
    with ExitStack() as undo:
        if random is not None:
            undo.callback(RandomState(random.generator, random.device).restore)
            random.restore()
        for switch, value in changes:
            undo.callback(switch.set, switch.get())
            switch.set(value)
        yield


def _fill(arguments: Iterable[Any], tensors: dict[Read, Tensor]) -> list[Any]:
    filled = []
    for argument in arguments:
        if type(argument) is Read:
            argument = tensors[argument]
        elif type(argument) is list:
            argument = _fill(argument, tensors)
        filled.append(argument)
    return filled


def _tensor(read: Read) -> Tensor:
    source = read.source
    if isinstance(source, Input):
        return source.read(read.geometry, writable=read.is_written)
    if source.stored is not None:
        return source.stored.read(read.geometry, writable=read.is_written)
    storage = source.storage
    assert storage is not None
    if read.is_written:  # Overwrite a copy if others read the value. If not, give its storage up.
        if source.readers > 1:
            storage = as_bytes(storage).clone().untyped_storage()
        elif source.operation is not None:
            source.storage = None
    return view(storage, read.geometry)
