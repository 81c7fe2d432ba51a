"""Notes how each loss is computed, so that it can be computed again without the code around the model.

A call of a module is one `Step`, whatever happens inside it, and so is each operation between such calls and
backward. Only what autograd follows is noted. A step refers to earlier steps in place of their results, so
that no activation is kept, and holds every other tensor, such as the batch, by reference.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.weak import WeakIdKeyDictionary

from torchdebug._introspect.tensors import map_tensors, tensors_by_path, tensors_in
from torchdebug._torch_private import patches
from torchdebug._torch_private.autograd import NOT_IN_BACKWARD, backward_id
from torchdebug._torch_private.compiler import inside_compiled_code, transparent
from torchdebug._torch_private.dispatch import OperationMode, unobserved
from torchdebug._torch_private.losses import why_not_chunkable, wrapped_cross_entropy
from torchdebug._torch_private.operators import Operator, written_by
from torchdebug._torch_private.transforms import is_transformed
from torchdebug._util.randomness import Randomness
from torchdebug.errors.trace_result import OpCallSite
from torchdebug.recompute.saved import plain_storage
from torchdebug.training.events import Call
from torchdebug.watched.kept_call import KeptCall

_DEEPEST = 4
_MOST_ITEMS = 1000
_PLACEHOLDER = torch.empty(0, device="cpu")


class Result(NamedTuple):
    """Stands for one of the tensors that a step returned."""

    step: "Step"
    position: int


@dataclass(eq=False)
class Step:
    """A call of a module, or an operation outside any module."""

    number: int
    site: OpCallSite
    callee: KeptCall | Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    """With a placeholder for each tensor."""
    inputs: list[Result | Tensor]
    """What goes in place of each placeholder."""
    writers: "list[Step]"
    """Earlier steps that wrote to the inputs through other views."""
    written: set[int] = field(default_factory=set)
    """The positions of the inputs that it overwrites."""
    randomness: Randomness | None = None

    @property
    def module(self) -> nn.Module | None:
        return self.callee.module if isinstance(self.callee, KeptCall) else None

    def filled(self, inputs: Iterable[object]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments, with `inputs` in place of the placeholders."""
        remaining = iter(inputs)
        args, kwargs = map_tensors(lambda placeholder: next(remaining), self.arguments)
        return args, kwargs


@dataclass
class Recording:
    """The steps that led to one backward, in order."""

    steps: list[Step]
    roots: list[Result]
    gradients: list[Tensor | None]
    """What backward started from, for each root."""

    def data(self) -> list[Tensor]:
        """Return the tensors that came from outside, other than weights."""
        given = [each for step in self.steps for each in step.inputs if isinstance(each, Tensor)]
        return list({id(each): each for each in given if not isinstance(each, nn.Parameter)}.values())

    def modules(self) -> list[nn.Module]:
        called = [step.module for step in self.steps]
        return list({id(module): module for module in called if module is not None}.values())


def results_in(value: object) -> list[Tensor]:
    """Return the tensors that a step returned, in the order that a `Result` counts them in."""
    return [tensor for _, tensor in tensors_by_path(value, _MOST_ITEMS)[0]]


