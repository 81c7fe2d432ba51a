"""A run: ties what the observer sees to steps, scopes, turns and the report."""

import gc
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchdebug._exceptions import OptionError
from torchdebug._oom import chain, is_sticky, out_of_memory
from torchdebug._sizes import format_size
from torchdebug._torch_private import unavailable
from torchdebug._torch_private.training import BACKWARD as WATCHING_BACKWARD
from torchdebug._torch_private.training import MODULE_CALLS, Backward
from torchdebug.errors.finite import FiniteCheck
from torchdebug.errors.trace import Tracer
from torchdebug.memory.census import among, family
from torchdebug.memory.leaks import LeakWatch
from torchdebug.memory.meter import meters
from torchdebug.reports.decision import Condition, Decision
from torchdebug.reports.leak import Leak
from torchdebug.reports.run import Activations, Ending, RunReport
from torchdebug.reports.run_context import RunContext
from torchdebug.training.appetite import parameters_of
from torchdebug.training.comparison import Comparison
from torchdebug.training.epochs import Epochs
from torchdebug.training.guard import UpdateGuard
from torchdebug.training.listener import Listener
from torchdebug.training.models import Models, device_of, is_plain_layer
from torchdebug.training.monitor import Monitor
from torchdebug.training.observer import Observer
from torchdebug.training.options import Options
from torchdebug.training.recovery import describe_failure
from torchdebug.training.rollback.savepoint import Savepoint
from torchdebug.training.scopes import Scopes
from torchdebug.training.sites import Role, Stop
from torchdebug.training.steps import BACKWARD, FORWARD, REST, UPDATE, Mark, Steps
from torchdebug.training.turn import Turn

_MOST_DECISIONS = 1000
_HALF_APPLIED = (
    "The optimizer's update of step {} failed half-way: some weights and optimizer state have changed and "
    "others have not. Restore them from a checkpoint; --snapshot step keeps a copy to go back to."
)


