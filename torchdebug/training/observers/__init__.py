"""Checks watch a run and report on it. None changes a number.

To add one, write a `Subscriber` in a file of its own here, and add it to `checks_for`. A new kind of
finding goes into `findings` instead.
"""

from torchdebug.training.events import Subscriber
from torchdebug.training.observers.activations import ActivationSurvey
from torchdebug.training.observers.findings import Inspector
from torchdebug.training.observers.finite import StopIfNotFinite
from torchdebug.training.observers.leaks import LeakCheck
from torchdebug.training.observers.readback import Readback
from torchdebug.training.observers.records import StepFigures
from torchdebug.training.observers.tracing import Tracing
from torchdebug.training.state import RunState


def checks_for(state: RunState) -> list[Subscriber]:
    options = state.options
    readback = Readback()
    checks = [
        ActivationSurvey(state.models),
        LeakCheck(state),
        Inspector(state, readback) if options.checks else None,
        StepFigures(state, readback),
        StopIfNotFinite(state.models) if options.check_finite else None,
        Tracing() if options.trace else None,
    ]
    return [each for each in checks if each is not None]
