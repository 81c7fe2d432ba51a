"""Chooses what to profile, keeps the highest step, and says where its memory went and what would fit."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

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
from torchdebug.reports.timeline import ACTIVATIONS, EVALUATION, KINDS, OTHER, WEIGHTS, Advice, Timeline
from torchdebug.training.checkpointing import Checkpointing
from torchdebug.training.events import Around, Call, Observer
from torchdebug.training.observers.profile.advice import advice_for
from torchdebug.training.observers.profile.allocations import storages_on
from torchdebug.training.observers.profile.batch_size import BatchEstimate
from torchdebug.training.observers.profile.recording import Recording, bytes_of, model_bytes
from torchdebug.training.observers.profile.stretch import CACHE, OLD_OUTPUT, OUTPUT, ProfiledStep, Stretch
from torchdebug.training.recovery.optimizer import memory
from torchdebug.training.state import RunState
from torchdebug.training.watch.loaders import LoaderPasses

_FIRST_STEPS = 2
_PASSES_A_STEP = 2
# An input or a peak has to be this many times the largest so far to be profiled.
_GROWTH = 1.05
_SHORT_SHARE = 0.8
_ROOMY_SHARE = 0.6
_DEEPEST = 4


class Profiler(Observer):
    """Profiles the first two steps, and later ones that have a larger input or follow a higher peak."""

    def __init__(self, state: RunState, checkpointing: Checkpointing, loaders: LoaderPasses) -> None:
        self._state = state
        self._steps = state.steps
        self._monitor = state.monitor
        self._checkpointing = checkpointing
        self._recording: Recording | None = None
        self._step = ProfiledStep(1)
        self._highest: ProfiledStep | None = None
        self._abandoned: ProfiledStep | None = None
        self._inputs: tuple[int, list[tuple[int, ...]]] = 0, []
        self._outputs: weakref.WeakKeyDictionary[UntypedStorage, str] = weakref.WeakKeyDictionary()
        self._largest_input = 0
        self._largest_evaluated = 0
        self._highest_seen = 0
        self._plain_peak = 0
        self._spared_peak = 0
        """What the peak would be if scopes had spared nothing."""
        self._is_due = self._is_on = not (unavailable(WATCHING) or unavailable(CHECKPOINTING))
        self._is_in_pass = False
        self._batch = BatchEstimate(state, checkpointing, loaders)
        self._has_failed_evaluating = False
        self._has_moved_evaluating = False
        self._evaluation: dict[str, int] = {}
        self._graph_in_evaluation = 0
        self._unused_graph = 0
        self._budget = 0
        self._fields: dict[str, Any] = {}

    @contextmanager
    def around_run(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.forked()

    def around_call(self, call: Call) -> Around:
        if call.is_outermost and self._is_on:
            self._has_failed_evaluating = False
            if self._steps.phase == EVALUATION:
                return self._evaluating(call)
            if call.is_training:
                return self._training(call)
        recording = self._recording
        return (
            recording.running(call.module) if recording and recording.landmarks and call.is_training else None
        )

    def call_returned(self, result: object) -> None:
        if self._is_in_pass:
            values = (
                result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else ()
            )
            for tensors, tag in ((tensors_in(result, 2), OUTPUT), (_cached(values), CACHE)):
                found = [each for each in tensors if each.dim()]
                self._outputs.update(dict.fromkeys(storages_on(self._monitor.meter.device, found), tag))
                if self._recording is not None:
                    self._recording.tag(found, tag)

    def before_backward(self, backward: Backward) -> None:
        self._unused_graph = 0
        if self._recording is not None and backward.accumulates:
            self._recording.begin_backward()

    def after_backward(self, backward: Backward) -> None:
        self._is_in_pass = False
        if self._recording is not None and self._recording.landmarks is not None:
            stretch = self._finish()
            ours = self._checkpointing
            start, end = stretch.phases.get("loss", (0, stretch.length))
            plain = int(stretch.total[max(0, start - 1) : end + 1].max()) + ours.spared_by_loss
            self._plain_peak = max(self._plain_peak, plain)
            self._spared_peak = max(self._spared_peak, plain + ours.spared_by_scopes)
            if stretch is self._step.forward:
                self._step.whole_logits = ours.whole_logits

    def before_update(self, optimizer: Optimizer) -> None:
        if self._step.forward is not None and self._recording is None:
            self._start(is_update=True)
            if memory.is_known(optimizer):
                device = self._monitor.meter.device
                needs = memory.state_to_come(optimizer, device, with_gradient=True)
                needs += memory.temporaries(optimizer, device, one_at_a_time=False) * _is_foreach(optimizer)
                self._plain_peak = max(
                    self._plain_peak, self._monitor.allocated() + moved_bytes() + sum(needs)
                )

    def after_update(self, optimizer: Optimizer) -> None:
        if self._recording is not None and self._recording.landmarks is None:
            self._finish()

    def step_ended(self, record: StepRecord) -> None:
        self._stop()
        step = self._step
        self._step = ProfiledStep(record.step + 1)
        self._abandoned = None
        if step.forward is not None:
            step.unprofiled_peak = (record.peak or 0) * ((record.peak or 0) > _GROWTH * step.peak)
            self._keep(step)
        self._is_due = record.step < _FIRST_STEPS or (record.peak or 0) > _GROWTH * max(
            self._highest_seen, step.peak
        )
        self._highest_seen = max(self._highest_seen, step.peak, (record.peak or 0) * self._is_due)
        if record.step == 1:  # An evaluation before it did not have the optimizer's state beside it.
            self._largest_evaluated = 0

    def decided(self, decision: Decision) -> None:
        self._has_moved_evaluating |= decision.phase == EVALUATION and bool(MOVED)

    def rewound(self) -> None:
        if self._recording is not None:
            self._finish(has_failed=True)
            self._abandoned = self._step
        self._step = ProfiledStep(self._steps.count + 1)
        self._is_in_pass = False
        self._is_due = True

    def forked(self) -> None:
        self._is_on = False
        self._stop()

    def run_ended(self, error: BaseException | None) -> None:
        shortage = None if error is None else out_of_memory(error)
        self._has_failed_evaluating &= shortage is not None
        if error is not None and shortage is not None and not self._has_failed_evaluating:
            if self._recording is not None:
                if self._recording.landmarks is not None:
                    self._recording.landmarks.failed_in_loss = failed_in_loss(error)
                for frame in frames_of(error.__traceback__):
                    self._recording.tag(_cached(frame.locals.values()), CACHE)
                self._finish(has_failed=True, is_wanted=True)
            failed = self._step if self._step.stretches else self._abandoned
            if failed is not None:
                failed.wanted = shortage.wanted or 0
                self._highest = failed
        elif self._highest is None and self._recording is not None:
            self._finish(has_failed=True)
            self._highest = self._step
        self._stop()
        self._graph_in_evaluation = max(self._graph_in_evaluation, self._unused_graph * bool(shortage))
        self._fields = self._describe(
            has_run_out=shortage is not None, wanted=(shortage and shortage.wanted) or 0
        )

    def report_fields(self) -> dict[str, Any]:
        return self._fields

    @contextmanager
    def _training(self, call: Call) -> Iterator[None]:
        inputs = list(tensors_in((call.args, call.kwargs), _DEEPEST))
        if not self._is_in_pass:
            self._begin_pass(call.module, inputs)
        is_evaluation = not call.module.training and any(
            each.requires_grad for each in call.module.parameters()
        )
        if not is_evaluation and self._unused_graph and self._steps.count:  # No backward came of it.
            self._graph_in_evaluation = max(self._graph_in_evaluation, self._unused_graph)
        with ExitStack() as stack:
            if self._recording is not None and self._recording.landmarks is not None:
                stack.enter_context(self._recording.running(call.module))
            before = self._monitor.allocated() if is_evaluation else 0
            yield
            self._unused_graph = self._monitor.allocated() - before if is_evaluation else 0

    def _begin_pass(self, model: nn.Module, inputs: list[Any]) -> None:
        self._stop()
        self._is_in_pass, size = True, sum(each.numel() for each in inputs)
        if size > _GROWTH * self._largest_input or (self._is_due and self._step.passes < _PASSES_A_STEP):
            self._largest_input = max(self._largest_input, size)
            self._step.passes += 1
            self._inputs = rows_in(inputs), [tuple(each.shape) for each in inputs if not each.is_nested]
            self._batch.note_model(model)
            self._start(is_update=False).tag_inputs(inputs)
        self._outputs.clear()

    @contextmanager
    def _evaluating(self, call: Call) -> Iterator[None]:
        size = sum(each.numel() for each in tensors_in((call.args, call.kwargs), _DEEPEST))
        self._has_failed_evaluating = True
        with ExitStack() as stack:
            if size > _GROWTH * self._largest_evaluated:
                self._largest_evaluated = size
                stack.enter_context(self._monitor.measuring())
                self._evaluation = self._at_rest(call.module)
            else:
                self._monitor.rest()
            yield
        self._has_failed_evaluating = False

    def _start(self, *, is_update: bool) -> Recording:
        known = [(storage, CACHE if tag == CACHE else OLD_OUTPUT) for storage, tag in self._outputs.items()]
        self._recording = Recording(self._state, known, is_update=is_update)
        self.wants_submodules = not is_update
        return self._recording

    def _stop(self) -> None:
        if self._recording is not None:
            self._recording.stop()
        self._recording = None
        self.wants_submodules = False

    def _finish(self, *, has_failed: bool = False, is_wanted: bool = False) -> Stretch:
        """The stretch becomes the step's if it is the highest of its kind, or `is_wanted`."""
        assert self._recording is not None
        stretch = self._recording.finish(has_failed=has_failed)
        step = self._step
        self._stop()
        if stretch.landmarks is None:
            if is_wanted or step.update is None or stretch.peak > step.update.peak:
                step.update = stretch
        elif is_wanted or step.forward is None or stretch.peak > step.forward.peak:
            step.forward, (step.rows, step.shapes) = stretch, self._inputs
            step.update = None if is_wanted else step.update
        return stretch

    def _keep(self, step: ProfiledStep) -> None:
        self._budget = self._monitor.obtainable()
        self._batch.note_step(step, self._budget)
        if self._highest is None or step.peak >= self._highest.peak:
            self._highest = step
        self._fields = self._describe(has_run_out=False)

    def _at_rest(self, model: nn.Module) -> dict[str, int]:
        if self._steps.count:
            sizes = model_bytes(self._state)
        else:  # The run may not know the model yet, and looking for an optimizer is slow.
            sizes = {WEIGHTS: bytes_of(storages_on(self._monitor.meter.device, model.parameters()))}
        return {**sizes, OTHER: max(0, self._monitor.allocated() + moved_bytes() - sum(sizes.values()))}

    def _evaluation_activations(self) -> int:
        return max(0, self._monitor.peak - sum(self._evaluation.values()))

    def _halving_evaluation(self, wanted: int) -> Advice:
        return Advice("halve the evaluation's batch", (self._evaluation_activations() + wanted) // 2)

    def _describe(self, *, has_run_out: bool, wanted: int = 0) -> dict[str, Any]:
        if (step := self._highest) is None:
            return (
                {"is_short": True, "advice": (self._halving_evaluation(wanted),)}
                if self._has_failed_evaluating and has_run_out
                else {}
            )
        peak = self._monitor.peak
        evaluated = max((each.peak for each in self._steps.evaluations), default=0)
        top = max(step.stretches, key=lambda each: each.peak) if step.wanted is None else step.stretches[-1]
        time = int(top.total.argmax()) if step.wanted is None else top.length - 1
        place = top.phase_at(time), top.module_at(time)
        breakdown = {kind: int(top.levels[kind][time]) for kind in KINDS}
        moments = tuple(moment for each in step.stretches for moment in each.moments())
        timeline = Timeline(step.number, moments, *place, step.wanted)
        is_evaluation = self._has_failed_evaluating or evaluated >= peak > step.peak
        if step.wanted is None and self._evaluation and is_evaluation:
            place = EVALUATION, None
            breakdown = dict.fromkeys(KINDS, 0) | self._evaluation
            breakdown[ACTIVATIONS] = self._evaluation_activations()
        elif step.wanted is None:
            breakdown[OTHER] += max(0, peak - sum(breakdown.values()))
        budget = self._budget or self._monitor.obtainable()
        is_short = (
            has_run_out or max(peak, step.peak) > _SHORT_SHARE * budget or bool(self._state.log.decisions)
        )
        if place[0] != EVALUATION:
            is_checkpointed = self._checkpointing.mode != "off"
            advice = list(advice_for(step.stretches, is_checkpointed=is_checkpointed, wanted=step.wanted))
        else:
            advice = [self._halving_evaluation(wanted)]
        if self._graph_in_evaluation > 0:
            advice.append(Advice("evaluate under `torch.no_grad()`", self._graph_in_evaluation))
        is_one_batch_size = self._largest_evaluated == self._largest_input
        # The peak of an evaluation leaves out what it moved to the host, so it says too little.
        has_no_basis = self._has_failed_evaluating or self._has_moved_evaluating or has_run_out
        is_sampled = self._monitor.meter.is_peak_sampled()
        plain_peak = max(
            self._plain_peak, step.peak, peak, evaluated + self._checkpointing.spared_in_evaluation
        )
        for (
            decision
        ) in self._state.log.decisions:  # Plain torch would have needed what there was no room for.
            if decision.retried and (decision.wanted or 0) <= decision.capacity:
                plain_peak = max(plain_peak, decision.in_use + (decision.wanted or 0))
        has_room = peak < _ROOMY_SHARE * budget and not is_sampled
        if not self._checkpointing.has_stepped_aside:
            plain_peak = max(plain_peak, self._spared_peak)
        return {
            "timeline": timeline,
            "peak_place": place,
            "breakdown": breakdown,
            "plain_peak": None if has_run_out or is_sampled else plain_peak,
            **(
                {} if has_no_basis or is_sampled else self._batch.report_fields(evaluated * is_one_batch_size)
            ),
            "is_short": is_short,
            "advice": tuple(sorted(advice, key=lambda each: -each.nbytes)) if is_short else (),
            "could_be_faster": self._checkpointing.always_recomputes and has_room,
        }


def _cached(values: Iterable[object]) -> Iterator[Tensor]:
    """Yield the tensors of the key-value caches, of the kind that transformers has, among these values."""
    for value in values:
        if type(value).__name__.endswith("Cache") and type(value).__module__.startswith("transformers."):
            yield from tensors_in([vars(layer) for layer in getattr(value, "layers", [value])], 3)


def _is_foreach(optimizer: Optimizer) -> bool:
    """Otherwise torchdebug leaves the update's temporaries as they are, and the profile has them."""
    return any(prefers_foreach(group["params"]) or group.get("foreach") for group in optimizer.param_groups)
