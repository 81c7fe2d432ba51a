"""Chooses which steps to profile, and records them for the `Summary`.

A *pass* is a forward with its backward. Under gradient accumulation a step has several.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from torchdebug._introspect.frames import frames_of
from torchdebug._introspect.tensors import rows_in, tensors_in
from torchdebug._torch_private import unavailable
from torchdebug._torch_private.autograd import CHECKPOINTING
from torchdebug._torch_private.dispatch import WATCHING
from torchdebug._torch_private.training import Backward, prefers_foreach
from torchdebug._util.oom import out_of_memory
from torchdebug.errors.module_stack import failed_in_loss
from torchdebug.memory.moved import MOVED, moved_bytes
from torchdebug.reports.decision import Decision
from torchdebug.reports.run import StepRecord
from torchdebug.reports.timeline import EVALUATION, GRADIENTS, OTHER, STATE, WEIGHTS
from torchdebug.training.checkpointing import Checkpointing
from torchdebug.training.events import Around, Call, Observer
from torchdebug.training.observers.profile.allocations import Tag, bytes_on, storages_on
from torchdebug.training.observers.profile.recording import Recording
from torchdebug.training.observers.profile.stretch import ProfiledStep, Stretch
from torchdebug.training.observers.profile.summary import Summary
from torchdebug.training.recovery.optimizer import memory
from torchdebug.training.state import RunState
from torchdebug.training.watch.loaders import LoaderPasses

_FIRST_STEPS = 2
_PASSES_A_STEP = 2
# An input or a peak has to be this many times the largest so far to be profiled.
_GROWTH = 1.05
_INPUT_DEPTH = 4


class Profiler(Observer):
    """Profiles the first two steps, and later ones that have a larger input or follow a higher peak."""

    def __init__(self, state: RunState, checkpointing: Checkpointing, loaders: LoaderPasses) -> None:
        self._state = state
        self._steps = state.steps
        self._monitor = state.monitor
        self._checkpointing = checkpointing
        self._summary = Summary(state, checkpointing, loaders)
        self._evaluation = self._summary.evaluation
        self._holders = self._summary.holders
        self._fields: dict[str, Any] = {}
        self._is_on = not (unavailable(WATCHING) or unavailable(CHECKPOINTING))
        self._is_due = True  # Whether to profile this step even if its input is no larger.
        self._is_in_pass = False
        self._highest_peak = 0
        self._recording: Recording | None = None
        self._step = ProfiledStep(1)
        self._abandoned: ProfiledStep | None = None
        """The attempt at this step that was rolled back, if there was one."""
        self._outputs: weakref.WeakKeyDictionary[UntypedStorage, Tag] = weakref.WeakKeyDictionary()
        """The storages that the latest pass returned, with their tags."""
        self._unused_graph = 0
        """The bytes that the latest call in eval mode left allocated, until a backward follows."""

    @contextmanager
    def around_run(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.forked()

    def around_call(self, call: Call) -> Around:
        if call.is_outermost and self._is_on:
            self._evaluation.is_unfinished = False
            if self._steps.phase == EVALUATION:
                return self._evaluating(call)
            if call.is_training:
                return self._training(call)
        return self._marking(call.module) if call.is_training else None

    def call_returned(self, result: object) -> None:
        if self._is_in_pass:
            self._tag_outputs(tensors_in(result, 2), Tag.OUTPUT)
            if isinstance(result, dict):
                self._tag_outputs(_cache_tensors(result.values()), Tag.CACHE)
            elif isinstance(result, tuple):
                self._tag_outputs(_cache_tensors(result), Tag.CACHE)

    def before_backward(self, backward: Backward) -> None:
        self._unused_graph = 0
        if self._recording is not None and backward.accumulates:
            self._recording.begin_backward()

    def after_backward(self, backward: Backward) -> None:
        self._is_in_pass = False
        if self._recording is not None and not self._recording.is_update:
            stretch = self._finish()
            self._summary.note_pass(stretch)
            if stretch is self._step.forward:
                self._step.logits = self._checkpointing.logits

    def before_update(self, optimizer: Optimizer) -> None:
        if self._step.forward is not None and self._recording is None:
            self._start(is_update=True)
            if memory.is_known(optimizer):
                needs = _plain_update_needs(optimizer, self._monitor.meter.device)
                self._summary.note_plain_peak(self._monitor.allocated() + moved_bytes() + needs)

    def after_update(self, optimizer: Optimizer) -> None:
        if self._recording is not None and self._recording.is_update:
            self._finish()

    def step_ended(self, record: StepRecord) -> None:
        self._stop()
        step = self._step
        self._step = ProfiledStep(record.step + 1)
        self._abandoned = None
        self._evaluation.end()
        self._holders.take_if_due()
        peak = record.peak or 0
        if step.forward is not None:
            if peak > _GROWTH * step.peak:
                step.unprofiled_peak = peak
            self._summary.note_step(step)
            self._fields = self._summary.report_fields()
            self._highest_peak = max(self._highest_peak, step.peak)
        self._is_due = record.step < _FIRST_STEPS or peak > _GROWTH * self._highest_peak
        if self._is_due:
            self._highest_peak = max(self._highest_peak, peak)
        if record.step == 1:  # An evaluation before it did not have the optimizer's state beside it.
            self._evaluation.largest_input = 0

    def decided(self, decision: Decision) -> None:
        self._holders.is_due = True
        if decision.phase == EVALUATION and MOVED:
            self._evaluation.has_moved_to_host = True

    def rewound(self) -> None:
        if self._recording is not None:
            self._finish(is_cut_short=True)
            self._abandoned = self._step
        self._step = ProfiledStep(self._steps.count + 1)
        self._is_in_pass = False
        self._is_due = True

    def forked(self) -> None:
        self._is_on = False
        self._stop()

    def run_ended(self, error: BaseException | None) -> None:
        shortage = None if error is None else out_of_memory(error)
        wanted = None
        if shortage is None:
            self._evaluation.is_unfinished = False
        else:
            wanted = shortage.wanted or 0
            self._note_unused_graph()
        if error is not None and wanted is not None and not self._evaluation.is_unfinished:
            self._keep_failed_step(error, wanted)
        elif self._summary.highest is None and self._recording is not None:
            self._finish(is_cut_short=True)
            self._summary.highest = self._step
        self._stop()
        if shortage is not None:
            self._holders.take(error)
        else:
            self._holders.is_due |= self._summary.is_near_budget
            self._holders.take_if_due()
        self._fields = self._summary.report_fields(wanted)

    def report_fields(self) -> dict[str, Any]:
        return self._fields

    @contextmanager
    def _training(self, call: Call) -> Iterator[None]:
        """Surround a call that builds a graph. In eval mode, it may be a validation that lacks `no_grad`."""
        model = call.module
        inputs = list(tensors_in((call.args, call.kwargs), _INPUT_DEPTH))
        if not self._is_in_pass:
            self._begin_pass(model, inputs)
        in_eval_mode = not model.training and any(each.requires_grad for each in model.parameters())
        if self._unused_graph and self._steps.count and not in_eval_mode:
            self._note_unused_graph()
        with self._marking(model) or nullcontext():
            before = self._monitor.allocated() if in_eval_mode else 0
            yield
            self._unused_graph = self._monitor.allocated() - before if in_eval_mode else 0

    @contextmanager
    def _evaluating(self, call: Call) -> Iterator[None]:
        evaluation = self._evaluation
        inputs = list(tensors_in((call.args, call.kwargs), _INPUT_DEPTH))
        size = sum(each.numel() for each in inputs)
        self._holders.take_if_due()
        if self._monitor.is_exact:
            evaluation.note_call(self._monitor.allocated() + moved_bytes())
        evaluation.is_unfinished = True
        if size > _GROWTH * evaluation.largest_input:
            evaluation.largest_input = size
            evaluation.rows = rows_in(inputs)
            evaluation.one_call = 0
            with self._monitor.measuring():
                evaluation.at_rest = self._bytes_at_rest(call.module)
                before = self._monitor.allocated()
                yield
                evaluation.one_call = self._monitor.meter.read().peak - before
        else:
            self._monitor.rest()
            yield
        evaluation.is_unfinished = False

    def _marking(self, module: nn.Module) -> Around:
        if self._recording is None or self._recording.is_update:
            return None
        return self._recording.running(module)

    def _begin_pass(self, model: nn.Module, inputs: list[Tensor]) -> None:
        self._stop()
        self._is_in_pass = True
        size = sum(each.numel() for each in inputs)
        is_larger = size > _GROWTH * self._summary.largest_input
        if is_larger or (self._is_due and self._step.passes < _PASSES_A_STEP):
            self._summary.largest_input = max(self._summary.largest_input, size)
            self._summary.batch.note_model(model)
            self._step.passes += 1
            self._start(is_update=False).note_inputs(inputs)
        self._outputs.clear()

    def _tag_outputs(self, tensors: Iterable[Tensor], tag: Tag) -> None:
        outputs = [each for each in tensors if each.dim()]  # A scalar is the loss.
        self._outputs.update(dict.fromkeys(storages_on(self._monitor.meter.device, outputs), tag))
        if self._recording is not None:
            self._recording.tag(outputs, tag)

    def _note_unused_graph(self) -> None:
        self._evaluation.needless_graph = max(self._evaluation.needless_graph, self._unused_graph)

    def _start(self, *, is_update: bool) -> Recording:
        self._recording = Recording(self._state, self._outputs, is_update=is_update)
        self.wants_submodules = not is_update
        return self._recording

    def _stop(self) -> None:
        if self._recording is not None:
            self._recording.stop()
        self._recording = None
        self.wants_submodules = False

    def _finish(self, *, is_cut_short: bool = False, has_run_out: bool = False) -> Stretch:
        """End the recording. The step keeps its highest pass and update, or the one that ran out."""
        recording = self._recording
        assert recording is not None
        stretch = recording.finish(is_cut_short=is_cut_short)
        self._stop()
        step = self._step
        if recording.is_update:
            if has_run_out or step.update is None or stretch.peak > step.update.peak:
                step.update = stretch
        elif has_run_out or step.forward is None or stretch.peak > step.forward.peak:
            step.forward = stretch
            step.rows = recording.rows
            step.shapes = recording.shapes
            if has_run_out:
                step.update = None
        return stretch

    def _keep_failed_step(self, error: BaseException, wanted: int) -> None:
        """Have the report describe the step that ran out of memory, even if another was higher."""
        if self._recording is not None:
            if self._recording.landmarks is not None:
                self._recording.landmarks.failed_in_loss = failed_in_loss(error)
            for frame in frames_of(error.__traceback__):
                self._recording.tag(_cache_tensors(frame.locals.values()), Tag.CACHE)
            self._finish(is_cut_short=True, has_run_out=True)
        failed = self._step if self._step.stretches else self._abandoned
        if failed is not None:
            failed.wanted = wanted
            self._summary.highest = failed

    def _bytes_at_rest(self, model: nn.Module) -> dict[str, int]:
        device = self._monitor.meter.device
        if self._steps.count:
            kinds = zip((WEIGHTS, GRADIENTS, STATE), self._state.models.tensors(), strict=True)
            sizes = {kind: bytes_on(device, tensors) for kind, tensors in kinds}
        else:  # The run may not know the model yet, and looking for an optimizer is slow.
            sizes = {WEIGHTS: bytes_on(device, model.parameters())}
        return {**sizes, OTHER: max(0, self._monitor.allocated() + moved_bytes() - sum(sizes.values()))}


def _cache_tensors(values: Iterable[object]) -> Iterator[Tensor]:
    """Yield the tensors of the key-value caches, of the kind that transformers has, among these values."""
    for value in values:
        if type(value).__name__.endswith("Cache") and type(value).__module__.startswith("transformers."):
            yield from tensors_in([vars(layer) for layer in getattr(value, "layers", [value])], 3)


def _plain_update_needs(optimizer: Optimizer, device: torch.device) -> int:
    """Return the bytes that the coming update would allocate without torchdebug."""
    sizes = memory.state_to_come(optimizer, device, with_gradient=True)
    # Only a foreach update is given smaller temporaries. The recording sees those of any other as they are.
    if any(prefers_foreach(group["params"]) or group.get("foreach") for group in optimizer.param_groups):
        sizes += memory.temporaries(optimizer, device, one_at_a_time=False)
    return sum(sizes)
