"""A run's view of memory: its device's meter, the limit, and cache resets."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from torchdebug._util.sizes import parse_size
from torchdebug.memory.device_peak import DevicePeakMeter
from torchdebug.memory.limit import impose, obtainable
from torchdebug.memory.meter import CachingMeter, CpuMeter, Meter, meter_for, meters
from torchdebug.memory.reset import reset_devices
from torchdebug.memory.segments import expand_segments
from torchdebug.memory.tracker import TrackingMeter
from torchdebug.reports.memory import DeviceReset, Reading
from torchdebug.reports.run import ResetRecord
from torchdebug.reports.timeline import EVALUATION
from torchdebug.training.state.sampling import GROWTH_OF_TENSORS, CpuSampler, DeviceSampler

_MOST_RESETS_KEPT = 1000
# The share of a GPU that a plan leaves to gaps between blocks.
_FRAGMENTATION = 0.05


class Monitor:
    """Owns the meter of the device that is trained on, the limit, and the record of cache resets.

    A model may span several GPUs. The first is plotted, and each has the limit.
    """

    def __init__(self, limit: str | int | None) -> None:
        self._size = None if limit is None else parse_size(limit)
        self.meter: Meter = TrackingMeter()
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
        self._fix_segments: Callable[[], None] | None = None
        self._cpu_budget: int | None = None
        self._sampler = CpuSampler()
        self._device_sampler = DeviceSampler()
        self._after_full_reset = 0
        self._resident = 0
        """From the latest reading, as asking the system takes a noticeable share of a short step."""

    @property
    def is_exact(self) -> bool:
        return not isinstance(self.meter, TrackingMeter) or self.meter.is_tracking

    def move_to(self, device: torch.device) -> None:
        meter = meter_for(device)
        if meter.name != self.meter.name:
            self.close()
            self.meter = _with_peak(meter)
            self.peak = 0
            self.reserved = 0
            self.freed = 0
            self.reset_count = 0
            self.resets.clear()
            self.meter.reset_peak()
        self.impose_limit()

    def guess(self, device: torch.device) -> bool:
        """Leave the CPU for this accelerator, unless training has settled it. Return whether it did."""
        if self._is_selected or self.meter.name != "cpu" or meter_for(device).name == "cpu":
            return False
        self.move_to(device)
        return True

    def select(self, devices: Sequence[torch.device]) -> bool | None:
        """Watch the devices of the first training. Return whether the guess was wrong, or None later."""
        if self._is_selected or not devices:
            return None
        self._is_selected, guessed = True, self.meter.name
        self.lift_limit()
        self.further = [meter_for(device) for device in devices[1:]]
        self.move_to(devices[0])
        return self.meter.name != guessed

    def impose_limit(self) -> None:
        if self._size is not None and self._limits is None:
            self.limit, self._limits = self._size.of(self.meter.capacity()), ExitStack()
            for meter in (self.meter, *self.further):
                self._limits.callback(impose(meter, self.limit))
            if isinstance(self.meter, TrackingMeter):
                self.meter.start()

    def lift_limit(self) -> None:
        if self._limits is not None:
            self._limits.close()
            self._limits = None

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Lift the limit for the block."""
        was_limited = self._limits is not None
        self.lift_limit()
        try:
            yield
        finally:
            if was_limited:
                self.impose_limit()

    def close(self) -> None:
        self.lift_limit()
        if self._fix_segments is not None:
            self._fix_segments()
            self._fix_segments = None
        if isinstance(self.meter, TrackingMeter):
            self.meter.close()
        self.rest()

    def measure(self) -> None:
        """Make readings and their peak exact from now on."""
        if isinstance(self.meter, TrackingMeter | DevicePeakMeter):
            self.meter.start()

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Make readings exact inside the block. A GPU's peak stays exact until `rest` or the step's end."""
        was_exact = self.is_exact
        self.measure()
        try:
            yield
        finally:
            if not was_exact and isinstance(self.meter, TrackingMeter):
                self.meter.stop()

    def rest(self) -> None:
        """Let a GPU's peak be estimated from now on."""
        if isinstance(self.meter, DevicePeakMeter):
            self.meter.stop()

    def keep_counting(self) -> None:
        """Keep `allocated` exact until the end of the next step. On a GPU it always is."""
        if isinstance(self.meter, TrackingMeter):
            self.meter.start()
            self._is_wanted_exact = True

    def allocated(self, meter: Meter | None = None) -> int:
        meter = meter or self.meter
        return meter.allocated if isinstance(meter, TrackingMeter) else meter.read().allocated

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
        if not isinstance(self.meter, TrackingMeter):
            return obtainable(meter or self.meter)
        self._cpu_budget = self._cpu_budget or obtainable(self.meter)  # Asking the system is slow.
        return self._cpu_budget

    def budget(self, largest: int) -> int:
        """What a plan may count on, if its largest tensor has this size."""
        if isinstance(self.meter, TrackingMeter):
            return self.obtainable()
        # What a plan keeps would settle in the blocks that the last step's logits left, and strand them.
        stranded = largest if largest >= _FRAGMENTATION * self.obtainable() else 0
        stranded = 0 if stranded and self.expand_segments() else stranded
        return int((self.obtainable() - self.meter.unreleasable()) * (1 - _FRAGMENTATION)) - stranded

    def expand_segments(self) -> bool:
        """Switch to expandable segments for the rest of the run. Return whether they are on."""
        self._fix_segments = self._fix_segments or expand_segments(self.meter)
        return self._fix_segments is not None

    def begin_step(self, *, exactly: bool) -> None:
        if isinstance(self.meter, TrackingMeter) and (
            exactly or self._sampler.is_due(self.meter, self._resident)
        ):
            self._sampler.start(self.meter)
        elif isinstance(self.meter, DevicePeakMeter) and (exactly or self._device_sampler.is_due(self.meter)):
            self.meter.start()
        self.meter.reset_peak()

    def end_phase(self, phase: str) -> None:
        if isinstance(self.meter, DevicePeakMeter):
            self.meter.end_phase(phase, is_one_batch=phase != EVALUATION)

    def read(self) -> Reading:
        """A reading that counts towards the run's peak."""
        reading = self.meter.read()
        self.peak = max(self.peak, reading.peak)
        self.reserved = max(self.reserved, reading.reserved, reading.peak)
        self._resident = reading.reserved
        return reading

    def end_step(self, seconds: float, *, keep_measuring: bool) -> None:
        if isinstance(self.meter, TrackingMeter) and self.meter.is_tracking:
            is_needed = self._sampler.is_still_needed(self.meter, seconds)
            if not (is_needed or keep_measuring or self._is_wanted_exact or self.limit):
                self.meter.stop()
        elif isinstance(self.meter, DevicePeakMeter) and self.meter.is_tracking:
            self._device_sampler.note_tracked_step(self.meter)
            self.meter.stop()
        self._is_wanted_exact = False

    def reset(self, step: int, *, after_failure: bool = False, is_quick: bool = False) -> DeviceReset:
        """After a failure an earlier error's frames are released too, and count as freed.

        One that `is_quick` walks all of the process's objects only if memory has grown since the last did.
        """
        first = self.release_tracebacks if after_failure else None
        started = time.perf_counter()
        was_exact = self.is_exact
        is_full = not is_quick or self.allocated() >= self._after_full_reset + GROWTH_OF_TENSORS
        if is_full and isinstance(self.meter, TrackingMeter):
            self.meter.start()
        reset = reset_devices([self.meter, *self._others()], first=first, is_full=is_full).devices[0]
        if is_full:
            self._after_full_reset = reset.after.allocated
        # After a census the next step is cheap to measure, but what precedes the first may be long.
        if not (was_exact or step) and isinstance(self.meter, TrackingMeter):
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
        return tuple((meter.name, peak) for meter in self._others() if (peak := meter.read().peak))

    def _others(self) -> list[Meter]:
        return [meter for meter in meters() if meter.name not in ("cpu", self.meter.name)]


def _with_peak(meter: Meter) -> Meter:
    """Return a meter of the same device that can tell the peak of one step."""
    if isinstance(meter, CpuMeter):
        return TrackingMeter()
    return DevicePeakMeter(meter.device) if isinstance(meter, CachingMeter) else meter
