"""`--trace`: remembering each operation's module and line, for errors in backward and for NaNs."""

import math
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from types import TracebackType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from torchdebug._describe import is_tensor
from torchdebug._exceptions import UnavailableError
from torchdebug._torch_private import backward_frames as engine
from torchdebug._torch_private import unavailable
from torchdebug._torch_private.dispatch import WATCHING, OperationMode, has_own_dispatch, unobserved
from torchdebug._torch_private.graph import walk
from torchdebug.errors.backward import OVERWRITTEN, node_name, node_of
from torchdebug.errors.findings import Findings, NonFinite
from torchdebug.errors.frames import Frame, frames_of
from torchdebug.errors.sites import Site
from torchdebug.errors.variables import Variables

_MOST_NODES = 500_000
_MOST_TOUCHED = 32
_MOST_WRITES = 8
_UNINITIALISED = re.compile(r"(new_)?empty|resize|set$")


@dataclass(frozen=True)
class _Origin:
    """`NonFinite`, before its paths have been worked out."""

    site: Site
    is_nan: bool
    in_gradient: bool = False
    was_given: bool = False
    infinity: Site | None = None


@dataclass(slots=True)
class _Memory:
    """What has happened to one storage."""

    writes: deque[tuple[int, Site]] | None = None
    origin: _Origin | None = None


@dataclass(slots=True)
class _Operation:
    """The operation that made an autograd node."""

    site: Site
    time: int
    touched: list[tuple[_Memory, torch.Size]] = field(default_factory=list)


