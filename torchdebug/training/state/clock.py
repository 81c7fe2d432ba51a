"""Where a run's time goes. On a GPU it is the device's time, which is read without waiting for it."""

import time
from collections import Counter, deque
from contextlib import suppress
from typing import Any

import torch

DATA = "waiting for data"
OTHER = "other"
NEXT_ITEM = "the loop's next item"
"""That counts as waiting for data if a forward follows, and otherwise the loop had ended."""


class Clock:
    """Divides time between labels. The host runs ahead of a GPU, so there each switch is an event."""

    def __init__(self) -> None:
        self.label = OTHER
        self.seconds: Counter[str] = Counter()
        self._device: torch.device | None = None
        self._switches: deque[tuple[str, Any]] = deque()
        """Each label with the time, or the event, at which it began."""

    def start(self, device: torch.device) -> None:
        """Until this is called, nothing is timed."""
        self._device = device
        self.seconds.clear()
        self._switches.clear()

    def switch(self, label: str) -> None:
        if label != self.label and self._device is not None:
            if self.label == NEXT_ITEM and self._switches:
                self._switches[-1] = DATA if label in ("forward", DATA) else OTHER, self._switches[-1][1]
            with suppress(RuntimeError):  # A broken device, whose error is for the user's code to raise.
                if self._device.type != "cuda":
                    self._switches.append((label, time.perf_counter()))
                elif not torch.cuda.is_current_stream_capturing():
                    event = torch.cuda.Event(enable_timing=True)
                    self._switches.append(
                        (label, torch.cuda.current_stream(self._device).record_event(event))
                    )
        self.label = label

    def add_up(self) -> None:
        """Count the stretches that the device has finished."""
        switches = self._switches
        is_gpu = self._device is not None and self._device.type == "cuda"
        with suppress(RuntimeError):
            if is_gpu and torch.cuda.is_current_stream_capturing():
                return
            while len(switches) > 1 and (not is_gpu or switches[1][1].query()):
                label, start = switches.popleft()
                self.seconds[label] += (
                    start.elapsed_time(switches[0][1]) / 1000 if is_gpu else switches[0][1] - start
                )
