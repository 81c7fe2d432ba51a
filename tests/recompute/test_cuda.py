"""What must be stored, and not replayed, on a GPU. These count operations, so they need no values."""

from collections import Counter
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

from torchdebug import gradient_checkpoint_scope
from torchdebug._torch_private.dispatch import OperationMode

pytestmark = pytest.mark.cuda


class Counting(OperationMode):
    """A mode of the user's would not be shown what is replayed."""

    def __init__(self):
        super().__init__()
        self.names = Counter()

    def run(self, operator, args, kwargs):
        self.names[operator.name] += 1
        return operator.function(*args, **kwargs)


def in_backward(loss):
    with Counting() as counting:
        loss.backward()
    return counting.names


def leaf(*shape, device="cuda"):
    return torch.zeros(shape, device=device, requires_grad=True)


def replays(name, function, device="cuda"):
    """Whether backward runs the operator more often after a scope than after plain code."""
    counts = []
    for scope in (nullcontext, gradient_checkpoint_scope):
        with scope():
            loss = function(leaf(64, 64, device=device)).sin().sum()
        counts.append(in_backward(loss)[name])
    return counts[1] > counts[0]


def test_operators_that_use_atomics_are_replayed_only_on_the_cpu():
    def index(x):
        return torch.zeros(x.shape, dtype=torch.long, device=x.device)

    for name, function in {
        "index_add": lambda x: x.index_add(0, index(x)[0], x),
        "index_add_": lambda x: (x * 2).index_add_(0, index(x)[0], x),
        "scatter_add": lambda x: x.scatter_add(0, index(x), x),
        "scatter": lambda x: x.scatter(0, index(x), x),
        "cumsum": lambda x: x.cumsum(0),
    }.items():
        assert replays(name, function, "cpu") and not replays(name, function), name


def test_a_convolution_is_replayed_only_if_its_kernel_is_certain():
    def is_replayed(convolve, **flags):
        with torch.backends.cudnn.flags(enabled=True, **flags):
            return replays("convolution", lambda x: convolve(x.view(4, 4, 16, 16), leaf(4, 4, 3, 3)))

    assert is_replayed(F.conv2d)
    assert not is_replayed(F.conv2d, benchmark=True)
    assert is_replayed(F.conv_transpose2d, deterministic=True)
    assert not is_replayed(F.conv_transpose2d)


def test_what_a_side_stream_makes_or_saves_is_stored():
    side = torch.cuda.Stream()

    def made_there(x):
        with torch.cuda.stream(side):
            return x + 1

    def saved_there(x):
        shifted = x + 1
        with torch.cuda.stream(side):
            return shifted * x

    assert replays("add", lambda x: x + 1)
    assert not replays("add", made_there)
    assert not replays("add", saved_there)


@pytest.mark.parametrize("use", ["as it is", "foreach", "unscale", "side stream"])
def test_a_result_that_outlives_its_scope(use):
    with gradient_checkpoint_scope():
        x = leaf(64, 64) + 1
    if use == "foreach":
        torch._foreach_mul_([x], 2.0)
    elif use == "unscale":
        with torch.no_grad():
            torch._amp_foreach_non_finite_check_and_unscale_([x], *torch.ones(2, 1, device="cuda"))
    with torch.cuda.stream(torch.cuda.Stream() if use == "side stream" else None):
        loss = (x * leaf(64, 64)).sum()
    del x
    assert in_backward(loss)["add"] == (use == "as it is")


@pytest.mark.cuda(simulated=True)
def test_replaying_dropout_does_not_seed_an_lstms_again(simulator):
    lstm = torch.nn.LSTM(8, 8, 2, dropout=0.3).cuda()
    for _ in range(3):
        with gradient_checkpoint_scope():
            loss = F.dropout(lstm(leaf(35, 20, 8))[0]).sin().sum()
        state = torch.cuda.get_rng_state()
        assert in_backward(loss)["native_dropout"] == 1
        assert torch.equal(torch.cuda.get_rng_state(), state)
    assert simulator.cudasim_dropout_seedings() == 1
