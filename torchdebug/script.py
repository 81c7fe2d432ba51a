"""`TrainingRun`: what `%%train_step` does, for scripts."""

import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import Any, Literal, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from torch import nn
from torch.optim import Optimizer

from torchdebug._util.exceptions import OptionError
from torchdebug._util.text import as_keywords
from torchdebug.reports.run import RunReport
from torchdebug.reports.run_summary import summary
from torchdebug.reports.text import to_text
from torchdebug.shell.break_prompt import BreakPrompt
from torchdebug.training.options import Options
from torchdebug.training.output.listener import TextListener
from torchdebug.training.pausing.paused import Paused
from torchdebug.training.recovery.rerun.unit import RetryUnit
from torchdebug.training.recovery.rerun.usage import Usage
from torchdebug.training.run import Run
from torchdebug.training.watch.loops import Loop, Role

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

logger = logging.getLogger("torchdebug")


class TrainingRun:
    """Trains inside checkpoint scopes, watches memory, and survives running out of it.

        with torchdebug.TrainingRun(model, optimizer, checkpoint="fit") as run:
            for batch in loader:
                loss = run.step(train_step, batch)
        run.report.save("run.html")

    The options are those of `%%train_step`. Models and optimizers are also found as they are used, so
    naming them is optional; give a list for several. Messages go to the logger "torchdebug".

    Raises `ValueError` for an option that cannot be used.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module] | None = None,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        *,
        repeat: int = 1,
        max_steps: int | None = None,
        checkpoint: Literal["all", "fit", "off"] = "all",
        modules: str | Sequence[str] = (),
        limit: str | int | None = None,
        host_limit: str | int | None = None,
        reset: Literal["never", "epoch"] | int = "epoch",
        retries: int | None = None,
        split: bool = False,
        snapshot: Literal["step", "epoch"] | None = None,
        snapshot_dir: str | os.PathLike[str] | None = None,
        checks: bool = True,
        check_finite: bool = False,
        trace: bool = False,
        compare: bool = False,
        shell: bool = False,
        log: bool = False,
        breaks: int | str | Sequence[int | str] = (),
    ) -> None:
        self._options = Options(
            repeat=repeat,
            max_steps=max_steps,
            checkpoint=checkpoint,
            modules=(modules,) if isinstance(modules, str) else tuple(modules),
            limit=limit,
            host_limit=host_limit,
            reset=reset,
            retries=retries,
            split=split,
            snapshot=snapshot,
            snapshot_dir=snapshot_dir,
            checks=checks,
            check_finite=check_finite,
            trace=trace,
            compare=compare,
            log=log,
            breaks=(breaks,) if isinstance(breaks, int | str) else tuple(breaks),
        )
        # Weakly, so that the user's `del` frees them.
        self._models = WeakValueDictionary(_named("model", model, nn.Module))
        self._optimizers = WeakValueDictionary(_named("optimizer", optimizer, Optimizer))
        self._opens_shell = shell
        self._run: Run | None = None
        self._report: RunReport | None = None
        self._units: dict[object, RetryUnit] = {}

    @property
    def report(self) -> RunReport:
        """The run so far, or the whole of it once the block has been left."""
        return self._report or self._active().report()

    def __enter__(self) -> "TrainingRun":
        caller = sys._getframe(1)
        host = BreakPrompt() if self._options.breaks else None
        run = Run(self._options, caller.f_globals, _Logged(), host=host)
        run.state.models.register(self._models)
        if self._models:
            run.state.models.check_globs()
        if Paused.current is not None:
            Paused.current.stop()
        if self._opens_shell:
            from torchdebug.shell.debug_shell import debug_shell  # It imports IPython.

            debug_shell(caller)
        self._run = run.__enter__()
        self._report = None
        self._units = {}
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> bool:
        run = self._active()
        try:
            return run.__exit__(kind, error, traceback)
        finally:
            self._run = None
            self._report = run.report()
            run.retries.forget_failure()

    def step(
        self, function: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Call `function` as a step that can be retried, and return its result. `split` cuts the arguments.

        At `max_steps` the next call leaves the `with` block, without an error.
        """
        run = self._active()
        if not callable(function):
            raise OptionError("run.step takes the function and its arguments: run.step(train_step, batch)")
        names = _argument_names(function, len(args))
        fixed: dict[str, Any] = {**self._models, **self._optimizers, "the step function": function}
        batch: dict[str, Any] = {**dict(zip(names, args, strict=True)), **kwargs}
        unit = self._unit(function)
        unit.usage = Usage(frozenset(fixed | batch), assigned=frozenset(batch), lookups=tuple(fixed))
        unit.batch = tuple(batch)
        try:
            for _ in range(self._options.repeat):
                run.state.steps.stop_if_done()
                unit.namespace = fixed | batch
                for attempt in run.retries.attempts(unit):
                    with attempt:
                        positional = [unit.namespace[name] for name in names]
                        keywords = {name: unit.namespace[name] for name in kwargs}
                        result = function(*positional, **keywords)
        finally:
            unit.namespace = {}
        return result

    @contextmanager
    def epoch(self) -> Iterator[None]:
        """Mark the block as one epoch: caches are reset after it, and `snapshot_dir` gets a file."""
        run = self._active()
        run.loaders.is_wanted = False
        yield
        run.state.epochs.end()

    def _unit(self, function: object) -> RetryUnit:
        # By its code, since a lambda in the loop is a new function each time.
        key = getattr(function, "__code__", type(function))
        if key not in self._units:
            loop = Loop(Role.UNKNOWN, is_function=True, has_trained=True)
            self._units[key] = RetryUnit(loop, {}, Usage())
        return self._units[key]

    def _active(self) -> Run:
        if self._run is None:
            raise RuntimeError("the run is not active: use it as `with TrainingRun(...) as run:`")
        return self._run


class _Logged(TextListener):
    is_scripts = True

    def __init__(self) -> None:
        super().__init__(
            lambda text: _log(logging.INFO, text), lambda text: _log(logging.WARNING, as_keywords(text))
        )

    def ended(self) -> None:
        super().ended()
        progress = self.run.progress()
        if progress.has_trained and not progress.rank:
            _log(logging.INFO, to_text(summary(self.run.report(), lists_findings=False)))


def _log(level: int, text: str) -> None:
    """A script that never set logging up still gets to see its run."""
    if logger.hasHandlers() or logger.level:
        logger.log(level, text)
    else:
        print(text, file=sys.stderr)


def _named(noun: str, given: Any, kind: type) -> dict[str, Any]:
    """Return the models or optimizers given, under names such as `model`, or `model0` and `model1`."""
    if given is None:
        return {}
    items = list(given) if isinstance(given, list | tuple) else [given]
    if wrong := [item for item in items if not isinstance(item, kind)]:
        raise OptionError(
            f"{noun} must be a torch {kind.__name__} or a list of them, not {type(wrong[0]).__name__}"
        )
    return {noun if len(items) == 1 else f"{noun}{number}": item for number, item in enumerate(items)}


def _argument_names(function: Callable[..., Any], count: int) -> list[str]:
    code = getattr(function, "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    if inspect.ismethod(function):
        names = names[1:]
    return [names[index] if index < len(names) else f"args[{index}]" for index in range(count)]
