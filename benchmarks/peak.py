"""Peak memory from the profiler's allocator events, which owes nothing to torchdebug's own meter."""

import itertools
from collections.abc import Callable

import torch


def peak_of(function: Callable[[], object]) -> int:
    """The most CPU bytes that `function` had allocated at once, buffers inside operations included."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        function()
    assert profile.profiler is not None
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events), default=0)
