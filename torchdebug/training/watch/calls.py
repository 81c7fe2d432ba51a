"""Keeps a step's outermost calls until its update, so that they can be made again and watched."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim import Optimizer

from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private.cuda import is_capturing
from torchdebug._torch_private.training import Backward
from torchdebug._util.sizes import MIB
from torchdebug.reports.run import StepRecord
from torchdebug.training.events import Call, Observer
from torchdebug.training.options import Options
from torchdebug.training.state.models import devices_of
from torchdebug.watched.kept_call import KeptCall

_DEEPEST = 4
_MOST_CALLS = 1000
_MOST_ACTIVATIONS = 4 * MIB


class StepCalls(Observer):
    """The training calls that led to the latest backward. Under accumulation, those of the last batch.

    Holding arguments must cost next to no memory while no one has asked to look. So by default only each
    module's last call is kept, and none whose arguments are large results that backward would have freed.
    """

    def __init__(self, options: Options) -> None:
        self.calls: list[KeptCall] = []
        """In the order in which they were made."""
        self.is_wanted = False
        """Set it when a pause is on its way."""
        self._is_always_wanted = bool(options.breaks)
        self._has_had_backward = False
        self._activations = 0

    @contextmanager
    def around_run(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._forget()

    def around_call(self, call: Call) -> None:
        if not (call.is_outermost and call.is_training) or is_capturing():
            return
        if self._has_had_backward:
            self._forget()
        if not (self.is_wanted or self._is_always_wanted):
            self.calls = [kept for kept in self.calls if kept.module is not call.module]
            if not self._is_cheap(call):
                return
        if len(self.calls) < _MOST_CALLS:
            self.calls.append(KeptCall(call.module, call.args, call.kwargs))

    def after_backward(self, backward: Backward) -> None:
        self._has_had_backward = True

    def after_update(self, optimizer: Optimizer) -> None:
        self._forget()

    def step_ended(self, record: StepRecord) -> None:
        self._forget()

    def rewound(self) -> None:
        self._forget()

    def _is_cheap(self, call: Call) -> bool:
        inputs = tensors_in((call.args, call.kwargs), _DEEPEST)
        results = [each for each in inputs if each.grad_fn is not None]
        if not results:
            return True
        if not devices_of(call.module):  # It has no weights, so it is a loss, and these are the logits.
            return False
        self._activations += sum(each.numel() * each.itemsize for each in results)
        return self._activations <= _MOST_ACTIVATIONS

    def _forget(self) -> None:
        self.calls = []
        self._has_had_backward = False
        self._activations = 0
