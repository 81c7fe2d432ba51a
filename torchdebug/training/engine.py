"""A run: the parts that it is made of, and its steps from start to end."""

import gc
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from types import TracebackType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from torchdebug._exceptions import OptionError
from torchdebug._sizes import format_size
from torchdebug.errors.finite import FiniteCheck
from torchdebug.errors.trace import Tracer
from torchdebug.memory.census import among, family
from torchdebug.memory.meter import meters
from torchdebug.reports.run import Ending, RunReport
from torchdebug.training.appetite import parameters_of
from torchdebug.training.comparison import Comparison
from torchdebug.training.conclusion import Observations, conclude, report_of
from torchdebug.training.distributed.ranks import Ranks
from torchdebug.training.epochs import Epochs
from torchdebug.training.guard import UpdateGuard
from torchdebug.training.listener import Listener
from torchdebug.training.models import Models, device_of
from torchdebug.training.monitor import Monitor
from torchdebug.training.observer import Observer
from torchdebug.training.options import Options
from torchdebug.training.record import Record
from torchdebug.training.rollback.savepoint import Savepoint
from torchdebug.training.scopes import Scopes
from torchdebug.training.sites import Role, Stop
from torchdebug.training.steps import Mark, Steps
from torchdebug.training.turn import Turn


class Run:
    def __init__(self, options: Options, namespace: Mapping[str, Any], listener: Listener) -> None:
        self.options, self.listener = options, listener
        self.ending: Ending = "running"
        self.started = time.perf_counter()
        self.events = 0
        """Counts forward passes with gradients, backwards and updates."""
        self.expects_updates: bool | None = None
        self.before_first_step: Callable[[], object] | None = None
        self.release_tracebacks: Callable[[], object] = lambda: None
        self.turns: list[Turn] = []
        self.failed: tuple[BaseException, Turn] | None = None
        """The error on its way out, and the turn that has had its say about it."""
        self.stepped: WeakKeyDictionary[Optimizer, None] = WeakKeyDictionary()
        self.first_leaves: set[int] = set()
        """The ids of what the first backward reached: the weights, where there is no module."""
        self.record = Record(partial(listener.decided, self))
        self.monitor = Monitor(options.limit)
        self.observations = Observations(namespace)
        self.steps = Steps(self.monitor, measures_all=options.log)
        self.models = Models(options.modules)
        self.scopes = Scopes(options.checkpoint, self.monitor, self.record.note)
        self.guard = UpdateGuard(self.monitor, self.record)
        self.comparison = Comparison(is_wanted=options.compare)
        self.epochs = Epochs(self)
        self.ranks = Ranks(retries=options.retries > 0)
        self.finite = FiniteCheck() if options.check_finite else None
        self._tracer = Tracer() if options.trace else None
        self._observer = Observer(self)
        self._is_placed = False
        self._undo = ExitStack()

    def __enter__(self) -> "Run":
        if Observer.active is not None:
            raise OptionError("a training run is already active; use %%train_step or TrainingRun, not both")
        with ExitStack() as stack:
            stack.enter_context(self._observer.installed())
            stack.callback(self.monitor.close)
            if (device := self._likely_device()) is not None:
                self.monitor.move_to(device)
            self.epochs.reset()
            if self._tracer:
                stack.enter_context(self._tracer)
            stack.callback(self.ranks.stop)
            self.ranks.start()
            for model in self.models.known():
                self.ranks.meet(model)
            self.listener.started(self)
            self._undo = stack.pop_all()
        self.started = time.perf_counter()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> bool:
        is_stop = isinstance(error, Stop)
        try:
            conclude(self, None if is_stop else error)
        finally:
            self._undo.__exit__(kind, error, traceback)
            self.listener.ended(self)
        return is_stop

    def report(self) -> RunReport:
        return report_of(self)

    def savepoints(self) -> list[Savepoint]:
        return [turn.savepoint for turn in self.turns if turn.savepoint is not None]

    def meet_models(self, models: Mapping[str, nn.Module]) -> None:
        """Learn the names that the user has for models, before they are called."""
        unknown = [(name, model) for name, model in models.items() if self.models.place(model) is None]
        # A whole model goes before a variable that holds one of its parts.
        for name, model in sorted(unknown, key=lambda pair: -len(list(pair[1].modules()))):
            if self.models.place(model) is None:
                self.models.add(model, name)
                if Observer.active is self._observer:
                    self.ranks.meet(model)

    def optimizers(self) -> list[Optimizer]:
        """Those that have stepped; before any has, the newest that holds a trained model's parameters."""
        if self.stepped:
            return list(self.stepped)
        weights = {id(parameter) for _, parameter in self.models.parameters()} or self.first_leaves
        found = [each for each in among(gc.get_objects(), family(Optimizer)) if "param_groups" in vars(each)]
        return [each for each in found if not weights or weights & set(map(id, parameters_of(each)))][-1:]

    def has_optimizer(self) -> bool:
        if self.expects_updates is None:
            self.expects_updates = bool(self.optimizers())
        return self.expects_updates

    def place(self, device: torch.device | None) -> None:
        """The first training seen tells which device to watch."""
        if self._is_placed or device is None:
            return
        self._is_placed, guessed = True, self.monitor.meter.name
        self.monitor.move_to(device)
        for savepoint in self.savepoints():
            savepoint.journal.randomness.add_started_devices()
        if self.monitor.meter.name != guessed:
            self.epochs.reset()
            for turn in self.turns:
                turn.start_allocated = self.monitor.allocated()

    def begin_step(self) -> None:
        self.failed = None  # The user's own handler has dealt with it.
        if (pause := self.before_first_step) is not None:
            self.before_first_step, paused_at = None, time.perf_counter()
            with self._observer.paused():
                pause()
            self.started += time.perf_counter() - paused_at
        if self.guard.abandon(self.steps.count + 1):
            self._observer.forget_update()
        if not any(turn.site.role is Role.UNIT for turn in self.turns):
            self.end_complete_step()
            self.stop_if_done()
        if not self.steps.is_open:
            self.steps.open()

    def end_complete_step(self) -> None:
        """A step ends only when the next thing begins, since several optimizers may share one backward."""
        steps = self.steps
        if self.guard.under_way is None and (
            steps.is_complete or (steps.has_backward and not self.has_optimizer())
        ):
            self.end_step()

    def end_step(self) -> None:
        record = self.steps.close(keep_measuring=self.scopes.is_planning)
        self.scopes.is_planning = False
        if self._tracer:
            self._tracer.next_step()
        self.observations.add_step(record, self.monitor.meter)
        if self.options.log:
            figures = (("allocated", record.allocated), ("peak", record.peak), ("reserved", record.reserved))
            sizes = ", ".join(f"{name} {format_size(size or 0)}" for name, size in figures)
            self.listener.logged(self, f"step {record.step}: {sizes}, {record.seconds * 1000:,.0f} ms")
        if isinstance(self.options.reset, int) and record.step % self.options.reset == 0:
            self.epochs.reset()
        self.listener.stepped(self)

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
        if self.finite:
            self.finite.forget_losses()
        if self._tracer:
            self._tracer.next_step()

    def _likely_device(self) -> torch.device | None:
        """None if the cell may yet move its model to an accelerator."""
        devices = [device for model in self.models.known() if (device := device_of(model)) is not None]
        devices = devices or [meter.device for meter in meters()]
        if accelerators := [device for device in devices if device.type not in ("cpu", "meta")]:
            return accelerators[0]
        return None if torch.accelerator.is_available() else torch.device("cpu")
