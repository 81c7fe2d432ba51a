"""A run's view of memory: its device's meter, the limit, and cache resets."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from torchdebug._util.sizes import parse_size
from torchdebug.memory.meter import CpuMeter, Meter, meter_for, meters
from torchdebug.memory.reset import reset_devices
from torchdebug.memory.segments import expand_segments
from torchdebug.reports.memory import DeviceReset, Reading
from torchdebug.reports.run import ResetRecord
from torchdebug.reports.timeline import EVALUATION
from torchdebug.training.state.sampling import GROWTH_OF_TENSORS, sampler_for

_MOST_RESETS_KEPT = 1000
# The share of a GPU that a plan leaves to gaps between blocks.
_FRAGMENTATION = 0.05


class Monitor:
    """Owns the meter of the device that is trained on, the limit, and the record of cache resets.

    A model may span several GPUs. The first is plotted, and each has the limit.
    """

    def __init__(self, limit: str | int | None) -> None:
        self._size = None if limit is None else parse_size(limit)
        self._sampler = sampler_for(CpuMeter())
        self.meter = self._sampler.meter
        self.limit: int | None = None
        self.peak = 0
        self.reserved = 0
        self.freed = 0
        self.reset_count = 0
        self.resets: list[ResetRecord] = []
        self.seconds_resetting = 0.0
        self.release_tracebacks: Callable[[], object] | None = None
        self.further: list[Meter] = []
        """The meters of the model's other devices."""
        self._is_selected = False
        self._is_wanted_exact = False
        self._limits: ExitStack | None = None
        self._undo_expanding: Callable[[], None] | None = None
        self._cpu_budget: int | None = None
        self._after_full_reset = 0
        self._resident = 0
        """From the latest reading, as asking the system takes a noticeable share of a short step."""

    @property
    def is_exact(self) -> bool:
        return self.meter.is_exact

    def move_to(self, device: torch.device) -> None:
        meter = meter_for(device)
        if meter.name != self.meter.name:
            self.close()
            self._sampler = sampler_for(meter)
            self.meter = self._sampler.meter
            self.peak = 0
            self.reserved = 0
            self.freed = 0
            self.reset_count = 0
            self.resets.clear()
            self.meter.reset_peak()
        self.impose_limit()

    def guess(self, device: torch.device) -> bool:
        """Switch from the CPU to this accelerator, unless `select` has been called. Return whether it did."""
        if self._is_selected or self.meter.name != "cpu" or meter_for(device).name == "cpu":
            return False
        self.move_to(device)
        return True

    def select(self, devices: Sequence[torch.device]) -> bool | None:
        """Fix the devices to watch. Return whether the first of them is new; on later calls, None."""
        if self._is_selected or not devices:
            return None
        self._is_selected = True
        guessed = self.meter.name
        self.lift_limit()
        self.further = [meter_for(device) for device in devices[1:]]
        self.move_to(devices[0])
        return self.meter.name != guessed

    def impose_limit(self) -> None:
        if self._size is not None and self._limits is None:
            self.limit = self._size.of(self.meter.capacity())
            self._limits = ExitStack()
            for meter in (self.meter, *self.further):
                self._limits.callback(meter.impose(self.limit))
            self._make_exact()

    def lift_limit(self) -> None:
        if self._limits is not None:
            self._limits.close()
            self._limits = None

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Lift the limit for the block, and leave what it allocates out of the peak."""
        self.meter.read()
        was_limited = self._limits is not None
        self.lift_limit()
        try:
            yield
        finally:
            self.meter.skip_to_now()
            if was_limited:
                self.impose_limit()

    def close(self) -> None:
        self.lift_limit()
        if self._undo_expanding is not None:
            self._undo_expanding()
            self._undo_expanding = None
        self.meter.close()

    def measure(self) -> None:
        """Make readings and their peak exact from now on."""
        self.meter.start()

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Make readings exact inside the block. A GPU's peak stays exact until `rest` or the step's end."""
        meter = self.meter
        was_exact = meter.is_exact
        meter.start()
        try:
            yield
        finally:
            if not was_exact:
                meter.stop()

    def rest(self) -> None:
        """Let a GPU's peak be estimated from now on."""
        self._sampler.rest()

    def keep_counting(self) -> None:
        """Keep `allocated` exact until the end of the next step. On a GPU it always is."""
        self._make_exact()
        self._is_wanted_exact = True

    def allocated(self, meter: Meter | None = None) -> int:
        return (meter or self.meter).allocated

    def ceiling(self, meter: Meter | None = None) -> int:
        return self.limit or (meter or self.meter).capacity()

    def is_device_usable(self) -> bool:
        try:
            self.synchronize()
        except RuntimeError:
            return False
        return True

    def synchronize(self) -> None:
        if self.meter.device.type != "cpu":
            torch.accelerator.synchronize(self.meter.device)

    def obtainable(self, meter: Meter | None = None) -> int:
        if self.meter.name != "cpu":
            return (meter or self.meter).obtainable()
        self._cpu_budget = self._cpu_budget or self.meter.obtainable()  # Asking the system is slow.
        return self._cpu_budget

    def budget(self, largest: int) -> int:
        """Return the bytes that `--checkpoint fit` may fill, if its largest tensor has this size."""
        if self.meter.name == "cpu":
            return self.obtainable()
        # Tensors that a plan keeps would split the block that the last step's logits left, and so waste it.
        wasted = 0
        if largest >= _FRAGMENTATION * self.obtainable() and not self.expand_segments():
            wasted = largest
        return int((self.obtainable() - self.meter.unreleasable()) * (1 - _FRAGMENTATION)) - wasted

    def expand_segments(self) -> bool:
        """Switch to expandable segments for the rest of the run. Return whether they are on."""
        self._undo_expanding = self._undo_expanding or expand_segments(self.meter)
        return self._undo_expanding is not None

    def begin_step(self, *, exactly: bool) -> None:
        self._sampler.begin_step(self._resident, exactly=exactly)
        self.meter.reset_peak()

    def end_phase(self, phase: str) -> None:
        self.meter.end_phase(phase, is_one_batch=phase != EVALUATION)

    def read(self) -> Reading:
        """Take a reading, and count it towards the run's peak."""
        reading = self.meter.read()
        self.peak = max(self.peak, reading.peak)
        self.reserved = max(self.reserved, reading.reserved, reading.peak)
        self._resident = reading.reserved
        return reading

    def end_step(self, seconds: float, *, keep_measuring: bool) -> None:
        keep_exact = keep_measuring or self._is_wanted_exact or bool(self.limit)
        self._sampler.end_step(seconds, keep_exact=keep_exact)
        self._is_wanted_exact = False

    def reset(self, step: int, *, after_failure: bool = False, is_quick: bool = False) -> DeviceReset:
        """Collect garbage, release the caches, and record what that freed.

        `after_failure` also releases the frames of an earlier error. With `is_quick`, the collection is a
        full one only if memory has grown since the last full one.
        """
        first = self.release_tracebacks if after_failure else None
        started = time.perf_counter()
        was_exact = self.is_exact
        is_full = not is_quick or self.allocated() >= self._after_full_reset + GROWTH_OF_TENSORS
        if is_full:
            self._make_exact()
        reset = reset_devices([self.meter, *self._others()], first=first, is_full=is_full).devices[0]
        if is_full:
            self._after_full_reset = reset.after.allocated
        # Tracking that has just started is left on for the next step, unless a long set-up may come first.
        if step == 0 and not was_exact:
            self.meter.stop()
        self.reserved = max(self.reserved, reset.before.reserved)
        self.reset_count += 1
        self.freed += reset.freed
        self.resets.append(ResetRecord(step, reset.before, reset.after))
        if len(self.resets) > _MOST_RESETS_KEPT:
            self.resets = self.resets[::2]
        self.seconds_resetting += time.perf_counter() - started
        return reset

    def other_peaks(self) -> tuple[tuple[str, int], ...]:
        peaks = [(meter.name, meter.read().peak) for meter in self._others()]
        return tuple((name, peak) for name, peak in peaks if peak)

    def _make_exact(self) -> None:
        if not self.meter.is_exact:
            self.meter.start()

    def _others(self) -> list[Meter]:
        return [meter for meter in meters() if meter.name not in ("cpu", self.meter.name)]
