"""The gradients of a weight that is used twice are summed in place exactly when plain torch would."""

import sys
import threading
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn

import torchdebug
from benchmarks.peak import peak_of
from torchdebug._torch_private import formulas
from torchdebug._util.sizes import KIB


@contextmanager
def compiled_code_on_another_thread():
    """Meanwhile dynamo follows the frames of all threads."""
    has_begun = threading.Event()
    may_end = threading.Event()

    @torch.compile(backend="eager")
    def wait(x):
        has_begun.set()
        may_end.wait()
        return x + 1

    thread = threading.Thread(target=wait, args=[torch.ones(1)])
    thread.start()
    try:
        assert has_begun.wait(60)
        yield
    finally:
        may_end.set()
        thread.join()


@contextmanager
def debugger():
    def trace(frame, event, argument):
        return trace if frame.f_locals is not None else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def train(surroundings, run):
    """Return the peak, and gradients that a hook has kept, which must not be written over."""
    torch.manual_seed(0)
    large = nn.Embedding(20_000, 16)
    small = nn.Linear(16, 16)
    ids = torch.arange(8)
    kept = []

    def step():
        with run():
            hidden = small(large(ids) * large(ids + 1))
            uses = hidden * 2, hidden * 3
            for use in uses:
                use.grad_fn.register_hook(lambda results, given: kept.append(results[0]))
            with surroundings():
                (uses[0] * uses[1]).sum().backward()

    return peak_of(step), torch.stack(kept)


@pytest.mark.parametrize("following_frames", [compiled_code_on_another_thread, debugger])
@pytest.mark.parametrize("is_first", [True, False])
def test_it_does_not_matter_who_follows_pythons_frames(following_frames, is_first):
    plain_peak, plain_kept = train(nullcontext, nullcontext)
    formulas._holders_of_unshared_gradient.cache_clear()  # The first backward of a process measures this.
    order = [following_frames, nullcontext] if is_first else [nullcontext, following_frames]
    for surroundings in order:
        peak, kept = train(surroundings, torchdebug.TrainingRun)
        assert torch.equal(kept, plain_kept)
        assert peak <= plain_peak + 64 * KIB
