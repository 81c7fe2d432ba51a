"""Computes a recorded loss again under the tracer, to find where its NaN or infinity began.

It must fit where the step did. So forward alone stores nothing, a large loss goes by chunks if it did in the
step, and backward recomputes its activations and throws the weights' gradients away.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from traceback import walk_stack
from types import GeneratorType, TracebackType
from typing import Any

import torch
from torch import Tensor

from torchdebug._introspect.frames import frames_of, library_of
from torchdebug._torch_private.formulas import with_plain_operators
from torchdebug._torch_private.graph import roots_of, walk
from torchdebug.errors.origins import Origin, are_finite
from torchdebug.errors.trace import Tracer
from torchdebug.errors.trace_result import OpCallSite
from torchdebug.logits.patches import LogitsPatches, why_unavailable
from torchdebug.recompute.saved import unpack
from torchdebug.recompute.scope import gradient_checkpoint_scope
from torchdebug.training.finite.recording import Recording, Result, Step, results_in
from torchdebug.watched.kept_call import KeptCall, with_usual_switches
from torchdebug.watched.unchanged import unchanged


class FirstNonFinite(BaseException):
    """Stops a repeat at the operation to blame. A post-mortem can open the frames of its traceback."""


class Repeater:
    """Repeats one recording, with or without its backward, and leaves everything as it was.

    `names` has words for the tensors from outside. `saves_memory` is whether the run checkpoints.
    """

    def __init__(
        self, recording: Recording, names: list[tuple[Tensor, str]], *, has_backward: bool, saves_memory: bool
    ) -> None:
        self._recording = recording
        self._names = names
        self._has_backward = has_backward
        self._saves_memory = saves_memory and not why_unavailable()

    def origin(self, replaced: Mapping[int, Tensor] | None = None) -> Origin | None:
        """Return None if all is finite. `replaced` has, by `id`, stand-ins for tensors of the data."""
        tracer = Tracer()
        with self._tracing(tracer, stores=self._has_backward):
            for tensor, name in self._names:
                tracer.origins.name(tensor, name)
            # The graph must be gone when the block ends, or the logits that it holds would be copied.
            return self._blamed(tracer, replaced or {})

    def stopped_at(self, origin: Origin) -> FirstNonFinite | None:
        """Go forward as far as the operation of `origin`, and return an exception with its live frames."""
        wanted = origin.location

        def stop(site: OpCallSite, outputs: list[Tensor]) -> None:
            if (site.filename, site.line, site.modules) != (wanted.filename, wanted.line, wanted.modules):
                return
            if origin.in_gradient or (site.operation == wanted.operation and not are_finite(outputs)):
                raise FirstNonFinite(f"the batch was computed again, as far as {site.operation}")

        tracer = Tracer(stop)
        with self._tracing(tracer, stores=False):
            try:
                self._forward(tracer, {}, stores=False)
            except FirstNonFinite as stopped:
                _end_checkpoints(stopped.__traceback__)
                stopped.__context__ = None  # That is the error which will have this as its own context.
                return stopped.with_traceback(_from_the_caller(stopped.__traceback__))
        return None

    def _blamed(self, tracer: Tracer, replaced: Mapping[int, Tensor]) -> Origin | None:
        roots = self._forward(tracer, replaced, stores=self._has_backward)
        if not are_finite(roots):
            return tracer.origins.blamed(roots)
        if not self._has_backward:
            return None
        with self._discarding_gradients(roots) as are_all_finite:
            torch.autograd.backward(roots, self._recording.gradients)
        return None if all(are_all_finite) else tracer.origins.blamed([])

    @contextmanager
    def _tracing(self, tracer: Tracer, *, stores: bool) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(with_usual_switches())
            stack.enter_context(with_plain_operators())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(unchanged(*self._recording.modules(), inputs=self._recording.data()))
            if self._saves_memory:
                # A loss goes by chunks only under the saved-tensor hooks that it is told of.
                logits = LogitsPatches(lambda: True, unpack if stores else _refuse, lambda note: None)
                stack.enter_context(logits.installed())
            if not stores:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, _refuse))
            stack.enter_context(tracer)
            yield

    def _forward(self, tracer: Tracer, replaced: Mapping[int, Tensor], *, stores: bool) -> list[Tensor]:
        steps = self._recording.steps
        roots = self._recording.roots
        last_user: dict[Result, Step | None] = {}
        for step in steps:
            last_user |= {each: step for each in step.inputs if isinstance(each, Result)}
        last_user |= dict.fromkeys(roots)
        values: dict[Result, Tensor] = {}
        for step in steps:
            tracer.stand_in_for(step.site)
            scope = gradient_checkpoint_scope if stores and self._saves_memory else nullcontext
            values |= _run(step, _inputs_of(step, values, replaced), scope)
            values = {
                result: each for result, each in values.items() if last_user.get(result, step) is not step
            }
        return [values[root] for root in roots]

    @contextmanager
    def _discarding_gradients(self, roots: list[Tensor]) -> Iterator[list[bool]]:
        """Keep backward from adding to any `.grad`. The list is told whether each gradient was finite."""
        are_all_finite: list[bool] = []

        def discard(gradients: tuple[Any, ...]) -> tuple[None, ...]:
            are_all_finite.append(are_finite(gradients))
            return (None,) * len(gradients)

        # A reentrant checkpoint's weights are not in the graph until backward gets there.
        weights = [weight for module in self._recording.modules() for weight in module.parameters()]
        leaves = [node for node in walk(roots_of([*roots, *weights])) if hasattr(node, "variable")]
        with ExitStack() as hooks:
            for node in leaves:
                hooks.enter_context(node.register_prehook(discard))
            yield are_all_finite


def _inputs_of(step: Step, values: Mapping[Result, Tensor], replaced: Mapping[int, Tensor]) -> list[Tensor]:
    inputs = []
    for position, each in enumerate(step.inputs):
        if isinstance(each, Result):
            inputs.append(values[each])
        else:
            tensor = replaced.get(id(each), each)
            inputs.append(tensor.clone() if position in step.written else tensor)
    return inputs


def _run(
    step: Step, inputs: list[Tensor], scope: Callable[[], AbstractContextManager[object]]
) -> dict[Result, Tensor]:
    args, kwargs = step.filled(inputs)
    if isinstance(step.callee, KeptCall):
        returned = step.callee.call_with(args, kwargs, scope())
    else:
        if step.randomness is not None:
            step.randomness.restore()
        returned = step.callee(*args, **kwargs)
    return {Result(step, position): tensor for position, tensor in enumerate(results_in(returned))}


def _end_checkpoints(traceback: TracebackType | None) -> None:
    """In torch 2.11 a checkpoint that raises leaves its saved-tensor hooks on while its frame is alive."""
    for frame in reversed(frames_of(traceback)):
        if frame.runs("torch.utils.checkpoint"):
            for value in frame.locals.values():
                if type(value) is GeneratorType and value.gi_code.co_filename == frame.code.co_filename:
                    value.close()


def _from_the_caller(traceback: TracebackType | None) -> TracebackType:
    """Start at the frame that asked for the update. A post-mortem names modules by the variables there."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    caller = next(frame for frame in frames if library_of(frame) not in ("torch", "torchdebug", "contextlib"))
    return TracebackType(traceback, caller, caller.f_lasti, caller.f_lineno)


def _refuse(nothing: None) -> Tensor:
    raise RuntimeError("the model's forward computes gradients")
