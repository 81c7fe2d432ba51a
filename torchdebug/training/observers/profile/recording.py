"""Records one stretch of a step: starts the log, marks what happens in it, and adds it up."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, UntypedStorage, nn

from torchdebug._torch_private.sequence import next_number
from torchdebug.memory.moved import MOVED, moved_bytes
from torchdebug.reports.timeline import GRADIENTS, OTHER, STATE, WEIGHTS
from torchdebug.training.observers.profile.allocations import AllocationLog, storages_on
from torchdebug.training.observers.profile.stretch import (
    INPUT,
    NEW_GRADIENT,
    NEW_STATE,
    OLD_GRADIENT,
    Landmarks,
    Stretch,
)
from torchdebug.training.state import RunState
from torchdebug.training.state.models import is_stateless


def bytes_of(storages: Iterable[UntypedStorage]) -> int:
    return sum({id(storage): storage.nbytes() for storage in storages}.values())


def model_bytes(state: RunState) -> dict[str, int]:
    """Return the bytes of the weights, the gradients and the optimizers' state on the run's device."""
    kinds = zip((WEIGHTS, GRADIENTS, STATE), state.models.tensors(), strict=True)
    return {kind: bytes_of(storages_on(state.monitor.meter.device, each)) for kind, each in kinds}


class Recording:
    def __init__(
        self, state: RunState, known: Iterable[tuple[UntypedStorage, str]], *, is_update: bool
    ) -> None:
        """`known` has the storages of earlier outputs, each with its tag."""
        state.monitor.measure()
        self._state = state
        self._device = state.monitor.meter.device
        weights, gradients, optimizer_state = state.models.tensors()
        self._log = AllocationLog(self._device, weights)
        self.landmarks = None if is_update else Landmarks()
        for storage, tag in known:
            self._log.enter(storage).tag = tag
        self.tag(gradients, OLD_GRADIENT)
        self._trained = self._bytes(each for each in weights if each.requires_grad)
        self._resting = {WEIGHTS: self._bytes(weights), STATE: self._bytes(optimizer_state)}
        self._start = state.monitor.meter.read()
        self._has_moved = bool(MOVED)
        self._in_use = self._start.allocated + moved_bytes()
        self._log.start()

    def tag(self, tensors: Iterable[Tensor], tag: str) -> None:
        for storage in storages_on(self._device, tensors):
            if tag in (INPUT, OLD_GRADIENT):  # These are older than the log, or else are known already.
                block = self._log.block_of(storage) or self._log.enter(storage)
                block.tag = block.tag or tag * (block.born < 0)
            elif (found := self._log.block_of(storage)) and found.tag != OLD_GRADIENT:
                found.tag = tag

    def tag_inputs(self, tensors: Iterable[Tensor]) -> None:
        """A slice of a data set takes no memory of its own."""
        sized = ((each, storages_on(self._device, [each])) for each in tensors)
        self.tag([each for each, found in sized if 2 * each.nbytes > bytes_of(found)], INPUT)

    @contextmanager
    def running(self, module: nn.Module) -> Iterator[None]:
        marks = self.landmarks
        log = self._log
        path = self._state.models.path_of(module)
        assert marks is not None
        caller = marks.by_time[-1][2]
        started = log.time
        name = caller if path is None else self._state.models.name_of(path)
        marks.by_time.append((started, next_number(), name))
        is_layer = next(module.children(), None) is None and next(module.parameters(), None) is not None
        marks.depth += 1
        yield
        marks.depth -= 1
        marks.by_time.append((log.time, next_number(), caller))
        if is_layer or (not marks.depth and marks.head_end <= started and not is_stateless(module)):
            marks.head_start = started if is_layer else log.time
            marks.head_end, marks.head_end_node = log.time, next_number()

    def begin_backward(self) -> None:
        if self.landmarks is not None and self.landmarks.backward is None:
            self.landmarks.backward = self._log.time
            self._log.is_in_backward = True

    def stop(self) -> None:
        self._log.stop()
        self._log.close()

    def finish(self, *, has_failed: bool) -> Stretch:
        _, gradients, optimizer_state = self._state.models.tensors()
        if self.landmarks is None:
            self.tag(optimizer_state, NEW_STATE)
        else:
            self.tag(gradients, NEW_GRADIENT)
        self.stop()
        older = sum(block.nbytes for block in self._log.blocks if block.born < 0)
        resting = {**self._resting, OTHER: max(0, self._in_use - older - sum(self._resting.values()))}
        stretch = Stretch(self._log, resting, self._trained, self.landmarks)
        peak = self._state.monitor.meter.read().peak
        if not (has_failed or self._has_moved or MOVED) and (peak > self._start.peak or peak < stretch.peak):
            stretch.match(peak)
        return stretch

    def _bytes(self, tensors: Iterable[Tensor]) -> int:
        return bytes_of(storages_on(self._device, tensors))
