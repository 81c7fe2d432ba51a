"""`--trace`: records each operation's module and line, for errors in backward and for NaNs.

Operations are keyed by the sequence number of the autograd node that they make. Hooks on the nodes tell
which one backward is running, so an error there leads back to a line of forward.
"""

import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from traceback import walk_stack
from types import FrameType, TracebackType
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch

from torchdebug._introspect.frames import Frame, is_top_level
from torchdebug._introspect.scripted import restore_message
from torchdebug._torch_private import unavailable
from torchdebug._torch_private.autograd import NOT_IN_BACKWARD, backward_id
from torchdebug._torch_private.dispatch import (
    WATCHING,
    OperationMode,
    last_failure,
)
from torchdebug._torch_private.graph import ORDER, next_number, walk
from torchdebug._torch_private.operators import Operator
from torchdebug._torch_private.training import BACKWARD, Backward, watching_backward
from torchdebug._util.describe import describe_tensor, is_tensor
from torchdebug._util.exceptions import UnavailableError
from torchdebug._util.text import listed, plain_message
from torchdebug.errors.failure import Failure
from torchdebug.errors.graph import OVERWRITTEN, age_of, node_name, node_of
from torchdebug.errors.origins import Origins, described, extreme, plain_tensors, storage_of
from torchdebug.errors.trace_result import OpCallSite, TraceResult
from torchdebug.errors.variables import Variables

_MOST_NODES = 200_000
_MOST_TOUCHED = 32
_MOST_WRITES = 16
_UNINITIALISED = re.compile(r"(new_)?empty|resize|set_")

_Writes: TypeAlias = deque[tuple[int, OpCallSite]]
"""The time and the site of the last writes to one storage. Time counts operations."""


@dataclass(slots=True)
class _Operation:
    """The operation that made an autograd node."""

    site: OpCallSite
    time: int
    touched: list[tuple[torch.Size, _Writes]] = field(default_factory=list)
    """The shape of each input and output, and the writes to its storage, which go on being added."""