class Tracer:
    """A context manager that leaves `Findings` on an exception that passes through it.

    It keeps no tensor alive and changes no result, but it waits for the device after every operation.
    """

    def __init__(self) -> None:
        self._undo = ExitStack()
        self._time = 0
        self._operations: dict[int, _Operation] = {}
        self._earlier_operations: dict[int, _Operation] = {}
        self._memories: WeakKeyDictionary[torch.UntypedStorage, _Memory] = WeakKeyDictionary()
        self._running: tuple[str, int] | None = None
        self._origin: _Origin | None = None
        """That of the newest value that is not finite."""

    def __enter__(self) -> "Tracer":
        if reason := unavailable(WATCHING) or unavailable(engine.TRACING):
            raise UnavailableError(reason)
        self._undo.enter_context(engine.around_backward(self._backward))
        self._undo.enter_context(_Watcher(self._run))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._undo.close()
        if isinstance(error, Exception):
            Findings.add(error, non_finite=self._non_finite(frames_of(traceback)))
        self._operations, self._earlier_operations, self._origin = {}, {}, None
        self._memories.clear()

    def next_step(self) -> None:
        """Forget all but the step that has just ended, whose graph the next may still reach."""
        self._operations, self._earlier_operations = {}, self._operations
        self._origin = None

    def _run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if engine.is_in_backward():  # Recomputation repeats forward here; node hooks judge the gradients.
            return function(*args, **kwargs)
        name = function.__name__.partition(".")[0].strip("_")
        site, number = Site.here(name), engine.newest_sequence_number()
        inputs = list(_tensors([*args, *kwargs.values()]))
        written = list(_tensors(engine.written_by(function, args, kwargs)))
        before = {id(tensor): _extreme(tensor) for tensor in written}
        result = function(*args, **kwargs)
        outputs = written or list(_tensors([result]))
        self._remember(number, site, [*inputs, *outputs], written)
        if not (getattr(function, "is_view", False) or _UNINITIALISED.match(name)):
            is_deliberate = any(
                type(each) is float and math.isinf(each) for each in (*args, *kwargs.values())
            )
            for output in outputs:
                self._judge(output, site, inputs, before, is_deliberate)
        return result

    def _remember(
        self, number: int, site: Site, touched: list[torch.Tensor], written: list[torch.Tensor]
    ) -> None:
        self._time += 1
        if len(self._operations) >= _MOST_NODES:
            self._operations, self._earlier_operations = {}, self._operations
        # Operations that make no node see the number of the last one that did.
        if number not in self._operations and number not in self._earlier_operations:
            self._operations[number] = _Operation(site, self._time)
        operation = self._operations.get(number)
        if operation and len(operation.touched) < _MOST_TOUCHED and operation.site.line == site.line:
            operation.touched += [(self._memory(tensor), tensor.shape) for tensor in touched]
        for memory in map(self._memory, written):
            memory.writes = memory.writes or deque(maxlen=_MOST_WRITES)
            memory.writes.append((self._time, site))

    def _judge(
        self,
        output: torch.Tensor,
        site: Site,
        inputs: list[torch.Tensor],
        before: dict[int, float],
        deliberate: bool,
    ) -> None:
        """Pass on the origin of a value that is not finite, or start one here."""
        if math.isfinite(extreme := _extreme(output)):
            return
        found = [
            (before[id(each)] if id(each) in before else _extreme(each), self._memory(each))
            for each in inputs
        ]
        nans = [memory.origin for value, memory in found if math.isnan(value)]
        infinities = [memory.origin for value, memory in found if math.isinf(value)]
        # A gradient is made in backward, so its storage has no origin of its own.
        gradient = self._origin if self._origin and self._origin.in_gradient else None
        infinity = next(filter(None, infinities), gradient if infinities else None)
        origin: _Origin | None
        if nans:
            origin = next((each for each in nans if each and (each.is_nan or each.in_gradient)), gradient)
            origin = origin or _Origin(site, is_nan=True, was_given=True)
        elif infinity and (infinity.in_gradient or not math.isnan(extreme)):
            origin = infinity
        elif math.isnan(extreme):
            origin = _Origin(site, is_nan=True, infinity=infinity.site if infinity else None)
        else:  # An infinity that was asked for, or handed in, is a mask until it turns into a NaN.
            origin = None if deliberate or infinities else _Origin(site, is_nan=False)
        self._memory(output).origin = origin
        self._origin = origin or self._origin

    def _memory(self, tensor: torch.Tensor) -> _Memory:
        with unobserved():
            return self._memories.setdefault(tensor.untyped_storage(), _Memory())

    @contextmanager
    def _backward(self, roots: Sequence[Any]) -> Iterator[None]:
        if (
            engine.is_in_backward()
        ):  # A reentrant checkpoint's graph was made in backward, so it has no sites.
            yield
            return
        losses = [root for root in roots if is_tensor(root)]
        is_finite = all(math.isfinite(_extreme(loss)) for loss in _tensors(losses))
        if is_finite and not (self._origin and self._origin.in_gradient):
            self._origin = None  # Whatever forward met on the way did no harm.
        handles = []
        for node in walk(map(node_of, losses)):
            key = node_name(node), engine.sequence_number(node)
            handles.append(node.register_prehook(partial(self._node_starts, key)))
            if is_finite:
                handles.append(node.register_hook(partial(self._node_ends, key)))
        self._running = None
        try:
            yield
        except Exception as error:
            self._locate(error)
            raise
        finally:
            for handle in handles:
                handle.remove()

    def _node_starts(self, key: tuple[str, int], gradients: object) -> None:
        self._running = key

    def _node_ends(self, key: tuple[str, int], made: Sequence[Any], given: Sequence[Any]) -> None:
        if self._origin is None and (operation := self._operation(key[1])):
            bad = [value for tensor in _tensors(made) if not math.isfinite(value := _extreme(tensor))]
            if bad and all(math.isfinite(_extreme(tensor)) for tensor in _tensors(given)):
                site = replace(operation.site, operation=key[0])
                self._origin = _Origin(site, is_nan=any(map(math.isnan, bad)), in_gradient=True)

    def _operation(self, number: int) -> _Operation | None:
        return self._operations.get(number) or self._earlier_operations.get(number)

    def _locate(self, error: Exception) -> None:
        if not (self._running and (operation := self._operation(self._running[1]))):
            return
        message = " ".join(argument for argument in error.args if type(argument) is str)
        writes = [
            write
            for memory, shape in operation.touched
            for write in memory.writes or ()
            if OVERWRITTEN in message and f"{list(shape)}]" in message and write[0] > operation.time
        ]
        models = _models_of_callers()
        failed = replace(operation.site, operation=self._running[0]).location(models)
        writer = min(writes, key=lambda write: write[0])[1].location(models) if writes else None
        Findings.add(error, failed=failed, writer=writer)

    def _non_finite(self, frames: list[Frame]) -> NonFinite | None:
        if (origin := self._origin) is None:
            return None
        models = list(Variables(frames).models.values())
        infinity = origin.infinity and origin.infinity.location(models)
        return NonFinite(
            origin.site.location(models), origin.is_nan, origin.in_gradient, origin.was_given, infinity
        )


class _Watcher(OperationMode):
    def __init__(self, run: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, args, kwargs or {})


def _tensors(values: Sequence[Any]) -> Iterator[torch.Tensor]:
    """Those that have an ordinary storage."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif is_tensor(value) and not has_own_dispatch(value):
            with unobserved():
                is_plain = value.layout is torch.strided and not (value.is_nested or value.is_meta)
            if is_plain:
                yield value


def _extreme(tensor: torch.Tensor) -> float:
    """NaN if the tensor has one; else infinite if it has an infinity; else finite."""
    try:
        with unobserved():
            if not tensor.is_floating_point() or not tensor.numel():
                return 0.0
            return float(torch.maximum(tensor.amax(), -tensor.amin()))
    except RuntimeError:  # A full device, or a type without these operations.
        return 0.0


def _models_of_callers() -> list[nn.Module]:
    """Those in global variables. Reading the locals of a frame that goes on running would pin them."""
    frames, frame = [], sys._getframe(1)
    while frame.f_back is not None:
        frame = frame.f_back
        if frame.f_code.co_name == "<module>":
            frames.append(Frame(frame, frame.f_lineno, frame.f_lasti))
    return list(Variables(frames[::-1]).models.values())