class Run:
    def __init__(self, options: Options, namespace: Mapping[str, Any], listener: Listener) -> None:
        self.options, self.listener, self._namespace = options, listener, namespace
        self.ending: Ending = "running"
        self.started = time.perf_counter()
        self.events = 0
        """Counts forward passes with gradients, backwards and updates."""
        self.expects_updates: bool | None = None
        self.before_first_step: Callable[[], object] | None = None
        self.release_tracebacks: Callable[[], object] = lambda: None
        self.turns: list[Turn] = []
        self.failed: tuple[BaseException, Turn] | None = None
        self.decisions: list[Decision] = []
        self.notes: dict[str, str] = {}
        self.monitor = Monitor(options.limit)
        self.steps = Steps(self.monitor, measures_all=options.log)
        self.models = Models(options.modules)
        self.scopes = Scopes(options.checkpoint, self.monitor, self.note)
        self.guard = UpdateGuard(self.monitor)
        self.comparison = Comparison(is_wanted=options.compare)
        self.epochs = Epochs(self)
        self._observer = Observer(self)
        self._finite = FiniteCheck() if options.check_finite else None
        self._tracer = Tracer() if options.trace else None
        self._optimizers: WeakKeyDictionary[Optimizer, None] = WeakKeyDictionary()
        self._error_notes: list[str] = []
        self._activations: tuple[Activations, ...] = ()
        self._leaks: LeakWatch | None = None
        self._leak: Leak | None = None
        self._seconds: float | None = None
        self._is_placed = self._in_closure = False
        self._undo = ExitStack()

    def __enter__(self) -> "Run":
        if Observer.active is not None:
            raise OptionError("a training run is already active; use %%train_step or TrainingRun, not both")
        for feature in (MODULE_CALLS, WATCHING_BACKWARD):
            if reason := unavailable(feature):
                self.note(reason)
        with ExitStack() as stack:
            stack.enter_context(self._observer.installed())
            stack.callback(self.monitor.close)
            if (device := self._likely_device()) is not None:
                self.monitor.move_to(device)
            self.epochs.reset()
            if self._tracer:
                stack.enter_context(self._tracer)
            self._undo = stack.pop_all()
        self.started = time.perf_counter()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> bool:
        is_stop = isinstance(error, Stop)
        try:
            try:
                self._conclude(None if is_stop else error)
            finally:
                self._undo.__exit__(kind, error, traceback)
        except Exception as ours:
            if error is None or is_stop:
                raise
            self.note(f"torchdebug failed while closing the run: {ours!r}")
        finally:
            self.listener.ended(self)
        return is_stop

    def report(self) -> RunReport:
        monitor = self.monitor
        return RunReport(
            ending=self.ending,
            device=monitor.meter.name,
            capacity=monitor.meter.capacity(),
            limit=monitor.limit,
            checkpoint=self.options.checkpoint,
            steps=self.steps.count,
            epochs=self.epochs.count,
            seconds=time.perf_counter() - self.started if self._seconds is None else self._seconds,
            peak=monitor.peak,
            reserved=monitor.reserved,
            spared=self.scopes.spared,
            resets=monitor.reset_count,
            freed=monitor.freed,
            history=tuple(self.steps.history),
            phases=self.steps.phases,
            reset_history=tuple(monitor.resets),
            activations=self._activations,
            decisions=tuple(self.decisions),
            comparison=tuple(self.comparison.trials.values()),
            other_peaks=monitor.other_peaks(),
            leak=self._leak,
            notes=tuple(self.notes.values()),
        )

    def note(self, sentence: str, *, topic: str | None = None, in_error: bool = False) -> None:
        """A later note on the same topic replaces the earlier."""
        self.notes[topic or sentence] = sentence
        self._error_notes += [sentence] * in_error

    def decide(self, decision: Decision, *, replacing: Decision | None = None) -> None:
        earlier = [each for each in self.decisions if each is not replacing]
        self.decisions = [*earlier, decision][-_MOST_DECISIONS:]
        self.listener.decided(self, decision)

    def savepoints(self) -> list[Savepoint]:
        return [turn.savepoint for turn in self.turns if turn.savepoint is not None]

    def meet_models(self, models: Mapping[str, nn.Module]) -> None:
        """Learn the names that the user has for models, before they are called."""
        for name, model in models.items():
            if self.models.place(model) is None:
                self.models.add(model, name)

    def optimizers(self) -> list[Optimizer]:
        """Those that have stepped; before any has, those that hold a model's parameters."""
        if self._optimizers:
            return list(self._optimizers)
        weights = {id(parameter) for _, parameter in self.models.parameters()}
        found = [each for each in among(gc.get_objects(), family(Optimizer)) if "param_groups" in vars(each)]
        holding = [each for each in found if not weights or weights & set(map(id, parameters_of(each)))]
        return holding[-1:]  # Earlier ones are left over from earlier cells.

    def is_device_usable(self) -> bool:
        if (device := self.monitor.meter.device).type != "cpu":
            try:
                torch.accelerator.synchronize(device)
            except RuntimeError:
                return False
        return True

    def begin_step(self) -> None:
        if (pause := self.before_first_step) is not None:
            self.before_first_step = None
            with self._observer.paused():
                pause()
        if self.guard.under_way is not None and not self._in_closure:
            self._note_half_applied()  # The user's own handler has swallowed the error.
        if not any(turn.site.role is Role.UNIT for turn in self.turns):
            self.end_complete_step()
            self.stop_if_done()
        if not self.steps.is_open:
            self.steps.open()

    def end_complete_step(self) -> None:
        """A step ends only when the next thing begins, since several optimizers may share one backward."""
        steps = self.steps
        if self._in_closure and self.guard.under_way is not None:
            return
        if steps.is_complete or (steps.has_backward and not self._expects_updates()):
            self._end_step()

    def stop_if_done(self) -> None:
        if self.options.max_steps is not None and self.steps.count >= self.options.max_steps:
            self.ending = "stopped"
            raise Stop

    def end_epoch(self) -> None:
        self.end_complete_step()
        for turn in self.turns:
            if turn.site.role is Role.UNKNOWN:
                turn.savepoint = None  # Each epoch has a snapshot of its own.
        self.epochs.end()

    def rewind(self, mark: Mark, epochs: int) -> None:
        self.guard.end()
        self._observer.forget_update()
        self.scopes.forget_pass()
        self.steps.rewind(mark)
        self.epochs.count = epochs
        if self._finite:
            self._finite.forget_losses()
        if self._tracer:
            self._tracer.next_step()

    def before_call(self, module: nn.Module, args: Any) -> bool:
        """For each outermost call. Returns whether it is part of training."""
        is_stateless = is_plain_layer(module) and not module.state_dict(keep_vars=True)
        for savepoint in () if is_stateless else self.savepoints():
            if id(module) not in savepoint.reach.seen:
                savepoint.include({type(module).__name__: module})
        if is_stateless or not torch.is_grad_enabled():
            return False
        # A transform or a frozen encoder, called on plain data.
        has_graph = any(isinstance(each, Tensor) and each.requires_grad for each in args)
        if not has_graph and not any(each.requires_grad for each in module.parameters()):
            return False
        if self.models.note_training(module):
            self._place(device_of(module))
        self.events += 1
        self.begin_step()
        self.steps.enter(FORWARD)
        for turn in self.turns:
            turn.has_forward = True
        return True

    @contextmanager
    def around_backward(self, backward: Backward, *, is_inside_call: bool) -> Iterator[None]:
        self.events += 1
        self._place(next((root.device for root in backward.roots if isinstance(root, Tensor)), None))
        if not is_inside_call:
            self.begin_step()
        turn = self.turns[-1] if self.turns else None
        if backward.accumulates:
            self._before_first_backward(backward)
            if self._finite:
                self._finite.add_losses(backward.roots)
        if turn is not None:
            turn.before_backward(backward)
        self.steps.enter(BACKWARD)
        with self.around_gradients(backward, is_nested=False):
            yield
        self.steps.enter(REST if backward.accumulates else FORWARD)
        if backward.accumulates:
            self.scopes.after_backward()
            if turn is not None:
                turn.after_backward()
                self.comparison.after_backward(turn)
            self.steps.has_backward = True
            if self._finite and not self._expects_updates():
                self._finite.check(self.models.parameters())

    @contextmanager
    def around_gradients(self, backward: Backward, *, is_nested: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for turn in self.turns:
                if turn.savepoint is not None and (not turn.has_snapshot or turn.split):
                    stack.enter_context(turn.savepoint.gradients.around(backward, is_nested=is_nested))
            yield

    @contextmanager
    def inside_closure(self) -> Iterator[None]:
        try:
            self._in_closure = True
            yield
        finally:
            self._in_closure = False

    def before_update(self, optimizer: Optimizer) -> None:
        self.events += 1
        self.steps.enter(UPDATE)
        if self.guard.under_way is optimizer:  # L-BFGS, after another evaluation.
            return
        self.expects_updates, self._optimizers[optimizer] = True, None
        if not self.steps.is_open:
            self.steps.open()
        # GradScaler hands a fused optimizer its verdict, and the kernel skips the step.
        if self._finite and not hasattr(optimizer, "found_inf"):
            names = {id(parameter): name for name, parameter in self.models.parameters()}
            numbered = enumerate(parameters_of(optimizer))
            self._finite.check(
                (names.get(id(each), f"parameter {number}"), each) for number, each in numbered
            )
        if self.options.retries and (wanted := self.guard.make_room(optimizer)):
            self._report_slimming(wanted)
        for turn in self.turns:
            if turn.has_snapshot and turn.savepoint is not None:
                turn.savepoint.include({type(optimizer).__name__: optimizer})
            turn.note_update(optimizer)
        self.guard.begin(optimizer)

    def after_update(self) -> None:
        self.guard.end()
        self.steps.enter(REST)
        self.steps.is_complete = self.steps.is_open
        for turn in self.turns:
            turn.note_updated()

    def after_rescaling(self) -> None:
        """A step that GradScaler skipped is a step all the same, and its infinities are no fault."""
        self.steps.is_complete = self.steps.is_open
        if self._finite:
            self._finite.forget_losses()

    def _likely_device(self) -> torch.device | None:
        """None if the cell may yet move its model to an accelerator."""
        devices = [device for model in self.models.known() if (device := device_of(model)) is not None]
        devices += [meter.device for meter in meters()[:-1]] if not devices else []
        accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
        if accelerators:
            return accelerators[0]
        return None if torch.accelerator.is_available() else torch.device("cpu")

    def _place(self, device: torch.device | None) -> None:
        if self._is_placed or device is None:
            return
        self._is_placed, before = True, self.monitor.meter.name
        self.monitor.move_to(device)
        for savepoint in self.savepoints():
            savepoint.include({})
        if self.monitor.meter.name != before:
            self.epochs.reset()
        for turn in self.turns:
            turn.start_allocated = (
                turn.start_allocated if self.monitor.meter.name == before else self.monitor.allocated()
            )

    def _before_first_backward(self, backward: Backward) -> None:
        if (survey := self._observer.survey) is not None:
            self._observer.survey = None
            self.models.check_globs()
            self._activations = survey.read(backward.roots)

    def _expects_updates(self) -> bool:
        if self.expects_updates is None:
            self.expects_updates = bool(self.optimizers())
        return self.expects_updates

    def _end_step(self) -> None:
        record = self.steps.close(keep_measuring=self.scopes.is_planning)
        self.scopes.is_planning = False
        if self._tracer:
            self._tracer.next_step()
        if record.allocated is not None:
            self._leaks = self._leaks or LeakWatch(self._namespace, self.monitor.meter)
            self._leaks.record(record.step, record.allocated)
        if self.options.log:
            figures = (("allocated", record.allocated), ("peak", record.peak), ("reserved", record.reserved))
            sizes = ", ".join(f"{name} {format_size(size or 0)}" for name, size in figures)
            self.listener.logged(f"step {record.step}: {sizes}, {record.seconds * 1000:,.0f} ms")
        if isinstance(self.options.reset, int) and record.step % self.options.reset == 0:
            self.epochs.reset()
        self.listener.stepped(self)

    def _report_slimming(self, wanted: int) -> None:
        monitor = self.monitor
        conditions = (
            Condition(True, "it was foreseen", "no weight had been written"),
            Condition(True, "one parameter's update fits"),
        )
        in_use, capacity = monitor.allocated(), monitor.limit or monitor.meter.capacity()
        action = "update one parameter at a time"
        self.decide(
            Decision(
                self.steps.count + 1, UPDATE, None, wanted, in_use, capacity, conditions, action, retried=True
            )
        )

    def _note_half_applied(self) -> None:
        self.note(_HALF_APPLIED.format(self.steps.count + 1), topic="half applied", in_error=True)
        self.guard.end()
        self._observer.forget_update()

    def _conclude(self, error: BaseException | None) -> None:
        self._seconds = time.perf_counter() - self.started
        if error is not None:
            self.ending = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        elif self.ending == "running":
            self.ending = "finished"
        if self.guard.under_way is not None:
            self._note_half_applied()
        step, phase = self.steps.count + 1, self.steps.phase
        is_broken = error is not None and any(map(is_sticky, chain(error)))
        try:
            if (
                error is not None
                and out_of_memory(error)
                and (self.failed is None or self.failed[0] is not error)
            ):
                reason = "it did not happen inside run.step"
                self.decide(
                    describe_failure(self, error, Condition(False, "the state can be restored", reason))
                )
            if not is_broken:
                self._settle(error)
        finally:
            if error is not None:
                decisions = (
                    [each for each in self.decisions if each.step == step] if out_of_memory(error) else []
                )
                notes = [*self._error_notes, *([str(self._leak)] if self._leak and decisions else [])]
                RunContext(step, phase, tuple(decisions), tuple(notes)).attach(error)

    def _settle(self, error: BaseException | None) -> None:
        steps, monitor = self.steps, self.monitor
        if steps.is_complete or (error is None and steps.has_backward and not steps.count):
            self._end_step()
        if self.events:
            monitor.read()
            self.epochs.end_run(is_whole=error is None)
        if self._leaks is not None:
            last = next((each for each in reversed(steps.history) if each.peak is not None), None)
            transient = (last.peak or 0) - (last.allocated or 0) if last else 0
            self._leak = self._leaks.verdict(limit=monitor.limit, transient=transient, error=error)
        if (
            self.events
            and self.options.checkpoint == "all"
            and not self.scopes.could_open
            and not self.scopes.has_refused
        ):
            self.note(
                "Checkpointing needs a call of a module that has children or a forward of its own: "
                "call model(x), and not model.forward(x) or single layers."
            )
