"""Records a forward with its backward, or an update: starts a log, marks events in it, and adds it up."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, UntypedStorage, nn

from torchdebug._introspect.tensors import rows_in
from torchdebug._torch_private.graph import next_number
from torchdebug.memory.moved import MOVED, moved_bytes
from torchdebug.reports.timeline import OTHER, STATE, WEIGHTS
from torchdebug.training.observers.profile.allocations import AllocationLog, Tag, bytes_on, storages_on
from torchdebug.training.observers.profile.stretch import Landmarks, Stretch
from torchdebug.training.state import RunState
from torchdebug.training.state.models import is_stateless


class Recording:
    """Logs allocations from its creation until `stop` or `finish`."""

    def __init__(self, state: RunState, outputs: Mapping[UntypedStorage, Tag], *, is_update: bool) -> None:
        """`outputs` has the storages that the model returned earlier, and that are still alive."""
        state.monitor.measure()
        self.is_update = is_update
        self.rows = 0
        self.shapes: list[tuple[int, ...]] = []
        self._state = state
        self._device = device = state.monitor.meter.device
        weights, gradients, optimizer_state = state.models.tensors()
        self._log = AllocationLog(device, weights)
        self.landmarks = None if is_update else Landmarks()
        for storage, tag in list(outputs.items()):
            self._log.enter(storage).tag = Tag.CACHE if tag == Tag.CACHE else Tag.OLD_OUTPUT
        self._tag_older(gradients, Tag.OLD_GRADIENT)
        self._trained = bytes_on(device, (each for each in weights if each.requires_grad))
        self._resting = {WEIGHTS: bytes_on(device, weights), STATE: bytes_on(device, optimizer_state)}
        self._start = state.monitor.meter.read()
        self._has_moved = bool(MOVED)
        self._in_use = self._start.allocated + moved_bytes()
        self._log.start()

    def tag(self, tensors: Iterable[Tensor], tag: Tag) -> None:
        """Say what these tensors are, if the log has them. An old gradient stays one."""
        for storage in storages_on(self._device, tensors):
            block = self._log.block_of(storage)
            if block is not None and block.tag != Tag.OLD_GRADIENT:
                block.tag = tag

    def note_inputs(self, inputs: list[Tensor]) -> None:
        self.rows = rows_in(inputs)
        self.shapes = [tuple(each.shape) for each in inputs if not each.is_nested]
        # A small slice of a data set takes no memory of its own.
        whole = [each for each in inputs if 2 * each.nbytes > bytes_on(self._device, [each])]
        self._tag_older(whole, Tag.INPUT)

    @contextmanager
    def running(self, module: nn.Module) -> Iterator[None]:
        """Mark the start and the end of a module's call. One that raises is left open."""
        marks = self.landmarks
        log = self._log
        path = self._state.models.path_of(module)
        assert marks is not None
        _, caller = marks.by_time[-1]
        started = log.time
        name = caller if path is None else self._state.models.name_of(path)
        marks.by_time.append((started, name))
        is_layer = next(module.children(), None) is None and next(module.parameters(), None) is not None
        marks.depth += 1
        with marks.owners.running(name):
            yield
        marks.depth -= 1
        marks.by_time.append((log.time, caller))
        is_model_without_layers = marks.depth == 0 and marks.head_end <= started and not is_stateless(module)
        if is_layer or is_model_without_layers:
            marks.head_start = started if is_layer else log.time
            marks.head_end = log.time
            marks.head_end_node = next_number()

    def begin_backward(self) -> None:
        if self.landmarks is not None and self.landmarks.backward is None:
            self.landmarks.backward = self._log.time
            self._log.is_in_backward = True

    def stop(self) -> None:
        self._log.stop()
        self._log.close()

    def finish(self, *, is_cut_short: bool) -> Stretch:
        _, gradients, optimizer_state = self._state.models.tensors()
        if self.is_update:
            self.tag(optimizer_state, Tag.NEW_STATE)
        else:
            self.tag(gradients, Tag.NEW_GRADIENT)
        self.stop()
        older = sum(block.nbytes for block in self._log.blocks if block.born < 0)
        resting = {**self._resting, OTHER: max(0, self._in_use - older - sum(self._resting.values()))}
        stretch = Stretch(self._log, resting, self._trained, self.landmarks)
        peak = self._state.monitor.meter.read().peak
        # The meter's peak is the whole step's, so it may come from before this stretch.
        is_own_peak = peak > self._start.peak or peak < stretch.peak
        if is_own_peak and not (is_cut_short or self._has_moved or MOVED):
            stretch.match_peak(peak)
        return stretch

    def _tag_older(self, tensors: Iterable[Tensor], tag: Tag) -> None:
        """Enter tensors that were allocated before the log began. One that has a tag keeps it."""
        for storage in storages_on(self._device, tensors):
            block = self._log.enter(storage)
            if block.born < 0 and block.tag is None:
                block.tag = tag
