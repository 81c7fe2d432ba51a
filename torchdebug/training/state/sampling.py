"""Chooses the steps in which memory is measured operator by operator, which is too slow for all of them."""

import time

from torchdebug._util.sizes import KIB, MIB
from torchdebug.memory.device_peak import DevicePeakMeter
from torchdebug.memory.meter import CachingMeter, CpuMeter, Meter
from torchdebug.memory.tracker import TrackingMeter

# What tracking CPU tensors costs an operation. A large one leaves Python with cold caches, so between
# these two bounds the cost is a share of the step.
_SECONDS_WARM = 12e-6
_SECONDS_COLD = 100e-6
_SHARE_OF_STEP = 0.04
_SECONDS_ON_DEVICE = 50e-6
# Tracking may take this share of a run's time.
_TRACKING_SHARE = 0.01
_STEPS_ALWAYS_TRACKED = 4
GROWTH_OF_TENSORS = KIB
_GROWTH_OF_PROCESS = 32 * MIB


class Sampler:
    """Starts and stops a meter's tracking around steps. This base is for a meter that cannot track."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self._steps_tracked = 0
        self._next_due = 0.0
        """The time at which tracking another step would keep within its share of the run."""

    def begin_step(self, resident: int, *, exactly: bool) -> None:
        """Track the step if it is due, or if it must be measured `exactly`. `resident` is the latest RSS."""

    def end_step(self, seconds: float, *, keep_exact: bool) -> None:
        """Stop tracking, unless it is cheap or `allocated` has to stay exact."""

    def rest(self) -> None:
        """Stop tracking in the middle of a step, if the peak can be estimated without it."""


class _CpuSampler(Sampler):
    """Counting CPU tensors can double a step of small operations, so steady steps are sampled."""

    meter: TrackingMeter
    _allocated = 0
    _operations = 0
    _resident = 0
    _seconds_to_start = 0.0

    def begin_step(self, resident: int, *, exactly: bool) -> None:
        now = time.monotonic()
        has_grown = resident > self._resident + _GROWTH_OF_PROCESS
        if exactly or self.meter.is_exact or has_grown or now >= self._next_due:
            self.meter.start()
            self._seconds_to_start = max(self._seconds_to_start, time.monotonic() - now)
            self._operations = self.meter.operations

    def end_step(self, seconds: float, *, keep_exact: bool) -> None:
        meter = self.meter
        if not meter.is_exact:
            return
        operations = meter.operations - self._operations
        cost = min(max(operations * _SECONDS_WARM, seconds * _SHARE_OF_STEP), operations * _SECONDS_COLD)
        is_cheap = cost <= _TRACKING_SHARE * seconds
        is_growing = meter.allocated >= self._allocated + GROWTH_OF_TENSORS
        self._steps_tracked += 1
        self._allocated = meter.allocated
        self._resident = max(self._resident, meter.resident_size())
        self._next_due = time.monotonic() + (cost + self._seconds_to_start) / _TRACKING_SHARE
        if not (keep_exact or is_cheap or is_growing or self._steps_tracked < _STEPS_ALWAYS_TRACKED):
            meter.stop()


class _DeviceSampler(Sampler):
    """After the first steps, a GPU is tracked only when a step was unlike those that have been measured."""

    meter: DevicePeakMeter

    def begin_step(self, resident: int, *, exactly: bool) -> None:
        is_due = self.meter.has_guessed and time.monotonic() >= self._next_due
        if exactly or is_due or self._steps_tracked < _STEPS_ALWAYS_TRACKED:
            self.meter.start()

    def end_step(self, seconds: float, *, keep_exact: bool) -> None:
        if self.meter.is_tracking:
            self._steps_tracked += 1
            self._next_due = time.monotonic() + self.meter.operations * _SECONDS_ON_DEVICE / _TRACKING_SHARE
            self.meter.operations = 0
            self.meter.stop()

    def rest(self) -> None:
        self.meter.stop()


def sampler_for(meter: Meter) -> Sampler:
    """Return a sampler for the meter's device, with a meter of its own that can tell one step's peak."""
    if isinstance(meter, CpuMeter):
        return _CpuSampler(TrackingMeter())
    if isinstance(meter, CachingMeter):
        return _DeviceSampler(DevicePeakMeter(meter.device))
    return Sampler(meter)