class _Tracing(OperationMode):
    def __init__(self, run: Callable[[Operator, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._run = run
        self._process = os.getpid()

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        # Checkpoints repeat forward in backward, and a DataLoader's forked worker inherits the mode.
        if backward_id() != NOT_IN_BACKWARD or os.getpid() != self._process:
            return operator.function(*args, **kwargs)
        return self._run(operator, args, kwargs)


class Tracer:
    """A context manager that leaves `TraceResult` on an exception that passes through it.

    It keeps no tensor alive and changes no result, but it waits for the device after every operation.
    `after_operation` is given the site and the results of each.
    """

    def __init__(self, after_operation: Callable[[OpCallSite, list[torch.Tensor]], None] | None = None):
        self._after_operation = after_operation
        self._outer: tuple[FrameType, OpCallSite] | None = None
        self._undo = ExitStack()
        self._time = 0
        self._operations: dict[int, _Operation] = {}
        self._earlier_operations: dict[int, _Operation] = {}
        self._writes: WeakKeyDictionary[torch.UntypedStorage, _Writes] = WeakKeyDictionary()
        self._last_write: _Operation | None = None
        self._running: tuple[str, int] | None = None
        self.origins = Origins()

    def __enter__(self) -> "Tracer":
        if reason := unavailable(WATCHING) or unavailable(BACKWARD) or unavailable(ORDER):
            raise UnavailableError(reason)
        self._undo.enter_context(watching_backward(self._backward))
        mode = _Tracing(self._run)
        mode.start()
        self._undo.callback(mode.stop)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._undo.close()
        self._outer = None
        origins = self.origins
        self.origins = Origins()
        self._operations = {}
        self._earlier_operations = {}
        self._writes.clear()
        if isinstance(error, Exception):
            restore_message(error, last_failure())
            failure = Failure(error)
            origin = origins.blamed(plain_tensors(failure.suspects)) if failure.is_about_nans else None
            TraceResult.add(error, non_finite=origin and described(origin, failure.variables.names))

    def stand_in_for(self, site: OpCallSite) -> None:
        """Record what the calling function runs from now on as if it were run from `site`."""
        self._outer = sys._getframe(1), site

    def next_step(self) -> None:
        """Forget all but the step that has just ended, whose graph the next may still reach."""
        self._forget_earlier_operations()
        self.origins.next_step()

    def _forget_earlier_operations(self) -> None:
        self._earlier_operations = self._operations
        self._operations = {}

    def _run(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        site = OpCallSite.here(operator.name.strip("_"), self._outer)
        number = next_number() - 1  # An operation's node is made just before it runs.
        inputs = list(plain_tensors([*args, *kwargs.values()]))
        targets = [args[index] if index < len(args) else kwargs.get(name) for index, name in operator.written]
        written = list(plain_tensors(targets))
        overwritten = {id(tensor): extreme(tensor) for tensor in written}
        try:
            result = operator.function(*args, **kwargs)
        except Exception as error:
            if inputs:
                operands = listed([str(describe_tensor(tensor)) for tensor in inputs])
                TraceResult.add(error, refused=f"{site.operation}, on {operands}")
            raise
        outputs = list({id(tensor): tensor for tensor in (*written, *plain_tensors([result]))}.values())
        self._remember(number, site, [*inputs, *outputs], written)
        if not (operator.is_view or _UNINITIALISED.match(operator.name)):
            numbers = [each for each in (*args, *kwargs.values()) if type(each) in (int, float)]
            self.origins.see_results(site, outputs, inputs, overwritten, numbers)
        if self._after_operation is not None:
            self._after_operation(site, outputs)
        return result

    def _remember(
        self, number: int, site: OpCallSite, touched: list[torch.Tensor], written: list[torch.Tensor]
    ) -> None:
        """Record the operation that made the node `number`, and the storages that it used and wrote to."""
        self._time += 1
        if len(self._operations) >= _MOST_NODES:
            self._forget_earlier_operations()
        # A write in place can make two nodes, and we see only the number of the second. The first belongs to
        # this line if autograd is cloning the old value to save it, and otherwise to the write just before.
        skipped = _Operation(site, self._time) if site.operation == "clone" else self._last_write
        if skipped and self._operation(number - 1) is None:
            self._operations[number - 1] = skipped
        # Operations that make no node see the number of the last one that did.
        if self._operation(number) is None:
            self._operations[number] = _Operation(site, self._time)
        operation = self._operations.get(number)
        if operation and len(operation.touched) < _MOST_TOUCHED and operation.site.line == site.line:
            operation.touched += [(tensor.shape, self._writes_to(tensor)) for tensor in touched]
        self._last_write = operation if written else None
        for tensor in written:
            self._writes_to(tensor).append((self._time, site))

    def _writes_to(self, tensor: torch.Tensor) -> _Writes:
        return self._writes.setdefault(storage_of(tensor), deque(maxlen=_MOST_WRITES))

    def _operation(self, number: int) -> _Operation | None:
        return self._operations.get(number) or self._earlier_operations.get(number)

    @contextmanager
    def _backward(self, backward: Backward) -> Iterator[None]:
        if backward_id() != NOT_IN_BACKWARD:  # A reentrant checkpoint made this graph, so it has no sites.
            yield
            return
        are_losses_finite = self.origins.see_losses(backward.roots)
        handles = []
        for node in walk(node_of(root) for root in backward.roots if is_tensor(root)):
            key = (node_name(node), age_of(node))
            handles.append(node.register_prehook(partial(self._node_starts, key)))
            if are_losses_finite:
                following = [age_of(each) if each else key[1] for each, _ in node.next_functions]
                handles.append(node.register_hook(partial(self._node_ends, key, following)))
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

    def _node_ends(
        self, key: tuple[str, int], following: list[int], made: Sequence[Any], given: Sequence[Any]
    ) -> None:
        name, number = key
        if operation := self._operation(number):
            self.origins.see_gradients(
                replace(operation.site, operation=name), number, following, made, given
            )

    def _locate(self, error: Exception) -> None:
        """Store on `error` where the running node was made, and which write overwrote its saved tensor."""
        if self._running is None:
            return
        name, number = self._running
        if (operation := self._operation(number)) is None:
            return
        message = plain_message(error)
        # Torch gives only the shape of the overwritten tensor. Blame the first write after the save.
        suspects = [writes for shape, writes in operation.touched if f"{list(shape)}]" in message]
        later = {time: site for writes in suspects for time, site in writes if time > operation.time}
        # Only top-level frames: reading the locals of a function that goes on running would pin them.
        callers = [frame for frame, _ in walk_stack(sys._getframe()) if is_top_level(frame.f_code)]
        frames = [Frame(frame, frame.f_lineno, frame.f_lasti) for frame in reversed(callers)]
        names = Variables(frames).names
        TraceResult.add(error, failed=replace(operation.site, operation=name).location(names))
        if later and OVERWRITTEN in message:
            TraceResult.add(error, writer=later[min(later)].location(names))