class Recorder(OperationMode):
    """Notes steps. It is a dispatch mode only from the return of a module to the next call or backward."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers = count()
        self._thread = threading.get_ident()
        self._results = WeakIdKeyDictionary()
        self._writers: WeakKeyDictionary[UntypedStorage, Step] = WeakKeyDictionary()
        self._call: Step | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """A large `cross_entropy` or `.float()` may become a custom Function, so each is noted as a whole."""
        try:
            if why_not_chunkable():
                yield
                return
            with (
                wrapped_cross_entropy(self._as_one_step(patches.CROSS_ENTROPY)),
                patches.FLOAT.wrapped(self._as_one_step(patches.FLOAT)),
            ):
                yield
        finally:
            self.forget()

    @contextmanager
    def around_call(self, call: Call) -> Iterator[None]:
        """Surround an outermost call. If `call_returned` comes inside, its result is followed."""
        was_active = self.is_active
        self.stop()
        if call.is_training or _is_differentiated(call.args, call.kwargs):
            here = OpCallSite.here("")
            site = OpCallSite("", here.filename, here.line, ())
            self._call = self._step(site, KeptCall(call.module, (), {}), call.args, call.kwargs)
        try:
            yield
        finally:
            if was_active or self._call is not None:
                self.start()
            self._call = None

    def call_returned(self, result: object) -> None:
        if self._call is not None:
            self._follow(self._call, [each if each.requires_grad else None for each in results_in(result)])

    def finish(self, roots: Iterable[Any], gradients: Iterable[Tensor | None]) -> Recording | None:
        """Return the steps behind the roots of a backward, or None if they are not all known."""
        self.stop()
        results = [self._results.get(root) if isinstance(root, Tensor) else None for root in roots]
        if not all(results):
            return None
        known = [result for result in results if result is not None]
        steps: set[Step] = set()
        pending = [result.step for result in known]
        while pending:
            step = pending.pop()
            if step not in steps:
                steps.add(step)
                pending += [each.step for each in step.inputs if isinstance(each, Result)]
                pending += step.writers
        return Recording(sorted(steps, key=lambda step: step.number), known, list(gradients))

    def forget(self) -> None:
        self.stop()
        self._results.clear()
        self._writers.clear()

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.name == "detach" or not _is_differentiated(args, kwargs):
            return operator.function(*args, **kwargs)
        written = written_by(operator, args, kwargs) if operator.written else []
        step = self._step(OpCallSite.here(""), operator.overload, args, kwargs, written)
        if operator.is_random:
            step.randomness = Randomness()
        result = operator.function(*args, **kwargs)
        self._follow(step, results_in(result))
        for storage in map(plain_storage, written):
            if storage is not None:
                self._writers[storage] = step
        return result

    def _as_one_step(self, patch: patches.Attribute) -> Callable[..., Any]:
        @transparent
        def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or inside_compiled_code():
                return original(*args, **kwargs)
            is_ours = self.is_active and threading.get_ident() == self._thread
            if not (is_ours and _is_differentiated(args, kwargs)):
                return original(*args, **kwargs)
            step = self._step(OpCallSite.here(""), partial(_call_current, patch), args, kwargs)
            self.stop()
            try:
                result = original(*args, **kwargs)
            finally:
                self.start()
            self._follow(step, [result])
            return result

        return call

    def _step(
        self,
        site: OpCallSite,
        callee: KeptCall | Callable[..., Any],
        args: Iterable[Any],
        kwargs: dict[str, Any],
        written: Iterable[Tensor] = (),
    ) -> Step:
        tensors: list[Tensor] = []

        def take(tensor: Tensor) -> Tensor:
            tensors.append(tensor)
            return _PLACEHOLDER

        step = Step(next(self._numbers), site, callee, map_tensors(take, (tuple(args), kwargs)), [], [])
        for position, tensor in enumerate(tensors):
            result = self._results.get(tensor) if tensor.requires_grad else None
            if result is not None:
                step.inputs.append(result)
                storage = plain_storage(tensor) if self._writers else None
                if storage is not None and storage in self._writers:
                    step.writers.append(self._writers[storage])
            elif any(tensor is each for each in written):
                step.written.add(position)
                with unobserved():
                    step.inputs.append(tensor.clone())
            else:
                step.inputs.append(_without_graph(tensor))
        return step

    def _follow(self, step: Step, results: Iterable[Tensor | None]) -> None:
        for position, tensor in enumerate(results):
            if tensor is not None and not isinstance(tensor, nn.Parameter):
                self._results[tensor] = Result(step, position)


def _is_differentiated(args: Any, kwargs: dict[str, Any]) -> bool:
    if not torch.is_grad_enabled() or backward_id() != NOT_IN_BACKWARD or is_transformed():
        return False
    return any(each.requires_grad for each in tensors_in((args, kwargs), _DEEPEST))


def _call_current(patch: patches.Attribute, *args: Any, **kwargs: Any) -> Any:
    return patch.current()(*args, **kwargs)


def _without_graph(tensor: Tensor) -> Tensor:
    if tensor.grad_fn is None:
        return tensor
    with unobserved():
        return tensor.detach().requires_grad_()
