"""Chooses the steps in which memory is measured operator by operator, which is too slow for all of them."""

import time

from torchdebug._util.sizes import KIB, MIB
from torchdebug.memory.device_peak import DevicePeakMeter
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


class CpuSampler:
    """Counting CPU tensors can double a step of small operations, so steady steps are sampled."""

    def __init__(self) -> None:
        self._steps = 0
        self._allocated = 0
        self._operations = 0
        self._resident = 0
        self._census_seconds = 0.0
        self._wake_at = 0.0

    def is_due(self, meter: TrackingMeter, resident: int) -> bool:
        has_grown = resident > self._resident + _GROWTH_OF_PROCESS
        return meter.is_tracking or has_grown or time.monotonic() >= self._wake_at

    def start(self, meter: TrackingMeter) -> None:
        started = time.monotonic()
        meter.start()
        self._census_seconds = max(self._census_seconds, time.monotonic() - started)
        self._operations = meter.operations

    def is_still_needed(self, meter: TrackingMeter, seconds: float) -> bool:
        operations = meter.operations - self._operations
        cost = min(max(operations * _SECONDS_WARM, seconds * _SHARE_OF_STEP), operations * _SECONDS_COLD)
        is_growing = meter.allocated >= self._allocated + GROWTH_OF_TENSORS
        self._steps += 1
        self._allocated = meter.allocated
        self._resident = max(self._resident, meter.resident_size())
        self._wake_at = time.monotonic() + (cost + self._census_seconds) / _TRACKING_SHARE
        return self._steps < _STEPS_ALWAYS_TRACKED or is_growing or cost <= _TRACKING_SHARE * seconds


class DeviceSampler:
    """After the first steps, a GPU is tracked only when a step was unlike those that have been measured."""

    def __init__(self) -> None:
        self._steps = 0
        self._wake_at = 0.0

    def is_due(self, meter: DevicePeakMeter) -> bool:
        return self._steps < _STEPS_ALWAYS_TRACKED or (
            meter.has_guessed and time.monotonic() >= self._wake_at
        )

    def note_tracked_step(self, meter: DevicePeakMeter) -> None:
        self._steps += 1
        self._wake_at = time.monotonic() + meter.operations * _SECONDS_ON_DEVICE / _TRACKING_SHARE
        meter.operations = 0
