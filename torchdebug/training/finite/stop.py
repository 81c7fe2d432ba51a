"""Raises `FloatingPointError` at a loss, gradient or update that is not finite, with its explanation."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from torchdebug._torch_private import unavailable
from torchdebug._torch_private.compiler import inside_compiled_code
from torchdebug._torch_private.dispatch import WATCHING
from torchdebug._torch_private.graph import running_node
from torchdebug._torch_private.sharing import CHECKPOINTING
from torchdebug._torch_private.training import Backward
from torchdebug._util.describe import stored_values
from torchdebug._util.sizes import MIB
from torchdebug._util.text import listed, plain_message
from torchdebug.errors.trace_result import TraceResult
from torchdebug.reports.run import StepRecord
from torchdebug.training.events import Actor, Around, Call
from torchdebug.training.finite.buffers import BufferCopies, is_plain_float
from torchdebug.training.finite.check import FiniteCheck, has_elements, largest, read_largest, word_for
from torchdebug.training.finite.explaining import Batch, explain_into, named_tensors
from torchdebug.training.finite.recording import Recorder
from torchdebug.training.finite.samples import DrawnBatches
from torchdebug.training.finite.update import WeightCheck, why_spoilt
from torchdebug.training.state import RunState
from torchdebug.training.state.models import parameters_of

# Past either of these, the batches that a step has accumulated so far are checked, and dropped if finite.
_MOST_BYTES = 8 * MIB
_MOST_BATCHES = 64


class StopIfNotFinite(Actor):
    """`suspended` returns a context in which torch is as it is without the run."""

    def __init__(self, state: RunState, suspended: Callable[[], AbstractContextManager[None]]) -> None:
        self._state = state
        self._models = state.models
        self._suspended = suspended
        self._check = FiniteCheck()
        self._weights = WeightCheck()
        self._buffers = BufferCopies()
        self._recorder = Recorder()
        self._drawn = DrawnBatches()
        self._batches: list[Batch] = []
        self._accumulated = 0
        self._bytes = 0
        self._is_scaled = False
        self._has_culprit = False
        """Whether one of `_batches` is known not to be finite, so that later ones do not matter."""

    @contextmanager
    def around_run(self) -> Iterator[None]:
        try:
            with self._recorder.installed(), self._drawn.watching():
                yield
        finally:
            self._forget_step()
            self._drawn.forget()

    def around_call(self, call: Call) -> Around:
        if unavailable(WATCHING) or unavailable(CHECKPOINTING):
            return None
        if call.is_training:
            self._drop_finite_batches()
            self._buffers.save(call.module)
        return self._recorder.around_call(call)

    def call_returned(self, result: object) -> None:
        self._recorder.call_returned(result)

    def before_backward(self, backward: Backward) -> None:
        if not backward.accumulates:
            return
        recording = self._recorder.finish(backward.roots, backward.gradients)
        losses = [largest([loss]) for loss in backward.losses if has_elements(loss)]
        self._check.add_losses(losses)
        self._accumulated += 1
        self._is_scaled = backward.is_scaled
        if not self._has_culprit:
            self._batches.append(Batch(self._accumulated, recording, losses))
            if recording is not None:
                self._bytes += sum(each.numel() * each.itemsize for each in recording.data())

    def check_backward(self, backward: Backward) -> None:
        if not self._models.has_optimizer():
            self._stop_unless_finite(self._models.parameters())
            self._forget_batches()

    def before_scaled_step(self, scaler: GradScaler) -> None:
        self._stop_unless_finite(())  # Only the losses: scaled gradients may overflow harmlessly.

    def check_update(self, optimizer: Optimizer) -> None:
        self._recorder.stop()
        # GradScaler hands a fused optimizer its verdict, and the kernel skips the step.
        if not hasattr(optimizer, "found_inf"):
            self._stop_unless_finite(self._named(optimizer))
        self._weights.before_update(optimizer)
        self._forget_batches()

    def update_skipped(self, optimizer: Optimizer) -> None:
        self._forget_batches()

    def check_weights(self, optimizer: Optimizer) -> None:
        spoilt = self._weights.spoilt()
        if spoilt:
            names = {id(weight): name for name, weight in self._named(optimizer)}
            what = word_for(read_largest([each]) for each in spoilt)
            error = FloatingPointError(
                f"the update made {listed([names[id(each)] for each in spoilt])} {what}"
            )
            with self._explaining():
                TraceResult.add(error, remarks=tuple(why_spoilt(optimizer, spoilt[0])))
            raise error

    def step_ended(self, record: StepRecord) -> None:
        self._forget_step()
        self._drawn.forget_used()

    def rewound(self) -> None:
        self._check.forget_losses()
        self._forget_step()

    def forked(self) -> None:
        self._recorder.stop()

    def _named(self, optimizer: Optimizer) -> Iterator[tuple[str, Tensor]]:
        names = {id(parameter): name for name, parameter in self._models.parameters()}
        for number, parameter in enumerate(parameters_of(optimizer)):
            yield names.get(id(parameter), f"parameter {number}"), parameter

    def _stop_unless_finite(self, parameters: Iterable[tuple[str, Tensor]]) -> None:
        try:
            self._check.check(parameters)
        except FloatingPointError as error:
            self._recorder.forget()
            with self._explaining():
                self._clean_buffers()
            if self._can_repeat():
                with self._explaining(), self._suspended():
                    explain_into(error, self._batches, self._accumulated, self._drawn, self._state)
            self._forget_batches()
            raise

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Whatever goes wrong in the block, the user must still get their FloatingPointError."""
        try:
            yield
        except Exception as ours:
            reason = f"{type(ours).__name__}: {plain_message(ours)}".partition("\n")[0][:200]
            self._state.log.note(f"torchdebug could not finish its explanation ({reason}).", in_error=True)

    def _can_repeat(self) -> bool:
        """Other ranks would not join in a collective, and an update inside backward has changed weights."""
        distributed = torch.distributed
        if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
            return False
        return running_node() is None and not (self._models.runs_on_threads or inside_compiled_code())

    def _clean_buffers(self) -> None:
        """Put back the buffers that this step has spoilt, and name the tensors that still hold a NaN."""
        restored = {id(each) for each in self._buffers.restore_spoilt()}
        tensors = [pair for pair in named_tensors(self._models) if is_plain_float(pair[1])]
        put_back = [name for name, each in tensors if id(each) in restored]
        left = [name for name, each in tensors if math.isnan(read_largest([each]))]
        note = self._state.log.note
        if put_back:
            note(f"Put back as before this step, which had spoilt them: {listed(put_back)}.", in_error=True)
        if left:
            note(f"NaNs remain in {listed(left)}.", in_error=True)

    def _drop_finite_batches(self) -> None:
        if self._has_culprit or (self._bytes <= _MOST_BYTES and len(self._batches) <= _MOST_BATCHES):
            return
        tensors = [loss for batch in self._batches for loss in batch.losses]
        if not self._is_scaled:
            gradients = [each.grad for _, each in self._models.parameters() if each.grad is not None]
            tensors += filter(has_elements, map(stored_values, gradients))
        self._has_culprit = not math.isfinite(read_largest(tensors))
        if not self._has_culprit:
            self._batches = []
            self._bytes = 0

    def _forget_batches(self) -> None:
        self._batches = []
        self._accumulated = 0
        self._bytes = 0
        self._has_culprit = False

    def _forget_step(self) -> None:
        self._forget_batches()
        self._recorder.forget()
        self._buffers.forget()
