import gc
import weakref

import pytest
import torch
from torch import nn

from tests.support import needs_torchscript
from torchdebug import TrainingRun, _torch_private, explain, gradient_checkpoint_scope
from torchdebug._torch_private.graph import ORDER
from torchdebug._util.exceptions import UnavailableError
from torchdebug.errors.module_stack import failing_module
from torchdebug.errors.trace import Tracer


def train(steps=3, after_step=lambda: None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.ReLU(True), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(6, 4)).square().mean().backward()
        optimizer.step()
        after_step()
    return model.state_dict()


class Overwrites(nn.Module):
    def forward(self, x):
        out = x.exp()
        out[:, 0] = 0
        return out


class Masked(nn.Module):
    def forward(self, x):
        hidden = torch.full((4,), float("-inf")).masked_fill(torch.arange(4) < 2, 0)
        ignored = torch.where(x > 1e9, (-x.detach().abs()).log(), 0)
        return (x + hidden).softmax(-1) + ignored


def test_numbers_do_not_change():
    with Tracer() as tracer:
        traced = train(after_step=tracer.next_step)
    assert all(torch.equal(traced[name], value) for name, value in train().items())


def test_no_tensor_or_module_is_kept_alive():
    with Tracer():
        model = nn.Linear(2, 2)
        hidden = model(torch.ones(2)).log().mul_(2)
        hidden.sum().backward()
        references = [weakref.ref(each) for each in (model, hidden, hidden.untyped_storage())]
        del model, hidden
        assert [reference() for reference in references] == [None] * 3


def test_its_memory_is_bounded():
    counts = []

    def count():
        tracer.next_step()
        gc.collect(0)
        counts.append(len(gc.get_objects()))

    with Tracer() as tracer:
        train(30, count)
    assert counts[-1] - counts[9] < 200


@pytest.mark.parametrize("scope", [torch.enable_grad, gradient_checkpoint_scope])
def test_the_line_that_overwrote_a_tensor_is_named(scope):
    model = nn.Sequential(nn.Linear(4, 4), Overwrites(), nn.Linear(4, 1))
    with pytest.raises(RuntimeError) as caught, Tracer():
        with scope():
            loss = model(torch.ones(2, 4)).sum()
        loss.backward()
    saved, written = explain(caught.value).causes
    assert "ExpBackward0 in Sequential.1, at `out = x.exp()`" in saved
    assert "in Sequential.1, at `out[:, 0] = 0`" in written
    assert failing_module(caught.value) == "1"


@pytest.mark.parametrize("scope", [torch.enable_grad, gradient_checkpoint_scope])
def test_a_mask_and_a_nan_that_is_masked_out_are_not_blamed(scope):
    model = nn.Sequential(nn.Linear(4, 4), Masked())
    with pytest.raises(FloatingPointError) as caught, Tracer():
        with scope():
            loss = (model(torch.ones(2, 4)) * 0).sqrt().sum()
        loss.backward()
        raise FloatingPointError
    [cause] = explain(caught.value).causes
    assert cause.startswith("The first infinite gradient came from SqrtBackward0")


def test_an_overflow_is_followed_through_later_operations_and_steps():
    with pytest.raises(FloatingPointError) as caught, Tracer() as tracer:
        large = torch.full((2,), 100.0).exp()
        tracer.next_step()
        (large + 1).sum()
        raise FloatingPointError
    assert explain(caught.value).causes[0].startswith("The first infinite value came from exp at `large =")


def cause_of_stopping(losses, *, check_finite=True, passes=1):
    """Train on each loss in turn, with clipping and with a metric that is NaN and does no harm."""
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    run = TrainingRun(model, optimizer, trace=True, check_finite=check_finite)
    with pytest.raises(FloatingPointError) as caught, run:
        for number, loss_of in enumerate(losses, 1):
            loss = loss_of(model(torch.ones(2))).sum()
            (torch.zeros(2) / 0).mean()
            loss.backward()
            if number % passes == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                (torch.zeros(2) / 0).mean()
                optimizer.step()
                optimizer.zero_grad()
        if not loss.isfinite():
            raise FloatingPointError
    return " ".join(explain(caught.value).causes)


HIDDEN, INFINITE = torch.tensor([True, False]), torch.full((2,), torch.inf)


