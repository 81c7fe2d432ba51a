"""Observers watch a run and report on it. None changes a number.

To add one, write an `Observer` in a file of its own here, and add it to `observers_for`. A new kind of
finding goes into `findings` instead.
"""

from torchdebug.training.checkpointing import Checkpointing
from torchdebug.training.events import Observer
from torchdebug.training.observers.activations import ActivationSurvey
from torchdebug.training.observers.findings.runner import CheckRunner
from torchdebug.training.observers.layers.sampler import LayerSampler
from torchdebug.training.observers.leaks import LeakCheck
from torchdebug.training.observers.profile.profiler import Profiler
from torchdebug.training.observers.readback import Readback
from torchdebug.training.observers.tracing import Tracing
from torchdebug.training.state import RunState
from torchdebug.training.watch.loaders import LoaderPasses


def observers_for(
    state: RunState, checkpointing: Checkpointing, loaders: LoaderPasses, readback: Readback
) -> list[Observer]:
    """Return the observers that the run's options ask for."""
    observers = [
        ActivationSurvey(state.models),
        LeakCheck(state),
        Profiler(state, checkpointing, loaders),
    ]
    if state.options.checks:
        observers.append(LayerSampler(state, readback))
        observers.append(CheckRunner(state, readback))
    if state.options.trace:
        observers.append(Tracing())
    return observers
