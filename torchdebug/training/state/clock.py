"""Where a run's time goes. On a GPU it is the device's time, which is read without waiting for it."""

import time
from collections import Counter, deque
from contextlib import suppress
from typing import Any

import torch

from torchdebug.reports.timeline import DATA

OTHER = "other"
NEXT_ITEM = "the loop's next item"
"""That counts as waiting for data once `item_arrived` says so. Otherwise the loop had ended."""
NOT_TIMED = "not timed"


class Clock:
    """Divides time between labels. The host runs ahead of a GPU, so there each switch is a CUDA event."""

    def __init__(self) -> None:
        self.label = OTHER
        self.seconds: Counter[str] = Counter()
        self._device: torch.device | None = None
        self._switches: deque[tuple[str, Any]] = deque()
        """Each label with the time, or the event, at which it began."""

    def start(self, device: torch.device) -> None:
        """Begin timing work on `device`. Until this is called, nothing is timed."""
        self._device = device
        self.seconds.clear()
        self._switches.clear()

    def switch(self, label: str) -> None:
        """Count the time from now on under `label`."""
        if label != self.label and self._device is not None:
            self._settle_wait(OTHER)
            with suppress(RuntimeError):  # A broken device, whose error is for the user's code to raise.
                self._note_switch(label)
        self.label = label

    def item_arrived(self) -> None:
        """Count the time since the switch to `NEXT_ITEM` as waiting for data."""
        if self.label == NEXT_ITEM:
            self._settle_wait(DATA)
            self.switch(OTHER)

    def add_up(self) -> None:
        """Add the stretches that the device has finished to `seconds`."""
        with suppress(RuntimeError):
            if self._is_on_gpu and torch.cuda.is_current_stream_capturing():
                return
            while len(self._switches) > 1:
                label, start = self._switches[0]
                _, end = self._switches[1]
                if self._is_on_gpu and not end.query():
                    return
                self._switches.popleft()
                if label != NOT_TIMED:
                    self.seconds[label] += start.elapsed_time(end) / 1000 if self._is_on_gpu else end - start

    @property
    def _is_on_gpu(self) -> bool:
        return self._device is not None and self._device.type == "cuda"

    def _settle_wait(self, label: str) -> None:
        if self._switches and self._switches[-1][0] == NEXT_ITEM:
            _, began = self._switches.pop()
            self._switches.append((label, began))

    def _note_switch(self, label: str) -> None:
        if not self._is_on_gpu:
            self._switches.append((label, time.perf_counter()))
        elif not torch.cuda.is_current_stream_capturing():
            event = torch.cuda.Event(enable_timing=True)
            torch.cuda.current_stream(self._device).record_event(event)
            self._switches.append((label, event))