@pytest.mark.parametrize("check_finite", [True, False])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x: (x - 9).sqrt(), "The first NaN came from sqrt"),
        (lambda x: (x - 9).sqrt().masked_fill(HIDDEN, -torch.inf), "The first NaN came from sqrt"),
        (lambda x: (x.abs() * 1e9).exp(), "The first infinite value came from exp"),
        (lambda x: (x * 0).sqrt(), "The first infinite gradient came from SqrtBackward0"),
        (lambda x: x * INFINITE * 0, "an infinity that came from a mask, the data or the weights"),
    ],
)
def test_the_origin_outlasts_backward_clipping_and_updates(spoil, cause, check_finite):
    assert cause in cause_of_stopping([torch.tanh, spoil, torch.tanh, torch.tanh], check_finite=check_finite)


def test_the_origin_may_be_in_an_earlier_pass_of_the_step():
    assert "from sqrt" in cause_of_stopping([lambda x: (x - 9).sqrt(), torch.tanh], passes=2)


def test_a_mask_is_blamed_once_it_reaches_the_loss():
    cause = cause_of_stopping([lambda x: x.masked_fill(HIDDEN, -torch.inf)])
    assert cause.startswith("The infinity was written by masked_fill")


def test_a_write_to_a_list_of_tensors_is_still_noticed_by_autograd():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"), Tracer():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        loss = model(torch.ones(2, 2)).sum()
        loss.backward(retain_graph=True)
        torch.optim.SGD(model.parameters(), foreach=True).step()
        loss.backward()


def test_an_operator_is_explained_as_without_the_tracer():
    def add():
        with pytest.raises(RuntimeError) as caught:
            torch.ones(2) + torch.ones(3)
        return str(explain(caught.value))

    with Tracer():
        traced = add()
    assert traced == add()


def test_a_nan_is_not_mentioned_for_another_error():
    with pytest.raises(RuntimeError) as caught, Tracer():
        nn.Linear(3, 1)(torch.zeros(2) / 0)
    assert not any("NaN" in cause for cause in explain(caught.value).causes)


@pytest.mark.filterwarnings("ignore")
def test_transforms_and_unusual_tensors_work_as_before():
    def work():
        torch.manual_seed(0)
        x = torch.randn(3, 3)
        table = nn.Embedding(4, 2, sparse=True)
        table(torch.tensor([1])).sum().backward()
        with torch.inference_mode():
            inferred = x.relu().add_(1)
        lazy = nn.LazyLinear(2)(x)
        squares = torch.func.vmap(torch.func.grad(lambda row: row.square().sum()))(x)
        return table.weight.grad.to_dense(), inferred, lazy, squares, x.to_sparse() @ x, torch.fft.fft(x)

    with Tracer():
        traced = work()
    assert all(map(torch.equal, traced, work()))


def test_an_operation_without_a_diagnosis_is_shown_with_its_operands():
    with pytest.raises(RuntimeError) as caught, Tracer():
        torch.linalg.cholesky(torch.ones(2, 3))
    assert explain(caught.value).causes[0].endswith(", on float32[2, 3] cpu.")


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_a_scripted_modules_error_keeps_its_message():
    model = torch.jit.script(nn.Sequential(nn.Conv2d(8, 2, 1)))
    with pytest.raises(RuntimeError) as plain:
        model(torch.ones(1, 6, 3, 3))
    with pytest.raises(RuntimeError) as traced, Tracer():
        model(torch.ones(1, 6, 3, 3))
    assert traced.value.args == plain.value.args


@pytest.mark.cuda
def test_backward_on_the_devices_own_thread():
    model = nn.Sequential(nn.Linear(4, 4), Overwrites(), nn.Linear(4, 1)).cuda()
    with pytest.raises(RuntimeError) as caught, Tracer():
        model(torch.ones(2, 4, device="cuda")).sum().backward()
    assert "`out[:, 0] = 0`" in explain(caught.value).causes[1]


def test_tracing_is_refused_where_torch_does_not_number_its_nodes(monkeypatch):
    monkeypatch.setitem(_torch_private._missing, ORDER, "Dating autograd graphs is off.")
    with pytest.raises(UnavailableError, match="Dating autograd graphs is off"), Tracer():
        pass
